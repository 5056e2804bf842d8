"""The sampler's compiled and recorded steps beside its eager one, and its speed beside stock `generate`."""

import time
from collections.abc import Callable

import numpy as np
import torch

from vl_lightning.batching.packing import Packer
from vl_lightning.data.sample import Sample
from vl_lightning.model.network import Network
from vl_lightning.model.sampling import Request
from vl_lightning.model.token_step import Speedups, can_record
from vl_lightning.module import VLModule
from vl_lightning.options import Generation
from vl_lightning.pack import IGNORE, Generated, moved
from vl_lightning.selftest.bench import Bench

_PROMPT = np.arange(40, 104)
_COPIES = 8


def fast_steps(bench: Bench, family: str, precision: str) -> tuple[float, float]:
    """The mean gap between the log-probabilities of its samples and those that stock code gives them."""
    module = bench.module(family, generation={"max_new_tokens": 1})
    bench.trainer(precision).predict(module, bench.data(family, "predict"))
    network = module.network.to(bench.device)
    network.speedups = Speedups(compile=True)
    with bench.autocast(precision):
        answers = _draw(module, network, tokens=24)
    wanted = ["compiled", "graph"] if can_record(bench.device) else ["compiled"]
    if dropped := [name for name in wanted if network.speedups.errors.get(name) is None]:
        raise RuntimeError(f"the {' and the '.join(dropped)} step could not be used")
    stock = bench.stock(family, "32-true")
    gaps = []
    for answer in answers:
        ids = np.append(_PROMPT, answer.ids)
        with torch.no_grad():
            logits = bench.stock_logits(stock, family, "32-true", _prompt(), ids)[len(_PROMPT) - 1 : -1].cpu()
        expected = logits.log_softmax(dim=1)[range(len(answer.ids)), answer.ids]
        gaps += (expected - torch.tensor(answer.log_probs)).abs().tolist()
    return float(np.mean(gaps)), 1e-3 if precision == "32-true" else 0.05


def tokens_a_second(module: VLModule, stock: torch.nn.Module, bench: Bench, precision: str) -> dict[str, float]:
    """Eight samples of one prompt, with LoRA. Each side is timed on its second call."""
    tokens = 128 if bench.device.type == "cuda" else 24
    network = module.network.to(bench.device)
    prompts = torch.from_numpy(_PROMPT).to(bench.device).expand(_COPIES, -1)

    def ours() -> int:
        return sum(len(answer.ids) for answer in _draw(module, network, tokens))

    def theirs() -> int:
        lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        stock.eval().generate(input_ids=prompts, attention_mask=prompts > 0, do_sample=True, top_k=0, **lengths).cpu()  # type: ignore[operator]
        return _COPIES * tokens

    def rate(draw: Callable[[], int]) -> float:
        with bench.autocast(precision):
            draw()
            started = time.perf_counter()
            return draw() / (time.perf_counter() - started)

    return {"vl_lightning": rate(ours), "stock": rate(theirs)}


def _prompt() -> Sample:
    return Sample(_PROMPT, np.full(len(_PROMPT), IGNORE), [], prompt_length=len(_PROMPT))


def _draw(module: VLModule, network: Network, tokens: int) -> list[Generated]:
    pack = moved(Packer(module.spec.frontend).pack([_prompt()], {}), network.model.device)
    request = Request(module.data.encoder.vocabulary, Generation(tokens, temperature=1.0), [[0]], _COPIES)
    [[answers]] = network.eval().sample([pack], None, request, keep=False)
    return answers

"""Each check gives an error and the most that is allowed."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer

from vl_lightning.checkpoint.format import step_folder
from vl_lightning.families.qwen import fla_kernels
from vl_lightning.model import attention
from vl_lightning.module import VLModule
from vl_lightning.pack import Batch, Segment, Visibility
from vl_lightning.selftest import quantized
from vl_lightning.selftest.bench import EXACT, Bench, relative_error
from vl_lightning.selftest.sampling import fast_steps
from vl_lightning.training.checkpointer import Checkpointer
from vl_lightning.training.precision import BASE_DTYPES


class Check(NamedTuple):
    name: str
    measure: Callable[[], tuple[float, float]]
    remedy: str
    """How to go without the path that it checks."""


def checks(bench: Bench, families: list[str], precisions: list[str]) -> Iterator[Check]:
    """The last of `precisions` is the one that `fit` picks here. Paths are tried one by one, so that one is blamed."""
    usual = precisions[-1]
    first = families[0]
    for precision in precisions:
        wider = "Set trainer.precision to 32-true." if precision != "32-true" else "Try another build of torch."
        yield Check(f"attention, {precision}", partial(_attention, bench.device, BASE_DTYPES[precision]), wider)
        for family in families:
            yield Check(f"gradient, {family}, {precision}", partial(gradient, bench, family, precision), wider)
    for family in families:
        shared = partial(gradient, bench, family, usual, data={"share_prefixes": True})
        yield Check(f"shared prefixes, {family}", shared, "Set data.share_prefixes to false.")
        remedy = "Train without model.metrics and GRPO, and answer with stock transformers."
        yield Check(f"sampling, {family}", partial(_sampling, bench, family, usual), remedy)
    recomputed = partial(gradient, bench, first, usual, model={"activation_checkpointing": True})
    yield Check("recomputation", recomputed, "Set model.activation_checkpointing to false.")
    yield Check("feature cache", partial(_feature_cache, bench, first, usual), "Set data.feature_cache to false.")
    yield Check("save and resume", partial(_resume, bench, first, usual), "Set trainer.precision to 32-true.")
    compiled = partial(gradient, bench, first, usual, model={"compile": True})
    yield Check("compiled blocks", compiled, "Set model.compile to false.")
    yield Check("compiled sampling", partial(fast_steps, bench, first, usual), "Set model.compile to false.")
    yield from _checks_of_extras(bench, first, usual)


def _checks_of_extras(bench: Bench, family: str, precision: str) -> Iterator[Check]:
    if fla_kernels.is_used(bench.device):  # stock runs the same kernels, so the other checks cannot see their faults
        remedy = "Upgrade flash-linear-attention and Triton, or uninstall flash-linear-attention."
        yield Check("flash-linear-attention", partial(_fla, bench.device, BASE_DTYPES[precision]), remedy)
    if find_spec("bitsandbytes"):
        for kind in ("nf4", "int8"):
            measure = partial(quantized.gradient, bench, family, precision, kind)
            yield Check(f"bitsandbytes, {kind}", measure, "Set model.quantization to null.")
        measure = partial(quantized.optimizer, bench.device)
        yield Check("bitsandbytes, adamw_8bit", measure, "Set model.optimizer.name to adamw.")


def _fla(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    if fault := fla_kernels.known_fault(device):
        raise RuntimeError(fault)
    return fla_kernels.largest_error(device, dtype), 0.05  # on a GPU they multiply in half precision or TF32


def gradient(
    bench: Bench,
    family: str,
    precision: str,
    model: dict[str, Any] | None = None,
    data: dict[str, Any] | None = None,
    hardware: dict[str, Any] | None = None,
) -> tuple[float, float]:
    """One SGD step, against stock in fp32."""
    module = bench.module(family, **model or {})
    trainer = bench.trainer(precision, **hardware or {})
    trainer.fit(module, bench.data(family, **data or {}))
    if not trainer.is_global_zero:
        return 0.0, EXACT
    if (fusion := module.network.blocks.fusion) and None in fusion.verdicts.values():
        raise RuntimeError("a block did not compile, or differed from the eager one")
    expected = bench.stock_gradient(family, "32-true")
    return relative_error(bench.update(family, trainer), expected), bench.allowed_error(family, precision)


def _attention(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Rows that share a prefix, with heads of the published size."""
    segments = [Segment(50, 0), Segment(300, 40), Segment(3, 42), Segment(7, 0)]
    rows = Visibility(segments, *[torch.empty(0)] * 3).rows()
    sizes = [[0, *(segment.length for segment in segments)], [0, *map(len, rows)]]
    unshared, whole = (torch.tensor(lengths).cumsum(0).int().to(device) for lengths in sizes)
    visibility = Visibility(segments, torch.from_numpy(np.concatenate(rows)).to(device), unshared, whole)
    states = [torch.randn(360, heads, 128).to(device, dtype).requires_grad_() for heads in (4, 2, 2)]
    query, key, value = states
    actual = attention.packed_attention(query, key, value, visibility, 128**-0.5, 0.0).float()
    alone = []
    for row, segment in zip(rows, segments, strict=True):
        queries, keys, values = [item[torch.from_numpy(row).to(device)].float().transpose(0, 1) for item in states]
        output = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        alone.append(output.transpose(0, 1)[segment.shared :])
    direction = torch.randn_like(actual)
    results = [
        (output.detach(), *torch.autograd.grad(output, states, direction)) for output in (actual, torch.cat(alone))
    ]
    return max(map(relative_error, *results)), EXACT if dtype == torch.float32 else 0.02


class _Answers(Callback):
    def __init__(self) -> None:
        self.ids: dict[int, list[int]] = {}

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        outputs: object,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self.ids |= {row.number: list((batch.answers or [])[row.place].ids) for row in batch.pack.rows}


def _sampling(bench: Bench, family: str, precision: str) -> tuple[float, float]:
    """How far below stock's best logit our greedy tokens are, on average. Rounding may break a near tie."""
    answers = _Answers()
    module = bench.module(family, generation={"max_new_tokens": 12})
    data = bench.data(family, "predict", share_prefixes=True)
    bench.trainer(precision, [answers]).predict(module, data)
    stock = bench.stock(family, "32-true")
    gaps = []
    for number, ids in answers.ids.items():
        sample = data.encoder.to_answer(data.dataset("predict").sample(number), True, data.generation)
        assert sample.prompt is not None
        placeholders = [place for place, token in enumerate(ids) if token in data.frontend.vision_ids]
        ids = ids[: min(placeholders, default=len(ids)) + 1]  # stock would look for their pixels
        with torch.no_grad():
            whole = np.append(sample.prompt.input_ids, np.array(ids[:-1], np.int64))
            logits = bench.stock_logits(stock, family, "32-true", sample, whole)[-len(ids) :].cpu()
        gaps += (logits.max(dim=1).values - logits[range(len(ids)), ids]).tolist()
    return float(np.mean(gaps)), EXACT if precision == "32-true" else 0.05


def _feature_cache(bench: Bench, family: str, precision: str) -> tuple[float, float]:
    """The second run fills the cache and the third reads it."""
    losses = []
    for is_cached in (False, True, True):
        module = VLModule(str(bench.files(family) / "base"), compile=False)
        [scores] = bench.trainer(precision).validate(
            module, bench.data(family, "val", feature_cache=is_cached), verbose=False
        )
        losses.append(scores["val/loss"])
    return abs(losses[2] / losses[0] - 1), EXACT


def _resume(bench: Bench, family: str, precision: str) -> tuple[float, float]:
    updates = []
    halfway = None
    for _ in range(2):
        checkpointer = Checkpointer({"every_n_steps": 1})  # type: ignore[arg-type]
        trainer = bench.trainer(precision, [checkpointer], max_steps=2, enable_checkpointing=True)
        module = bench.module(family, optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9})
        trainer.fit(module, bench.data(family), ckpt_path=halfway)
        updates.append(bench.update(family, trainer))
        halfway = step_folder(checkpointer.folder, 1)
    return relative_error(*updates), EXACT if precision == "32-true" else 0.02  # a GPU adds in no fixed order

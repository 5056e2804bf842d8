"""What a sampled token costs in operators and in cache, and what merging LoRA in bf16 does to an update.

These are counts, for layers of Qwen3-VL-2B's shape with LoRA. The compiled kernels are those that Inductor makes
for an H100, which needs a CUDA build of torch and no GPU.
"""

import argparse
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from priced import FREE, layer_of
from torch._inductor import scheduler
from torch.utils._python_dispatch import TorchDispatchMode

from vl_lightning.batching.packing import Packer
from vl_lightning.data.sample import Sample
from vl_lightning.families.registry import FAMILIES
from vl_lightning.families.token_layers import Projection
from vl_lightning.model import token_step
from vl_lightning.model.decoding import Draft, Prompts
from vl_lightning.model.paged import PagedDecoder
from vl_lightning.model.pages import PAGE
from vl_lightning.pack import IGNORE

COPIES = 8


class Count(TorchDispatchMode):
    operators = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operators += not function.is_view and not function.overloadpacket.__name__.startswith(FREE)
        return function(*args, **kwargs or {})


class NoStep:
    """The cache's size needs no arithmetic."""

    def forget_shapes(self):
        pass


def started(backbone, step, prompts, length):
    rows = [
        Sample(np.full(length, 1 + row), np.full(length, IGNORE), [], prompt_length=length) for row in range(prompts)
    ]
    pack = Packer(FAMILIES["qwen3_vl"].frontend(backbone.model.config)).pack(rows, {})
    drafts = [Draft(row, copy, np.zeros(0), [], [1]) for row in range(prompts) for copy in range(COPIES)]
    decoder = PagedDecoder(backbone, step, COPIES, most_slots=256, most_pages=10**6)
    decoder.start(Prompts(pack, backbone.language.embed_tokens(pack.input_ids[None]), []), drafts)
    return decoder, drafts


def operators(backbone):
    step = token_step.TokenStep(backbone, token_step.Speedups(compile=False), is_sharded=False)
    decoder, drafts = started(backbone, step, prompts=2, length=300)
    decoder.arrange(1)
    hidden = torch.zeros(len(drafts), 2048, dtype=torch.bfloat16)
    cos, sin = backbone.rotation(hidden[None], decoder._slots.positions)
    [layer] = backbone.token_layers(torch.bfloat16)
    merged = layer.merged(torch.bfloat16)
    for name, form in (("LoRA apart", layer), ("LoRA merged", merged)):
        with Count() as count:
            form(lambda stage: stage, hidden, cos, sin, decoder._slots)
        print(f"Operators for a token and layer, {name}: {count.operators}", flush=True)

    def codegen(self, stock=scheduler.Scheduler.codegen):
        kernels = [node for node in self.nodes if not isinstance(node, scheduler.NopKernelSchedulerNode)]
        matmuls = sum(node.is_extern() for node in kernels)
        print(
            f"Kernels for a token and layer, compiled for sm_90: {len(kernels)}, of which {matmuls} are matmuls",
            flush=True,
        )
        raise StopIteration

    sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/support"))
    from hopper import building_for_hopper

    for pages in decoder._slots.attentions.values():
        pages.held = pages.held.bfloat16()  # as on CUDA
    with building_for_hopper(), patch.object(scheduler.Scheduler, "codegen", codegen):
        try:
            merged(token_step._compiled, hidden, cos, sin, decoder._slots)
        except Exception as error:  # the count is all that is wanted
            assert "StopIteration" in str(error), error


def cache(backbone, limit=2048, prompts=4, length=300):
    """One sample of each group runs to the limit, and the others end after 16 to 128 tokens."""
    decoder, drafts = started(backbone, NoStep(), prompts, length)
    random = np.random.default_rng(0)
    lengths = {draft: random.integers(16, 129) if draft.copy else limit for draft in drafts}
    held = needed = 0
    while live := [draft for draft in decoder.arrange(8) if draft]:
        for draft in live:
            draft.ids += [1] * 8
            draft.is_done = len(draft.ids) >= lengths[draft]
        held = max(held, decoder._pool.size * PAGE)
        needed = max(needed, prompts * length + sum(len(draft.ids) for draft in live))
    reserved = prompts * (length + COPIES * limit)
    print(f"Tokens in the cache at its largest: {held:,}, for {needed:,} in use; the limit would reserve {reserved:,}")


def rounding():
    weight = (0.02 * torch.randn(2048, 2048)).bfloat16()
    for size in (1e-4, 1e-3, 1e-2):
        down = torch.randn(16, 2048) / 4
        up = size * 0.02 * torch.randn(2048, 16)
        update = up @ down
        merged = Projection([weight], None, down, up).merged(torch.bfloat16).weights[0]
        nearest, ours = (
            float(((result.float() - weight.float()) * update).sum() / update.square().sum())
            for result in ((weight + update).bfloat16(), merged)
        )
        print(f"Of an update of {size:.2%}, the nearest value keeps {nearest:.0%}, and chance {ours:.0%}")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        backbone, _ = layer_of(dropout=0.0)
        backbone.model.eval()
        with torch.autocast("cpu", torch.bfloat16):
            operators(backbone)
            cache(backbone)
        rounding()

"""Counts the launches and bytes of one decoder layer of Qwen3-VL-2B in bf16, and prices them at an H100's rates.

Each operation costs the larger of its arithmetic and its bytes. Matmuls and attention are counted and not run, so this
needs no GPU. The fused kernels are those that Inductor makes for this CPU, by its own byte counts.
"""

import argparse
from collections import Counter
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from model import LORA_ALPHA, LORA_RANK, LORA_TARGETS, SHAPES, config_of
from peft import LoraConfig, inject_adapter_in_model
from torch._inductor import scheduler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForImageTextToText

from vl_lightning.families.registry import backbone_of
from vl_lightning.model import attention, fusion
from vl_lightning.model.lean import make_lean

FLOPS = 700e12
BYTES = 2.8e12
TOKENS = 8000
ROW = 2000
FREE = ("empty", "new_empty", "_unsafe_view", "detach", "lift_fresh", "_reinterpret_tensor")


class Bill(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seconds = Counter()
        self.launches = 0
        self.lines = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def add(self, kind, name, size, flops=0):
        seconds = max(size / BYTES, flops / FLOPS)
        self.seconds[kind] += seconds
        self.launches += 1
        self.lines.append(f"{seconds * 1e3:7.3f} ms  {kind:9} {name}")

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        kwargs = kwargs or {}
        if name == "sum_of_products":
            first, *others = zip(*args, strict=True)
            total = self._matmul("mm", first, {})
            return [total, *(self._matmul("addmm_", (total, *pair), {}) for pair in others)][-1]
        if name in ("mm", "addmm", "addmm_"):
            return self._matmul(name, args, kwargs)
        result = function(*args, **kwargs)
        if not function.is_view and not name.startswith(FREE):
            self.add("pointwise", name, bytes_of(args, result))
        return result

    def _matmul(self, name, args, kwargs):
        left, right = args[-2:]
        result = args[0] if name == "addmm_" else kwargs.get("out", left.new_empty(len(left), right.shape[1]))
        if name == "addmm" and args[0].ndim == 2:  # cuBLAS accumulates into a copy
            self.add("pointwise", "copy", bytes_of(args[0], result))
        kind = "big" if min(*left.shape, right.shape[1]) > 8 * LORA_RANK else "LoRA"
        self.add(
            kind, f"{name} {[*left.shape, right.shape[1]]}", bytes_of(args, result), 2 * left.numel() * right.shape[1]
        )
        return result.zero_()


def bytes_of(*values):
    tensors = [item for item in tree_leaves(values) if isinstance(item, torch.Tensor)]
    return sum(min(item.nbytes, item.untyped_storage().nbytes()) for item in tensors)


class PricedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, bill, query, key, value):
        output = torch.empty_like(query, memory_format=torch.contiguous_format)
        ctx.bill = bill
        ctx.flops = 2 * ROW * query.numel()
        ctx.save_for_backward(query, key, value, output)
        bill.add("big", "attention", bytes_of(query, key, value, output), ctx.flops)
        return output

    @staticmethod
    def backward(ctx, grad):
        ctx.bill.add("big", "attention", 2 * bytes_of(ctx.saved_tensors), 2.5 * ctx.flops)
        return None, *(torch.empty_like(item, memory_format=torch.contiguous_format) for item in ctx.saved_tensors[:3])


def layer_of(dropout):
    config = config_of(SHAPES["2b"], "qwen3_vl")
    config.text_config.num_hidden_layers = 1
    config.text_config.vocab_size = 64
    config.vision_config.depth = 0
    config.vision_config.deepstack_visual_indexes = []
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    lora = LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, lora_dropout=dropout, target_modules=LORA_TARGETS)
    backbone = backbone_of(inject_adapter_in_model(lora, model).train())
    for parameter in model.parameters():
        parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    backbone.accept_packs(attention.register_packed_attention())
    return backbone, backbone.language.layers[0]


def price(way, dropout):
    """The bill, and the bytes that a token keeps for backward."""
    (backbone, layer) = layer_of(dropout)
    bill = Bill()
    kept = {}
    hidden = torch.zeros(1, TOKENS, 2048).bfloat16().requires_grad_()
    cos = torch.ones(1, TOKENS, 128).bfloat16()
    pack_pass = SimpleNamespace(kept=None, pack=SimpleNamespace(visibility=None))
    forward = layer
    direction = torch.ones_like(hidden)
    if way == "eager":
        make_lean(backbone)
    elif way == "compiled":
        forward = partial(backbone.staged(layer), fusion.compiled, layer, torch.arange(TOKENS))

    def codegen(self, stock=scheduler.Scheduler.codegen):
        for node in self.nodes:
            if not node.is_extern() and not isinstance(node, scheduler.NopKernelSchedulerNode):
                bill.add("pointwise", node.get_name()[:70], node.get_read_write_buffers_sizes())
        return stock(self)

    def keep(tensor):
        if tensor.untyped_storage().nbytes() >= TOKENS and TOKENS in tensor.shape:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with ExitStack() as stack:
        stack.enter_context(patch.object(scheduler.Scheduler, "codegen", codegen))
        stack.enter_context(patch.object(attention, "packed_attention", lambda *a: PricedAttention.apply(bill, *a[:3])))
        # mkldnn's own matmuls would hide from the count, and a cached graph from `codegen`.
        stack.enter_context(patch.object(torch.backends.mkldnn, "is_available", lambda: False))
        stack.enter_context(torch._inductor.config.patch(fx_graph_cache=False))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        with bill:
            with torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(keep, lambda it: it):
                output = forward(hidden, position_embeddings=(cos, cos.clone()), pack_pass=pack_pass)
            output.backward(direction)
    return bill, sum(kept.values()) / TOKENS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", default=["stock", "eager", "compiled"])
    parser.add_argument("--dropouts", nargs="+", type=float, default=[0.0, 0.05])
    parser.add_argument("--itemize", action="store_true", help="print each launch")
    args = parser.parse_args()
    print(
        "| Layer | Dropout | Launches | Big matmuls and attention | LoRA | Pointwise | Total, ms | Kept, kB a token |"
    )
    print("|---" * 8 + "|")
    for way in args.ways:
        for dropout in args.dropouts:
            bill, kept = price(way, dropout)
            parts = [bill.seconds[kind] * 1e3 for kind in ("big", "LoRA", "pointwise")]
            cells = [way, dropout, bill.launches, *(f"{part:.2f}" for part in [*parts, sum(parts)]), round(kept / 1e3)]
            print("\n".join([*bill.lines * args.itemize, f"| {' | '.join(map(str, cells))} |"]), flush=True)


if __name__ == "__main__":
    main()

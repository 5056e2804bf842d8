"""Counts the arithmetic of one layer's routed experts in Qwen3-VL-30B-A3B: frozen, with our LoRA, and with PEFT's.

The tensors have no memory behind them, so this needs no GPU.
"""

import argparse

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import Qwen3VLMoeTextConfig
from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import Qwen3VLMoeTextExperts

from vl_lightning.model.expert_lora import route_expert_lora

FAKE = FakeTensorMode()
WIDTH = 2048
EXPERTS = 128
CHOSEN = 8
EXPERT_WIDTH = 768
PASSES = {"training, 8,192 tokens": (8192, True), "training, 2,048 tokens": (2048, True), "sampling, 64": (64, False)}


def layer(rank, routed):
    config = Qwen3VLMoeTextConfig(hidden_size=WIDTH, num_experts=EXPERTS, moe_intermediate_size=EXPERT_WIDTH)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        block = nn.ModuleDict({"experts": Qwen3VLMoeTextExperts(config)}).requires_grad_(False)
        if rank:
            targets = ["experts.gate_up_proj", "experts.down_proj"]
            inject_adapter_in_model(LoraConfig(r=rank, target_modules=[], target_parameters=targets), block)
    with FAKE:  # PEFT's pass does not run on the meta device
        for module in block.modules():
            for name, item in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(torch.empty(item.shape, dtype=torch.bfloat16), item.requires_grad))
    if routed:
        route_expert_lora(block)
    return block.experts


def grouped_flops(left, right, *_, **__):
    """By their shapes. However the rows are grouped, each meets one matrix."""
    return 2 * left[-2] * left[-1] * right[-1]


def flops(experts, tokens, with_backward):
    with FAKE:
        hidden = torch.empty(tokens, WIDTH, dtype=torch.bfloat16, requires_grad=True)
        chosen = torch.empty(tokens, CHOSEN, dtype=torch.int64)
        weights = torch.empty(tokens, CHOSEN, dtype=torch.bfloat16, requires_grad=True)
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten._grouped_mm: grouped_flops})
    with FAKE, torch.set_grad_enabled(with_backward), counter:
        output = experts(hidden, chosen, weights)
        if with_backward:
            output.backward(torch.empty_like(output))
    return counter.get_total_flops()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 32])
    ranks = parser.parse_args().ranks
    print("| Pass | Rank | Frozen experts, GFLOP | Ours, times that | PEFT's |\n|---|---|---|---|---|")
    for name, work in PASSES.items():
        frozen = flops(layer(0, routed=False), *work)
        for rank in ranks:
            ours, stock = (flops(layer(rank, routed), *work) / frozen for routed in (True, False))
            print(f"| {name} | {rank} | {frozen / 1e9:,.1f} | {ours:.3f} | {stock:.3f} |")


if __name__ == "__main__":
    main()

"""What training and sampling need of a device's memory, by estimates that err high."""

import math
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from vl_lightning.families.backbone import Backbone
from vl_lightning.model.expert_lora import padded_rank
from vl_lightning.model.lean import is_plain_lora
from vl_lightning.model.log_probs import CHUNK_LOGITS

USABLE = 0.8  # of free memory; the rest is for fragmentation and kernels' workspace


def full_shape(tensor: Tensor) -> torch.Size:
    """ZeRO-3 empties a parameter, and keeps its shape aside."""
    return getattr(tensor, "ds_shape", tensor.shape)


def count_values(module: nn.Module, trained: bool) -> int:
    return sum(math.prod(full_shape(item)) for item in module.parameters() if item.requires_grad == trained)


def free_bytes(device: torch.device, processes_on_host: int = 1) -> int:
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    return psutil.virtual_memory().available // processes_on_host


@dataclass
class Activations:
    """Of the heaviest pack, in bytes."""

    blocks: dict[nn.Module, int]
    """What each block that gets a gradient keeps for backward, in the order in which they are recomputed."""
    inputs: list[int]
    """What each keeps when it is recomputed."""
    beside: int
    """A chunk of logits, and one block at work with its gradients."""

    def total(self, recomputed: int) -> int:
        return self.beside + sum(self.inputs[:recomputed]) + sum(list(self.blocks.values())[recomputed:])

    def fewest_to_recompute(self, room: float) -> int:
        return next((count for count in range(len(self.blocks)) if self.total(count) <= room), len(self.blocks))


def activations(backbone: Backbone, tokens: int, patches: int, value_bytes: int, quantized: bool) -> Activations:
    config = backbone.model.config.text_config
    layers = list(backbone.language.layers)
    tower_trains = any(item.requires_grad and part == "vision" for item, part in backbone.parameter_parts().items())
    lengths = dict.fromkeys(backbone.tower_blocks, patches) | dict.fromkeys(layers, tokens)
    costs = {block: kept_bytes(backbone, block, length, value_bytes, quantized) for block, length in lengths.items()}
    blocks = {block: costs[block] for block in (costs if tower_trains else layers)}
    inputs = [lengths[block] * value_bytes * _linears(block)[0].in_features for block in blocks]
    logits = min(CHUNK_LOGITS, tokens * config.vocab_size)
    return Activations(blocks, inputs, 12 * logits + 2 * max(costs.values()))


def kept_bytes(backbone: Backbone, block: Any, tokens: int, value_bytes: int, quantized: bool = False) -> int:
    """What one block keeps for backward."""
    linears = _linears(block)
    in_tower = block in backbone.tower_blocks
    width = linears[0].in_features if in_tower else backbone.language.config.hidden_size
    norms = [module for module in block.modules() if "Norm" in type(module).__name__]
    is_lean = not in_tower and not any(norm.weight.requires_grad for norm in norms)
    # The projections' outputs, the attention's inputs and output, and what the norms keep: in fp32 unless lean.
    per_token = value_bytes * sum(layer.out_features for layer in linears)
    if in_tower:
        per_token += value_bytes * 4 * width
    elif hasattr(block, "self_attn"):  # twice as wide if its output is gated
        per_token += value_bytes * 2 * (block.self_attn.q_proj.out_features + block.self_attn.o_proj.in_features)
    per_token += 0 if is_lean else 6 * len(norms) * width
    per_token += backbone.kept_bytes(block, value_bytes)
    fixed = 0
    for layer in linears:
        ins = layer.in_features
        outs = layer.out_features
        if hasattr(layer, "lora_A"):
            rank = sum(layer.r.values())
            per_token += value_bytes * rank
            fixed += value_bytes * rank * (ins + outs)
            if quantized or not is_plain_lora(layer):
                has_dropout = any(isinstance(dropout, nn.Dropout) for dropout in layer.lora_dropout.values())
                per_token += ins * (value_bytes + 4 if has_dropout else value_bytes)
                per_token += outs * (4 + 2 * value_bytes) if layer.lora_variant else 0
            elif in_tower:
                per_token += value_bytes * ins
        elif layer.weight.requires_grad:
            per_token += value_bytes * ins
            if value_bytes < 4:
                fixed += value_bytes * ins * outs  # autocast's copy
    for module in block.modules():
        if hasattr(
            module, "parameter_name"
        ):  # LoRA on fused experts keeps its factors as the grouped matmul wants them
            rank = sum(map(padded_rank, module.r.values()))
            per_token += value_bytes * rank * backbone.language.config.num_experts_per_tok
            fixed += value_bytes * rank * module.num_experts * (module.in_features + module.out_features)
    return tokens * per_token + fixed


def _linears(block: nn.Module) -> list[Any]:
    """With their LoRA, if they have any."""
    found = [
        (name, module)
        for name, module in block.named_modules()
        if isinstance(getattr(module, "base_layer", module), nn.Linear)
    ]
    return [module for name, module in found if "lora_" not in name and not name.endswith("base_layer")]


def sampling_bytes(backbone: Backbone, tokens: int, samples: int, steps: int, value_bytes: int) -> int:
    """For prompts of this many tokens in all. Their keys and values are held in their pack, and in pages."""
    config = backbone.model.config.text_config
    attentions = [layer.self_attn for layer in backbone.language.layers if hasattr(layer, "self_attn")]
    per_token = value_bytes * sum(2 * attention.k_proj.out_features for attention in attentions)
    return per_token * (3 * tokens + samples * steps) + samples * 4 * (backbone.state_values() + 8 * config.vocab_size)

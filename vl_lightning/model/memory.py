"""Chooses how many blocks recompute their activations in backward."""

import math

import psutil
import torch
from torch import nn

from vl_lightning.model.log_probs import CHUNK_LOGITS
from vl_lightning.model.network import Network, full_shape

_USABLE = 0.8  # of free memory; the rest is for fragmentation and kernels' workspace


def free_bytes(device: torch.device, processes_on_host: int) -> int:
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    return psutil.virtual_memory().available // processes_on_host


def blocks_to_recompute(network: Network, tokens: int, patches: int, value_bytes: int, shards: int, free: int) -> int:
    """The fewest blocks, counted from the first, that let the heaviest pack fit by an estimate that errs high."""
    backbone, config = network.backbone, network.model.config.text_config
    vision = [] if network.tower.is_frozen else [patches * _kept_values(block) for block in backbone.tower_blocks]
    language = [tokens * (_kept_values(layer) + backbone.kept_values(layer)) for layer in backbone.language.layers]
    costs = [value_bytes * values for values in (*vision, *language)]
    trainable = sum(math.prod(full_shape(tensor)) for tensor in network.parameters() if tensor.requires_grad)
    logits = min(CHUNK_LOGITS, tokens * config.vocab_size)
    block_inputs = value_bytes * tokens * config.hidden_size * len(costs)
    # Gradients and two moments in fp32, a chunk of logits, and one block at work with its gradients.
    room = _USABLE * free - 12 * trainable / shards - 8 * logits - block_inputs - 2 * max(costs)
    return next((count for count in range(len(costs)) if sum(costs[count:]) <= room), len(costs))


def recomputable_blocks(network: Network) -> list[nn.Module]:
    return list(network.backbone.language.layers) if network.tower.is_frozen else network.backbone.blocks


def recompute_first(network: Network, count: int) -> None:
    # Reentrant checkpointing would leave vision LoRA without gradient.
    network.model.activation_checkpointing_enable({"use_reentrant": False})
    network.model.disable_input_require_grads()
    chosen = recomputable_blocks(network)[:count]
    for block in network.backbone.blocks:
        block.gradient_checkpointing = block in chosen  # type: ignore[assignment]


def _kept_values(block: nn.Module) -> int:
    """Values that its linear layers keep for backward, for each token."""
    linears = [
        module for name, module in block.named_modules() if isinstance(module, nn.Linear) and "lora_" not in name
    ]
    values = sum(linear.in_features + linear.out_features for linear in linears)
    is_lean = any(hasattr(module, "lora_A") and "forward" in vars(module) for module in block.modules())
    return values if is_lean else 3 * values  # stock LoRA keeps an fp32 input, and dropout its mask

"""LoRA on fused experts, applied to the tokens that were routed to them.

PEFT would add B x A to a copy of every expert in each pass. Its parameters and their layout stay as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from transformers.integrations import moe

_ALIGNMENT = 8  # a grouped matmul wants rows of a multiple of 16 bytes

Multiply = Callable[[Tensor, Tensor], Tensor]
"""(routed rows, in) and (experts, out, in) -> (routed rows, out): each row by its expert's matrix."""


class _Factors(NamedTuple):
    a: Tensor  # (experts, rank, in)
    b: Tensor  # (experts, out, rank)
    scale: float


def route_expert_lora(model: nn.Module) -> None:
    """Call it again after adding an adapter."""
    for module in model.modules():
        if isinstance(module, ParamWrapper) and _are_plain_experts(module.get_base_layer()):
            module.forward = partial(_adapted_experts, module)


def padded_rank(rank: int) -> int:
    return rank + -rank % _ALIGNMENT


def _are_plain_experts(module: Any) -> bool:
    """An adapter may also target a router's matrix, and a plug-in family's experts may have another form."""
    unusual = ("has_bias", "is_transposed", "has_post_expert_norm")
    return hasattr(module, "gate_up_proj") and not any(getattr(module, flag, False) for flag in unusual)


def _adapted_experts(wrapper: ParamWrapper, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """(tokens, hidden), and each token's experts and their weights, (tokens, k) -> (tokens, hidden)."""
    if wrapper.disable_adapters or wrapper.merged:
        return ParamWrapper.forward(wrapper, hidden, chosen, weights)
    experts = wrapper.get_base_layer()
    of_gate_up = _active_factors(wrapper, "gate_up_proj")
    of_down = _active_factors(wrapper, "down_proj")
    if not of_gate_up and not of_down:
        return experts(hidden, chosen, weights)

    expert_of_row, order = chosen.flatten().sort()
    multiply = _choose_matmul(experts, hidden, chosen, expert_of_row)
    rows = hidden.to(experts.gate_up_proj.dtype)[order // chosen.shape[1]]  # (tokens x k, hidden), by expert
    rows = experts._apply_gate(_project(multiply, rows, experts.gate_up_proj, of_gate_up))
    rows = _project(multiply, rows, experts.down_proj, of_down)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, chosen.shape)
    return (by_token * weights[..., None]).sum(dim=1).to(hidden.dtype)


def _active_factors(wrapper: ParamWrapper, parameter_name: str) -> list[_Factors]:
    """PEFT nests one wrapper for each parameter."""
    while isinstance(wrapper, ParamWrapper) and wrapper.parameter_name != parameter_name:
        wrapper = wrapper.base_layer
    if not isinstance(wrapper, ParamWrapper):
        return []
    factors = []
    for name in wrapper.active_adapters:
        if name in wrapper.lora_A:
            a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1))
            b = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
            factors.append(_Factors(a, b, wrapper.scaling[name]))
    return factors


def _project(multiply: Multiply, rows: Tensor, matrices: Tensor, factors: list[_Factors]) -> Tensor:
    output = multiply(rows, matrices)
    for a, b, scale in factors:
        lacking = padded_rank(a.shape[1]) - a.shape[1]
        if lacking:
            a = F.pad(a, (0, 0, 0, lacking))
            b = F.pad(b, (0, lacking))
        output = output.add_(multiply(multiply(rows, a) * scale, b))
    return output


def _choose_matmul(experts: Any, hidden: Tensor, chosen: Tensor, expert_of_row: Tensor) -> Multiply:
    """As for frozen experts: a batched one for a few tokens, or in a CUDA graph where the grouped one would wait."""
    kind = experts.config._experts_implementation
    if kind == "auto" and not torch.is_grad_enabled():
        kind = moe.get_best_experts_implementation(experts, hidden, chosen)
    if kind == "batched_mm":
        return partial(_batched, expert_of_row)
    numbers = torch.arange(experts.num_experts, device=chosen.device)
    return partial(_grouped, torch.searchsorted(expert_of_row, numbers, right=True, out_int32=True))


def _batched(expert_of_row: Tensor, rows: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(matrices[expert_of_row].to(rows.dtype), rows[..., None]).squeeze(-1)


def _grouped(ends: Tensor, rows: Tensor, matrices: Tensor) -> Tensor:
    return moe._grouped_linear(rows, matrices.contiguous().to(rows.dtype), offs=ends)

"""The same arithmetic as the stock layers, with fewer passes over memory and less kept for backward.

A norm's or an activation's output carries a formula: how to compute it again from tensors that are kept anyway.
The LoRA layer that reads it keeps the formula instead of the output.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from vl_lightning.families import int8
from vl_lightning.families.backbone import Backbone, wrap_forward
from vl_lightning.families.projection import accumulate, through_ups
from vl_lightning.model.expert_lora import route_expert_lora

_RMS_NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")


def make_lean(backbone: Backbone) -> None:
    """Call it once LoRA is in place and the trainable parameters are chosen."""
    route_expert_lora(backbone.language)
    for block in backbone.blocks:
        for name, module in block.named_modules():
            if type(module) is LoraLinear and is_plain_lora(module):
                wrap_forward(module, _lora, module)
            elif hasattr(module, "gate_proj") and "SiLU" in type(module.act_fn).__name__:
                module.forward = partial(_gated_mlp, module)
            elif int8.is_int8(module):
                int8.settle(module)
            elif name in _RMS_NORMS and not module.weight.requires_grad:
                module.forward = partial(_rms_norm, module, backbone.plain_norms)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """What a matmul with this tensor runs in."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def _with_formula(output: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        output.formula = (function, inputs)  # type: ignore[attr-defined]
    return output


def is_plain_lora(layer: LoraLinear) -> bool:
    frozen = not any(parameter.requires_grad for parameter in layer.base_layer.parameters())
    no_dropout = all(isinstance(dropout, nn.Identity) for dropout in layer.lora_dropout.values())
    return type(layer.base_layer) is nn.Linear and frozen and no_dropout and not layer.lora_variant


def _lora(layer: LoraLinear, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged:
        return forward(x)
    [name] = layer.active_adapters
    function, inputs = getattr(x, "formula", (None, (x,)))
    weight = layer.base_layer.weight
    a = layer.lora_A[name].weight
    b = layer.lora_B[name].weight
    dtype = compute_dtype(weight)
    scale = layer.scaling[name]
    with torch.no_grad():
        flat = x.reshape(-1, x.shape[-1]).to(dtype)
        low = flat @ a.to(dtype).T  # (tokens, r)
    if torch.is_grad_enabled():
        output = _LoraLinear.apply(x, weight, a, b, low, scale, function, *(tensor.detach() for tensor in inputs))
    else:
        output = low.new_empty(*x.shape[:-1], len(weight))
    # Recomputation stops at a block's last saved tensor, so it never does this for the block's last projection.
    with torch.no_grad():
        rows = output.detach().view(len(flat), len(weight))
        torch.mm(flat, weight.to(dtype).T, out=rows).addmm_(low, b.to(dtype).T, alpha=scale)
        if layer.base_layer.bias is not None:
            rows.add_(layer.base_layer.bias)
    return output


class _LoraLinear(torch.autograd.Function):
    """Forward only saves what backward needs. The caller fills the output."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, a: Tensor, b: Tensor, low: Tensor, scale: float, *formula: Any
    ) -> Tensor:
        ctx.scale = scale
        ctx.recompute = formula[0]
        ctx.shape = x.shape
        ctx.save_for_backward(weight, a, b, low, *formula[1:])
        return low.new_empty(*x.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, a, b, low, *inputs = ctx.saved_tensors
        dtype = low.dtype
        grad = grad.reshape(len(low), len(weight))
        grad_low, [grad_up] = through_ups([grad], low, [b.to(dtype)])
        grad_low.mul_(ctx.scale)
        x = ctx.recompute(*inputs) if ctx.recompute else inputs[0]
        grad_a = grad_low.T @ x.reshape(len(low), -1).to(dtype)
        del x  # before its gradient takes as much memory
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = accumulate([grad, grad_low], [weight.to(dtype), a.to(dtype)]).view(ctx.shape)
        return grad_x, None, grad_a, grad_up.mul(ctx.scale).contiguous(), None, None, None, *[None] * len(inputs)


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    gate = mlp.gate_proj(x)
    up = mlp.up_proj(x)
    return mlp.down_proj(_with_formula(_SwiGLU.apply(gate, up), _swiglu, gate, up))


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        # A block's memory peaks here. Nothing reads the inputs again, so their gradients overwrite them.
        if torch._C._autograd._get_current_graph_task_keep_graph():
            gate = gate.clone()
            up = up.clone()
        grad_gate = torch.ops.aten.silu_backward.grad_input(up.mul_(grad), gate, grad_input=up)
        return grad_gate, F.silu(gate, inplace=True).mul_(grad)


def _rms_norm(norm: Any, plain: bool, x: Tensor) -> Tensor:
    # A copy, because a sharded weight is released before the formula runs.
    gain = norm.weight.clone() if plain else 1 + norm.weight.float()
    inverse = torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True, dtype=torch.float32)
    inverse = inverse.square_().div_(x.shape[-1]).add_(norm.variance_epsilon if plain else norm.eps).rsqrt_()
    return _with_formula(_RMSNorm.apply(x, inverse, gain), _scaled, x, inverse, gain)


def _scaled(x: Tensor, inverse: Tensor, gain: Tensor) -> Tensor:
    """Rounds where the stock norms do: before a half-precision gain, after an fp32 one."""
    return (x * inverse).to(torch.promote_types(x.dtype, gain.dtype)).mul_(gain).to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, inverse: Tensor, gain: Tensor) -> Tensor:
        ctx.save_for_backward(x, inverse, gain)
        return _scaled(x, inverse, gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, inverse, gain = ctx.saved_tensors
        grad = grad * gain.float()
        along = (grad * x).mean(-1, keepdim=True).mul_(inverse.square())
        return grad.addcmul_(x, along, value=-1).mul_(inverse).to(x.dtype), None, None

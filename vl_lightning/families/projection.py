"""Linear layers with LoRA, for compiled blocks. They make as few passes over memory as they can."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vl_lightning.families import int8

_BITS = 0xFFFFFFFF


def project(x: Tensor, layers: Sequence[Any], seed: Tensor) -> list[Tensor]:
    """Layers, with or without LoRA, that read the same (L, features). `seed`, (L,), decides their dropout."""
    device = x.device.type
    x = x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
    if not all(_is_plain(layer) for layer in layers):
        return [_alone(layer, x, seed + place) for place, layer in enumerate(layers, 1)]
    inputs = [_dropped(x, _trained(layer.lora_dropout), seed + place) for place, layer in enumerate(layers, 1)]
    matrices = [_trained(layer.lora_A).weight.to(x.dtype) for layer in layers]
    if all(item is x for item in inputs):  # one matmul serves all A matrices, and `_Adapted` gives x their gradient
        joined = torch.cat(matrices)
        low = F.linear(x.detach(), joined)
        shared = joined.detach()
    else:
        low = torch.cat([F.linear(*pair) for pair in zip(inputs, matrices, strict=True)], dim=1)
        shared = None
    bases = [layer.base_layer for layer in layers]
    ups = [_scaled_b(layer).to(x.dtype) for layer in layers]
    outputs = _Adapted.apply(x, low, shared, *(base.weight.to(x.dtype) for base in bases), *ups)
    pairs = zip(outputs, bases, strict=True)
    return [output if base.bias is None else output + base.bias.to(x.dtype) for output, base in pairs]


def accumulate(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    total = lefts[0] @ rights[0]
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total.addmm_(left, right)
    return total


# An operator of its own, or the compiler would copy the total for each product.
sum_of_products = torch.library.custom_op("vl_lightning::sum_of_products", accumulate, mutates_args=())
sum_of_products.register_fake(lambda lefts, rights: lefts[0].new_empty(lefts[0].shape[0], rights[0].shape[1]))


class _Adapted(torch.autograd.Function):
    """(x, x times the A matrices, those if x needs their gradient, each frozen weight, each B) -> each output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, low: Tensor, shared: Tensor | None, *matrices: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(low, shared, *matrices)
        weights = matrices[: len(matrices) // 2]
        ups = matrices[len(matrices) // 2 :]
        each = zip(low.split([up.shape[1] for up in ups], dim=1), ups, weights, strict=True)
        return tuple(sum_of_products([part, x], [up.T, weight.T]) for part, up, weight in each)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        low, shared, *matrices = ctx.saved_tensors
        weights = matrices[: len(grads)]
        ups = matrices[len(grads) :]
        grad_low, grad_ups = through_ups(grads, low, ups)
        lefts = [*grads] if shared is None else [grad_low, *grads]
        rights = weights if shared is None else [shared, *weights]
        return sum_of_products(lefts, rights), grad_low, None, *[None] * len(weights), *grad_ups


def through_ups(grads: Sequence[Tensor], low: Tensor, ups: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The backward pass of LoRA's B matrices, in eager and compiled blocks: the gradients of `low` and of each."""
    of_lows = [grad @ up for grad, up in zip(grads, ups, strict=True)]
    lows = low.split([up.shape[1] for up in ups], dim=1)
    grad_ups = [(part.T @ grad).T for grad, part in zip(grads, lows, strict=True)]
    return torch.cat(of_lows, dim=1) if len(ups) > 1 else of_lows[0], grad_ups


def _is_plain(layer: Any) -> bool:
    if not hasattr(layer, "lora_A") or layer.lora_variant:
        return False
    return type(layer.base_layer) is nn.Linear and not layer.base_layer.weight.requires_grad


def _alone(layer: Any, x: Tensor, seed: Tensor) -> Tensor:
    if not hasattr(layer, "lora_A"):
        return _without_lora(layer, x)
    base = layer.base_layer
    a = _trained(layer.lora_A).weight
    b = _scaled_b(layer)
    dropped = _dropped(x, _trained(layer.lora_dropout), seed)
    update = F.linear(F.linear(dropped, a), b)
    if not layer.lora_variant:
        return _without_lora(base, x) + update
    # DoRA, as PEFT has it: the norm gets no gradient, and dropout leaves the base's own output alone.
    weight = _dense_weight(base, x.dtype)
    gain = _trained(layer.lora_magnitude_vector).weight / (weight + b @ a).detach().float().norm(dim=1)
    plain = _without_lora(base, x)
    unbiased = plain if base.bias is None else plain - base.bias
    output = plain + (gain - 1) * (unbiased if dropped is x else F.linear(dropped, weight)) + gain * update
    return output.to(plain.dtype)


def _without_lora(layer: Any, x: Tensor) -> Tensor:
    return int8.linear(layer, x) if int8.is_int8(layer) else layer(x)


def _dense_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    if int8.is_int8(layer):
        return int8.dequantized(layer.state.CB, layer.state.SCB, dtype)
    if hasattr(layer.weight, "quant_state"):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(layer.weight, layer.weight.quant_state).to(dtype)
    return layer.weight


def _scaled_b(layer: Any) -> Tensor:
    b = _trained(layer.lora_B).weight
    scale = _trained(layer.scaling)
    return b if scale == 1 else b * scale  # Inductor fails on an input times 1, or plus 0, that is to be recomputed


def _trained(by_adapter: Any) -> Any:
    return by_adapter["default"]


def _dropped(x: Tensor, dropout: nn.Module, seed: Tensor) -> Tensor:
    """The mask is a hash of each value's place, so backward makes it again, and the compiled code can be checked."""
    if not isinstance(dropout, nn.Dropout) or not dropout.training:
        return x
    draws = _hashed(_hashed(seed)[:, None] + torch.arange(x.shape[1], device=x.device))
    return torch.where(draws >= int(dropout.p * _BITS), x / (1 - dropout.p), 0)


def _hashed(values: Tensor) -> Tensor:
    """Mixes the low 32 bits. The products stay within int64."""
    values = values & _BITS
    for _ in range(2):
        values = (values ^ (values >> 16)) * 0x45D9F3B & _BITS
    return values ^ (values >> 16)

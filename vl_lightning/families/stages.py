"""Blocks as plain functions that compile: one stage before the attention, which is left as it is, and one after it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from vl_lightning.families.backbone import Fuse, PackPass

_BITS = 0xFFFFFFFF


def decoder_layer(
    fuse: Fuse, layer: Any, seed: Tensor, hidden: Tensor, *, position_embeddings: Any, pack_pass: PackPass, **_: Any
) -> Tensor:
    cos, sin = (part[0] for part in position_embeddings)
    query, key, value, *gate = fuse(_before_attention)(layer, seed, hidden[0], cos, sin)
    attention = layer.self_attn
    dropout = attention.attention_dropout
    attended = attend(attention, query, key, value, dropout=dropout, pack_pass=pack_pass)
    return with_experts(layer, fuse(_after_attention)(layer, seed, hidden[0], attended, *gate))


def attend(attention: Any, *states: Tensor, **options: Any) -> Tensor:
    """(L, heads, size) each -> (L, heads x size)."""
    function = AttentionInterface()[attention.config._attn_implementation]
    query, key, value = (item.transpose(0, 1)[None] for item in states)
    return function(attention, query, key, value, None, scaling=attention.scaling, **options)[0][0].flatten(1)


def _before_attention(layer: Any, seed: Tensor, hidden: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    attention = layer.self_attn
    projections = [attention.q_proj, attention.k_proj, attention.v_proj]
    query, key, value = project(stock(layer.input_layernorm, hidden), projections, seed)
    size, gate = attention.head_dim, []
    if query.shape[1] > attention.o_proj.in_features:  # the second half of each head gates its output
        query, gates = query.unflatten(1, (-1, 2 * size)).chunk(2, dim=-1)
        query, gate = query.flatten(1), [gates.flatten(1)]
    query, key, value = (item.unflatten(1, (-1, size)) for item in (query, key, value))
    if hasattr(attention, "q_norm"):
        query, key = stock(attention.q_norm, query), stock(attention.k_norm, key)
    return [rotate(query, cos, sin).to(value.dtype), rotate(key, cos, sin).to(value.dtype), value, *gate]


def _after_attention(layer: Any, seed: Tensor, hidden: Tensor, attended: Tensor, *gate: Tensor) -> Tensor:
    attended = attended * gate[0].sigmoid() if gate else attended
    return with_mlp(layer, seed, hidden + project(attended, [layer.self_attn.o_proj], seed + 10)[0])


def with_mlp(layer: Any, seed: Tensor, hidden: Tensor) -> Tensor:
    if hasattr(layer.mlp, "experts"):
        return hidden
    return hidden + mlp(layer.mlp, stock(layer.post_attention_layernorm, hidden), seed + 20)


def with_experts(layer: Any, hidden: Tensor) -> Tensor:
    """(L, hidden) -> (1, L, hidden). The shapes of routed experts depend on the data, so they are not compiled."""
    hidden = hidden[None]
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden)) if hasattr(layer.mlp, "experts") else hidden


def mlp(module: Any, x: Tensor, seed: Tensor) -> Tensor:
    if hasattr(module, "gate_proj"):
        gate, up = project(x, [module.gate_proj, module.up_proj], seed)
        return project(module.act_fn(gate) * up, [module.down_proj], seed + 10)[0]
    first, last = (child for child in module.children() if hasattr(child, "in_features"))
    [activation] = (child for child in module.children() if not hasattr(child, "in_features"))
    return project(activation(project(x, [first], seed)[0]), [last], seed + 10)[0]


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """(L, heads, size) and (L, rotated size)."""
    half = cos.shape[-1] // 2
    turned, rest = states[..., : 2 * half], states[..., 2 * half :]
    swapped = turned.unflatten(-1, (2, half)).flip(-2).flatten(-2)
    sign = torch.where(torch.arange(2 * half, device=sin.device) < half, -1, 1)
    turned = turned * cos[:, None] + swapped * (sin * sign)[:, None]
    return torch.cat([turned, rest], dim=-1) if rest.shape[-1] else turned


def stock(module: nn.Module, *inputs: Tensor) -> Tensor:
    """Past any wrapper on this one instance."""
    return type(module).forward(module, *inputs)


def project(x: Tensor, layers: Sequence[Any], seed: Tensor) -> list[Tensor]:
    """Linear layers, with or without LoRA, that read the same (L, features). Their A matrices share one matmul."""
    device = x.device.type
    x = x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
    adapted = [layer for layer in layers if hasattr(layer, "lora_A")]
    matrices = [_own(layer.lora_A).weight for layer in adapted]
    inputs = [_dropped(x, _own(layer.lora_dropout), seed + place) for place, layer in enumerate(adapted)]
    if adapted and all(item is x for item in inputs):
        lows = list(F.linear(x, torch.cat(matrices)).split([len(matrix) for matrix in matrices], dim=1))
    else:
        lows = [F.linear(item, matrix) for item, matrix in zip(inputs, matrices, strict=True)]
    return [
        _adapted(layer, x, inputs.pop(0), lows.pop(0)) if hasattr(layer, "lora_A") else layer(x) for layer in layers
    ]


def _adapted(layer: Any, x: Tensor, dropped: Tensor, low: Tensor) -> Tensor:
    base, b = layer.base_layer, _own(layer.lora_B).weight * _own(layer.scaling)
    if not layer.lora_variant:
        return torch.addmm(base(x), low, b.T)
    # DoRA, as PEFT has it: the norm gets no gradient, and dropout leaves the base's own output alone.
    merged = base.weight + b.detach() @ _own(layer.lora_A).weight.detach()
    gain = _own(layer.lora_magnitude_vector).weight / merged.detach().float().norm(dim=1)
    plain = F.linear(x, base.weight)
    output = plain + (gain - 1) * (plain if dropped is x else F.linear(dropped, base.weight)) + gain * F.linear(low, b)
    return (output if base.bias is None else output + base.bias).to(plain.dtype)


def _own(by_adapter: Any) -> Any:
    return by_adapter["default"]


def _dropped(x: Tensor, dropout: nn.Module, seed: Tensor) -> Tensor:
    """The mask is a hash of each value's place, so backward makes it again, and the compiled code can be checked."""
    if not isinstance(dropout, nn.Dropout) or not dropout.training:
        return x
    rows = _hashed(_hashed(seed) + torch.arange(x.shape[0], device=x.device))
    draws = _hashed(rows[:, None] + torch.arange(x.shape[1], device=x.device))
    return torch.where(draws >= int(dropout.p * _BITS), x / (1 - dropout.p), 0)


def _hashed(values: Tensor) -> Tensor:
    """Mixes the low 32 bits. The products stay within int64."""
    values = values & _BITS
    for _ in range(2):
        values = (values ^ (values >> 16)) * 0x45D9F3B & _BITS
    return values ^ (values >> 16)

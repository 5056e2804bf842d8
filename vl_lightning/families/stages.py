"""Blocks as plain functions that compile: one stage before the attention, which is left as it is, and one after it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from vl_lightning.families.passes import Fuse, PackPass
from vl_lightning.families.projection import project


def decoder_layer(
    fuse: Fuse, layer: Any, seed: Tensor, hidden: Tensor, *, position_embeddings: Any, pack_pass: PackPass, **_: Any
) -> Tensor:
    cos, sin = (part[0] for part in position_embeddings)
    hidden = hidden.squeeze(0)
    query, key, value, *gate = fuse(_before_attention)(layer, seed, hidden, cos, sin)
    attention = layer.self_attn
    dropout = attention.attention_dropout
    attended = attend(attention, query, key, value, dropout=dropout, pack_pass=pack_pass)
    return with_experts(layer, fuse(_after_attention)(layer, seed, hidden, attended, *gate))


def attend(attention: Any, *states: Tensor, **options: Any) -> Tensor:
    """(L, heads, size) each -> (L, heads x size)."""
    function = AttentionInterface()[attention.config._attn_implementation]
    query, key, value = (item.transpose(0, 1)[None] for item in states)
    return function(attention, query, key, value, None, scaling=attention.scaling, **options)[0].squeeze(0).flatten(1)


def _before_attention(layer: Any, seed: Tensor, hidden: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    attention = layer.self_attn
    projections = [attention.q_proj, attention.k_proj, attention.v_proj]
    query, key, value = project(stock(layer.input_layernorm, hidden), projections, seed)
    size = attention.head_dim
    gate = []
    if query.shape[1] > attention.o_proj.in_features:  # the second half of each head gates its output
        query, gates = query.unflatten(1, (-1, 2 * size)).chunk(2, dim=-1)
        query = query.flatten(1)
        gate = [gates.flatten(1)]
    query, key, value = (item.unflatten(1, (-1, size)) for item in (query, key, value))
    if hasattr(attention, "q_norm"):
        query = stock(attention.q_norm, query)
        key = stock(attention.k_norm, key)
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
    return turned(states, cos, signed(sin))


def signed(sin: Tensor) -> Tensor:
    size = sin.shape[-1]
    return sin * torch.where(torch.arange(size, device=sin.device) < size // 2, -1, 1)


def turned(states: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    size = cos.shape[-1]
    front = states[..., :size]
    rest = states[..., size:]
    swapped = front.unflatten(-1, (2, size // 2)).flip(-2).flatten(-2)
    front = torch.addcmul(front * cos[:, None], swapped, signed_sin[:, None])
    return torch.cat([front, rest], dim=-1) if rest.shape[-1] else front


def stock(module: nn.Module, *inputs: Tensor) -> Tensor:
    """Past any wrapper on this one instance."""
    return type(module).forward(module, *inputs)

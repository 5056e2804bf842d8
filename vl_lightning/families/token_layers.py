"""Decoder layers for one token of each sample, as few operators on plain tensors. They give what the stock ones do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from vl_lightning.families import stages
from vl_lightning.families.passes import Attention, Fuse, TokenPass
from vl_lightning.rounding import rounded_by_chance


class NotPlain(Exception):
    """The layer has a part that only its own module can compute, such as quantized weights or DoRA."""


@dataclass
class Projection:
    """Linear layers that read the same input, with their outputs side by side."""

    weights: list[Tensor]
    bias: Tensor | None
    down: Tensor | None  # (ranks, inputs): all LoRA's A matrices
    up: Tensor | None  # (outputs, ranks): the scaled B matrices along the diagonal

    @classmethod
    def of(cls, layers: Sequence[Any]) -> "Projection":
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        if any(type(base) is not nn.Linear for base in bases):
            raise NotPlain
        bias = None
        if any(base.bias is not None for base in bases):
            zeros = bases[0].weight.new_zeros
            bias = torch.cat([zeros(base.out_features) if base.bias is None else base.bias for base in bases])
        downs, ups = zip(*map(_factors, layers), strict=True)
        weights = [base.weight for base in bases]
        if not any(map(len, downs)):
            return cls(weights, bias, None, None)
        return cls(weights, bias, torch.cat(downs), torch.block_diag(*ups))

    def __call__(self, x: Tensor) -> Tensor:
        if len(self.weights) == 1:
            output = F.linear(x, self.weights[0], self.bias)
        else:
            output = torch.cat([F.linear(x, weight) for weight in self.weights], dim=1)
            output = output if self.bias is None else output + self.bias.to(output.dtype)
        if self.down is None or self.up is None:
            return output
        return torch.addmm(output, F.linear(x, self.down), self.up.T)

    def cast(self, dtype: torch.dtype) -> "Projection":
        """Its small tensors, which autocast would cast again for each token."""
        bias, down, up = (None if item is None else item.to(dtype) for item in (self.bias, self.down, self.up))
        return Projection(self.weights, bias, down, up)

    def merged(self, dtype: torch.dtype) -> "Projection":
        """One matrix, which is a copy unless there was nothing to merge."""
        if self.down is None or self.up is None:
            joined = torch.cat(self.weights) if len(self.weights) > 1 else self.weights[0]
            return Projection([joined.to(dtype)], self.bias, None, None)
        with torch.autocast(self.up.device.type, enabled=False):
            exact = torch.cat(self.weights).float().addmm_(self.up.float(), self.down.float())
        if dtype == torch.float32:  # a CPU multiplies a few rows faster in this layout
            return Projection([exact.T.contiguous().T], self.bias, None, None)
        return Projection([rounded_by_chance(exact, dtype, seed=0)], self.bias, None, None)


def _factors(layer: Any) -> tuple[Tensor, Tensor]:
    """A and the scaled B, in fp32. Without LoRA they have the rank 0."""
    weight = getattr(layer, "base_layer", layer).weight
    down = weight.new_zeros(0, weight.shape[1], dtype=torch.float32)
    up = weight.new_zeros(weight.shape[0], 0, dtype=torch.float32)
    if type(layer) is nn.Linear:
        return down, up
    if type(layer) is not LoraLinear or layer.merged or layer.disable_adapters:
        raise NotPlain
    for name in (name for name in layer.active_adapters if name in layer.lora_A):
        if name in layer.lora_variant or layer.lora_B[name].bias is not None:
            raise NotPlain
        down = torch.cat([down, layer.lora_A[name].weight.float()])
        up = torch.cat([up, layer.lora_B[name].weight.float() * layer.scaling[name]], dim=1)
    return down, up


@dataclass
class Norm:
    """RMSNorm. It rounds where the stock ones do: before a half-precision gain, and after an fp32 one."""

    gain: Tensor
    epsilon: Tensor

    @classmethod
    def of(cls, module: Any, is_plain: bool) -> "Norm":
        if "RMSNorm" not in type(module).__name__:
            raise NotPlain
        gain = module.weight.detach() if is_plain else 1 + module.weight.float()
        return cls(gain, gain.new_full((), module.variance_epsilon if is_plain else module.eps, dtype=torch.float32))

    def __call__(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse = torch.addcmul(self.epsilon, length, length, value=1 / x.shape[-1]).rsqrt_()
        return (x * inverse).to(torch.promote_types(x.dtype, self.gain.dtype)).mul_(self.gain).to(x.dtype)


@dataclass
class TokenLayer:
    """The parts that layers with attention and with recurrence share. A layer with experts has no `gate_and_up`."""

    block: Any
    first_norm: Norm
    inputs: Projection
    output: Projection
    second_norm: Norm
    gate_and_up: Projection | None
    down: Projection | None

    @classmethod
    def around(cls, block: Any, inputs: Sequence[Any], output: Any, plain_norms: bool, **others: Any) -> Self:
        mlp = block.mlp
        is_dense = not hasattr(mlp, "experts")
        if is_dense and "SiLU" not in type(getattr(mlp, "act_fn", None)).__name__:
            raise NotPlain
        return cls(
            block,
            Norm.of(block.input_layernorm, plain_norms),
            Projection.of(inputs),
            Projection.of([output]),
            Norm.of(block.post_attention_layernorm, plain_norms),
            Projection.of([mlp.gate_proj, mlp.up_proj]) if is_dense else None,
            Projection.of([mlp.down_proj]) if is_dense else None,
            **others,
        )

    def __call__(self, fuse: Fuse, hidden: Tensor, cos: Tensor, sin: Tensor, token_pass: TokenPass) -> Tensor:
        """(slots, hidden) -> the same. `sin` is signed."""
        raise NotImplementedError

    @property
    def values(self) -> int:
        """Of its matrices."""
        return sum(weight.numel() for item in self._projections().values() for weight in item.weights)

    def cast(self, dtype: torch.dtype) -> Self:
        return self._changed(lambda projection: projection.cast(dtype))

    def merged(self, dtype: torch.dtype) -> Self:
        return self._changed(lambda projection: projection.merged(dtype))

    def after_mixing(self, hidden: Tensor, mixed: Tensor) -> Tensor:
        hidden = hidden + self.output(mixed)
        if self.gate_and_up is None or self.down is None:
            return hidden
        gate, up = self.gate_and_up(self.second_norm(hidden)).chunk(2, dim=1)
        return hidden + self.down(F.silu(gate).mul_(up))

    def with_experts(self, hidden: Tensor) -> Tensor:
        """Their shapes depend on the data, so they are not compiled."""
        return hidden if self.down else hidden + self.block.mlp(self.second_norm(hidden)[None])[0]

    def _projections(self) -> dict[str, Projection]:
        members = {item.name: getattr(self, item.name) for item in fields(self)}
        return {name: item for name, item in members.items() if isinstance(item, Projection)}

    def _changed(self, change: Callable[[Projection], Projection]) -> Self:
        return replace(self, **{name: change(item) for name, item in self._projections().items()})  # type: ignore[arg-type]


@dataclass
class AttentionLayer(TokenLayer):
    head_norm: Norm | None
    """With a gain for each query head and key head."""
    heads: int
    key_heads: int
    size: int
    scale: float
    is_gated: bool
    """The second half of each query head gates its output."""

    @classmethod
    def of(cls, block: Any, plain_norms: bool) -> "AttentionLayer":
        attention = block.self_attn
        size = attention.head_dim
        heads = attention.o_proj.in_features // size
        key_heads = attention.k_proj.out_features // size
        head_norm = None
        if hasattr(attention, "q_norm"):
            of_queries = Norm.of(attention.q_norm, plain_norms)
            of_keys = Norm.of(attention.k_norm, plain_norms)
            gains = [of_queries.gain.expand(heads, -1), of_keys.gain.expand(key_heads, -1)]
            head_norm = Norm(torch.cat(gains), of_queries.epsilon)
        inputs = [attention.q_proj, attention.k_proj, attention.v_proj]
        is_gated = attention.q_proj.out_features > heads * size
        shape = {"heads": heads, "key_heads": key_heads, "size": size, "scale": attention.scaling, "is_gated": is_gated}
        return cls.around(block, inputs, attention.o_proj, plain_norms, head_norm=head_norm, **shape)

    def __call__(self, fuse: Fuse, hidden: Tensor, cos: Tensor, sin: Tensor, token_pass: TokenPass) -> Tensor:
        attend = token_pass.attentions[self.block.self_attn.layer_idx]
        return self.with_experts(fuse(_attention_layer)(self, hidden, cos, sin, attend))


def _attention_layer(layer: AttentionLayer, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attention) -> Tensor:
    heads = layer.inputs(layer.first_norm(hidden)).unflatten(1, (-1, layer.size))  # (slots, all heads, size)
    turned = heads[:, : -layer.key_heads]
    value = heads[:, -layer.key_heads :]
    if layer.is_gated:
        gate = turned[:, 1 : 2 * layer.heads : 2]
        turned = torch.cat([turned[:, : 2 * layer.heads : 2], turned[:, 2 * layer.heads :]], dim=1)
    if layer.head_norm:
        turned = layer.head_norm(turned)
    query, key = stages.turned(turned, cos, sin).to(value.dtype).split([layer.heads, layer.key_heads], dim=1)
    mixed = attend(query, key, value, layer.scale)
    if layer.is_gated:
        mixed = mixed * gate.sigmoid()
    return layer.after_mixing(hidden, mixed.flatten(1))

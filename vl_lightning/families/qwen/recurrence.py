"""Qwen3.5's linear attention over a pack. Each branch goes on from the state that its prefix has left."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# These two run flash-linear-attention's kernels where that is installed.
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule, torch_recurrent_gated_delta_rule

from vl_lightning.families import stages
from vl_lightning.families.passes import Fuse, PackPass, TokenPass
from vl_lightning.families.projection import project
from vl_lightning.families.token_layers import TokenLayer
from vl_lightning.pack import Visibility, upload

_CHUNK = 64  # the delta rule pads to this
_LEAST_TRUNK = 16  # a shorter common stretch is cheaper to repeat than to give a call of its own


def linear_attention(mixer: Any, forward: Callable[..., Tensor], hidden_states: Tensor, **kwargs: Any) -> Tensor:
    passing = kwargs.get("pack_pass") or kwargs.get("token_pass")
    if passing is None:
        return forward(hidden_states, **kwargs)
    mixed, gate, b, a = (projection(hidden_states).squeeze(0) for projection in _projections(mixer))
    mix = _mix_pack if isinstance(passing, PackPass) else _mix_token
    return mixer.out_proj(_gated(mixer, mix(mixer, passing, mixed, b, a), gate)[None])


def staged_layer(fuse: Fuse, layer: Any, seed: Tensor, hidden: Tensor, *, pack_pass: PackPass, **_: Any) -> Tensor:
    hidden = hidden.squeeze(0)
    mixed, gate, b, a = fuse(_before)(layer, seed, hidden)
    output = _mix_pack(layer.linear_attn, pack_pass, mixed, b, a)
    return stages.with_experts(layer, fuse(_after)(layer, seed, hidden, output, gate))


def _before(layer: Any, seed: Tensor, hidden: Tensor) -> list[Tensor]:
    return project(stages.stock(layer.input_layernorm, hidden), _projections(layer.linear_attn), seed)


def _after(layer: Any, seed: Tensor, hidden: Tensor, output: Tensor, gate: Tensor) -> Tensor:
    mixer = layer.linear_attn
    update = project(_gated(mixer, output, gate), [mixer.out_proj], seed + 10)[0]
    return stages.with_mlp(layer, seed, hidden + update)


class RecurrentLayer(TokenLayer):
    @classmethod
    def of(cls, block: Any, plain_norms: bool) -> "RecurrentLayer":
        return cls.around(block, _projections(block.linear_attn), block.linear_attn.out_proj, plain_norms)

    def __call__(self, fuse: Fuse, hidden: Tensor, cos: Tensor, sin: Tensor, token_pass: TokenPass) -> Tensor:
        mixer = self.block.linear_attn
        sizes = [layer.out_features for layer in _projections(mixer)]
        mixed, gate, b, a = fuse(_before_token)(self, hidden).split(sizes, dim=1)
        output = _gated(mixer, _mix_token(mixer, token_pass, mixed, b, a), gate)
        return self.with_experts(fuse(TokenLayer.after_mixing)(self, hidden, output))


def _before_token(layer: TokenLayer, hidden: Tensor) -> Tensor:
    return layer.inputs(layer.first_norm(hidden))


def _projections(mixer: Any) -> list[Any]:
    return [mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a]


def _gated(mixer: Any, output: Tensor, gate: Tensor) -> Tensor:
    """(L, heads, size) and (L, heads x size) -> (L, heads x size)."""
    return mixer.norm(output, gate.reshape(output.shape)).flatten(1)


def _rule_inputs(mixer: Any, convolved: Tensor, b: Tensor, a: Tensor) -> list[Tensor]:
    """The queries, keys and values, (L, heads, size), and the decays and write strengths, (L, heads)."""
    query, key, value = F.silu(convolved).split([mixer.key_dim, mixer.key_dim, mixer.value_dim], dim=-1)
    query, key = (item.unflatten(1, (mixer.num_k_heads, -1)) for item in (query, key))
    if (repeats := mixer.num_v_heads // mixer.num_k_heads) > 1:
        query, key = (item.repeat_interleave(repeats, dim=1) for item in (query, key))
    decay = -mixer.A_log.float().exp() * F.softplus(a.float() + mixer.dt_bias)
    return [query, key, value.unflatten(1, (mixer.num_v_heads, -1)), decay, b.sigmoid()]


def _delta_rule(rule: Callable[..., Any], inputs: list[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    *states, decay, strength = inputs
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    with torch.autocast(decay.device.type, enabled=False):  # the plain loop works in fp32
        return rule(*states, g=decay, beta=strength, **options)


def _mix_token(mixer: Any, token_pass: TokenPass, mixed: Tensor, b: Tensor, a: Tensor) -> Tensor:
    earlier, state = token_pass.states[mixer.layer_idx]
    window = torch.cat([earlier, mixed[:, None]], dim=1)  # (samples, kernel, channels)
    convolved = (window.float() * mixer.conv1d.weight[:, 0].T).sum(dim=1).to(mixed.dtype)
    inputs = [item[:, None] for item in _rule_inputs(mixer, convolved, b, a)]
    output, next_state = _delta_rule(torch_recurrent_gated_delta_rule, inputs, state)
    earlier.copy_(window[:, 1:])
    state.copy_(next_state)
    return output[:, 0]


def _mix_pack(mixer: Any, pack_pass: PackPass, mixed: Tensor, b: Tensor, a: Tensor) -> Tensor:
    past = pack_pass.past
    if "recurrence" not in pack_pass.derived:
        reach = mixer.conv_kernel_size - 1
        pack_pass.derived["recurrence"] = _plan(pack_pass.pack.visibility, reach, past is not None, mixed.device)
    plan: _Plan = pack_pass.derived["recurrence"]
    mixed = _with_blank(mixed)
    states: list[Tensor] = []
    if past:
        earlier, state = past.states[mixer.layer_idx]
        mixed = torch.cat([mixed, earlier.flatten(0, 1)])
        states.append(state)
    convolved = F.conv1d(mixed.index_select(0, plan.with_context).T[None], mixer.conv1d.weight, groups=mixer.conv_dim)
    inputs = _rule_inputs(mixer, convolved.squeeze(0).T.index_select(0, plan.outputs), b, a)
    inputs = [_with_blank(item) for item in inputs]  # a blank token leaves the state as it is
    outputs: list[Tensor] = []
    for tokens, parents in plan.calls:
        batch = [item.index_select(0, tokens.flatten()).unflatten(0, tokens.shape) for item in inputs]
        start = None if parents is None else torch.cat(states).index_select(0, parents)
        output, state = _delta_rule(torch_chunk_gated_delta_rule, batch, start)
        outputs.append(output.flatten(0, 1))
        states.append(state)
    if pack_pass.kept:
        pack_pass.kept.states[mixer.layer_idx] = mixed[plan.last_tokens], torch.cat(states)[plan.last_pieces]
    return torch.cat(outputs).index_select(0, plan.sources)


def _with_blank(states: Tensor) -> Tensor:
    return torch.cat([states, states.new_zeros(1, *states.shape[1:])])


class _Piece(NamedTuple):
    """A stretch of tokens that all rows below it share."""

    tokens: np.ndarray
    parent: int | None
    depth: int


@dataclass
class _Plan:
    """Indices into the pack, in which the place after the last token stands for a blank one.

    Where the rows have a past, its last tokens follow the blank one, and its states come before those of the calls.
    """

    with_context: Tensor
    """Each segment, after the tokens that its convolution reaches back to."""
    outputs: Tensor
    """The segments' places in the convolution's output."""
    calls: list[tuple[Tensor, Tensor | None]]
    """(pieces, length) tokens, and each piece's parent among the pieces of earlier calls."""
    sources: Tensor
    """Each token's place in the calls' outputs."""
    last_tokens: Tensor
    last_pieces: Tensor
    """Of each row, to go on from."""


def _plan(visibility: Visibility, reach: int, has_past: bool, device: torch.device) -> _Plan:
    segments = visibility.segments
    blank = sum(segment.length for segment in visibility.segments)
    given = len(segments) if has_past else 0  # states
    before = np.full((len(segments), reach), blank)
    if has_past:
        before += 1 + np.arange(before.size).reshape(before.shape)
    padded = [np.concatenate(parts) for parts in zip(before, visibility.rows(), strict=True)]
    with_context = np.concatenate([row[segment.shared :] for row, segment in zip(padded, segments, strict=True)])
    outputs = np.arange(blank) + reach * np.repeat(np.arange(len(segments)), [segment.length for segment in segments])

    pieces, leaves = _pieces(visibility)
    alike = defaultdict(list)
    for number, piece in enumerate(pieces):
        alike[piece.depth, ((len(piece.tokens) - 1) // _CHUNK).bit_length()].append(number)
    places: dict[int | None, int] = {}
    calls = []
    sources = np.zeros(blank + 1, np.int64)
    done = 0
    for (depth, _), members in sorted(alike.items()):
        tokens = np.full((len(members), max(len(pieces[number].tokens) for number in members)), blank)
        for line, number in zip(tokens, members, strict=True):
            line[: len(pieces[number].tokens)] = pieces[number].tokens
            places[number] = given + len(places)
        sources[tokens.ravel()] = done + np.arange(tokens.size)
        done += tokens.size
        parents = None
        if depth:
            parents = upload(np.array([places[pieces[number].parent] for number in members]), device)
        elif has_past:
            parents = upload(np.array([leaves.index(number) for number in members]), device)
        calls.append((upload(tokens, device), parents))
    last_tokens = np.stack([row[-reach:] for row in padded])
    last_pieces = np.array([places[leaf] for leaf in leaves])
    return _Plan(
        upload(with_context, device),
        upload(outputs, device),
        calls,
        upload(sources[:-1], device),
        upload(last_tokens, device),
        upload(last_pieces, device),
    )


def _pieces(visibility: Visibility) -> tuple[list[_Piece], list[int | None]]:
    """The tree of the rows' common stretches, and the piece that each row ends with."""
    rows = visibility.rows()
    shared = [segment.shared for segment in visibility.segments]
    pieces: list[_Piece] = []
    leaves: list[int | None] = [None] * len(rows)
    waiting: list[tuple[range, int, int | None]] = [(tree, 0, None) for tree in visibility.trees()]
    while waiting:
        members, start, parent = waiting.pop()
        is_leaf = len(members) == 1
        stop = len(rows[members[0]]) if is_leaf else min(shared[row] for row in members[1:])
        if stop - start >= (1 if is_leaf else _LEAST_TRUNK):
            depth = 0 if parent is None else pieces[parent].depth + 1
            pieces.append(_Piece(rows[members[0]][start:stop], parent, depth))
            start = stop
            parent = len(pieces) - 1
        if is_leaf:
            leaves[members[0]] = parent
            continue
        forks = [members.start, *(row for row in members[1:] if shared[row] == stop), members.stop]
        waiting += [(range(first, last), start, parent) for first, last in pairwise(forks)]
    return pieces, leaves

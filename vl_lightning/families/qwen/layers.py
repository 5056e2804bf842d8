"""Wrappers around the `forward` of Qwen's layers, by which they take a pack."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vl_lightning.families import stages
from vl_lightning.families.passes import Fuse, PackPass
from vl_lightning.families.projection import project


def patch_matmul(conv: nn.Conv3d, patches: Tensor) -> Tensor:
    """The kernel covers its whole input. As a convolution this is many times slower on some builds."""
    output = patches.flatten(1) @ conv.weight.flatten(1).T
    return output if conv.bias is None else output + conv.bias.to(output.dtype)


def all_pictures_at_once(forward: Callable[..., Tensor], hidden: Tensor, cu_seqlens: Tensor, **kwargs: Any) -> Tensor:
    """Stock code makes a call for each picture or window. Told that there is one, it hands all of them over."""
    return forward(hidden, cu_seqlens=torch.tensor([0, len(hidden)]), picture_bounds=cu_seqlens, **kwargs)


def staged_tower_block(
    fuse: Fuse, block: Any, seed: Tensor, hidden: Tensor, *, cu_seqlens: Tensor, position_embeddings: Any, **_: Any
) -> Tensor:
    states = fuse(_before_picture_attention)(block, seed, hidden, *position_embeddings)
    attended = stages.attend(block.attn, *states, picture_bounds=cu_seqlens)
    return fuse(_after_picture_attention)(block, seed, hidden, attended)


def _before_picture_attention(block: Any, seed: Tensor, hidden: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    [states] = project(block.norm1(hidden), [block.attn.qkv], seed)
    query, key, value = states.unflatten(1, (3, block.attn.num_heads, -1)).unbind(1)
    return [*(stages.rotate(item.float(), cos.float(), sin.float()).to(value.dtype) for item in (query, key)), value]


def _after_picture_attention(block: Any, seed: Tensor, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + project(attended, [block.attn.proj], seed + 10)[0]
    return hidden + stages.mlp(block.mlp, block.norm2(hidden), seed + 20)


def add_deepstack(level: int, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Stock code adds these through a boolean mask, which waits for the device."""
    hidden = forward(*args, **kwargs)
    pack_pass = kwargs.get("pack_pass")
    if pack_pass is None or not pack_pass.deeper_features:
        return hidden
    features = pack_pass.deeper_features[level][None].to(hidden.dtype)
    return hidden.index_add(1, pack_pass.pack.media_positions, features)


def row_by_row(forward: Callable[..., Any], *args: Any, pack_pass: PackPass | None = None, **kwargs: Any) -> Any:
    """For Qwen4, whose recurrent state, convolutions and n-grams would leak from row to row."""
    if pack_pass is None:
        return forward(*args, **kwargs)
    lengths = pack_pass.pack.visibility.row_lengths
    pack_length = len(pack_pass.pack.input_ids)

    def by_row(value: Any) -> list[Any]:
        if isinstance(value, tuple):
            return list(zip(*map(by_row, value), strict=True))
        if not isinstance(value, Tensor):
            return [value] * len(lengths)
        if value.shape[1] == pack_length + 1:  # Qwen4's mask counts the tokens before each position
            return [value[:, : length + 1] for length in lengths]
        return list(value.split(lengths, dim=1))

    row_args = [by_row(value) for value in args]
    row_kwargs = {name: by_row(value) for name, value in kwargs.items()}
    outputs = []
    for row in range(len(lengths)):
        output = forward(*(values[row] for values in row_args), **{name: v[row] for name, v in row_kwargs.items()})
        outputs.append(output[0] if isinstance(output, tuple) else output)
    return (torch.cat(outputs, dim=1), None) if isinstance(output, tuple) else torch.cat(outputs, dim=1)

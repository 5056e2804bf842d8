"""Wrappers around the `forward` of Qwen's layers, by which they take a pack."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vl_lightning.families.backbone import PackPass


def patch_matmul(conv: nn.Conv3d, patches: Tensor) -> Tensor:
    """The kernel covers its whole input. As a convolution this is many times slower on some builds."""
    output = patches.flatten(1) @ conv.weight.flatten(1).T
    return output if conv.bias is None else output + conv.bias.to(output.dtype)


def all_pictures_at_once(forward: Callable[..., Tensor], hidden: Tensor, cu_seqlens: Tensor, **kwargs: Any) -> Tensor:
    """Stock code makes a call for each picture or window. Told that there is one, it hands all of them over."""
    return forward(hidden, cu_seqlens=torch.tensor([0, len(hidden)]), picture_bounds=cu_seqlens, **kwargs)


def add_deepstack(level: int, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Stock code adds these through a boolean mask, which waits for the device."""
    hidden, pack_pass = forward(*args, **kwargs), kwargs.get("pack_pass")
    if pack_pass is None or not pack_pass.deeper_features:
        return hidden
    features = pack_pass.deeper_features[level][None].to(hidden.dtype)
    return hidden.index_add(1, pack_pass.pack.media_positions, features)


def row_by_row(forward: Callable[..., Any], *args: Any, pack_pass: PackPass | None = None, **kwargs: Any) -> Any:
    """Recurrent state, convolutions and n-grams would leak from row to row. Each row here starts from its prefix."""
    if pack_pass is None:
        return forward(*args, **kwargs)
    visibility = pack_pass.pack.visibility
    lengths = visibility.row_lengths
    pack_length = len(pack_pass.pack.input_ids)

    def by_row(value: Any) -> list[Any]:
        if isinstance(value, tuple):
            return list(zip(*map(by_row, value), strict=True))
        if not isinstance(value, Tensor):
            return [value] * len(lengths)
        if value.shape[1] == pack_length + 1:  # Qwen4's mask counts the tokens before each position
            return [value[:, : length + 1] for length in lengths]
        rows = value.index_select(1, visibility.visible) if visibility.has_shared else value
        return list(rows.split(lengths, dim=1))

    row_args, row_kwargs = [by_row(value) for value in args], {name: by_row(value) for name, value in kwargs.items()}
    outputs = []
    for row, segment in enumerate(visibility.segments):
        output = forward(*(values[row] for values in row_args), **{name: v[row] for name, v in row_kwargs.items()})
        outputs.append((output[0] if isinstance(output, tuple) else output)[:, segment.shared :])
    return (torch.cat(outputs, dim=1), None) if isinstance(output, tuple) else torch.cat(outputs, dim=1)

"""The layers of the temporal grounding head.

Padding never reaches a real step. Every layer is called exactly once, however short the clips are,
and no weight is used outside its own layer: ZeRO-3 needs both.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Outputs(NamedTuple):
    """All in fp32. The points are those of each pyramid level in turn."""

    logits: Tensor
    """(rows, points): whether the point is near the middle of a span."""
    offsets: Tensor
    """(rows, points, 2): back to that span's start and on to its end, in strides."""
    similarity: Tensor
    """(rows, steps): the cosine between each frame and the query."""


class GroundingNetwork(nn.Module):
    def __init__(
        self, hidden_size: int, width: int, layers: int, attention_heads: int, strides: Sequence[int], dropout: float
    ) -> None:
        super().__init__()
        self.strides = strides
        self.query_in, self.frames_in = (
            nn.Sequential(nn.LayerNorm(hidden_size), nn.Linear(hidden_size, width)) for _ in range(2)
        )
        self.blocks = nn.ModuleList(_Block(width, attention_heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.levels = nn.ModuleList(_Convolution(width) for _ in strides)
        self.confidence = nn.Sequential(nn.Linear(width, width), nn.SiLU(), logit := nn.Linear(width, 1))
        self.boundaries = nn.Sequential(nn.Linear(width, width), nn.SiLU(), offset := nn.Linear(width, 2))
        # Few points are positive, and those lie a stride or two from each boundary.
        nn.init.constant_(logit.bias, -2.0)
        nn.init.constant_(offset.bias, 1.5)

    def forward(self, query: Tensor, frames: Tensor, real: Tensor) -> Outputs:
        """query: (rows, hidden). frames: (rows, steps, hidden). real: (rows, steps), false on padding."""
        dtype = next(self.parameters()).dtype
        query = self.query_in(query.to(dtype))
        frames = self.frames_in(frames.to(dtype))
        tokens = torch.cat([query[:, None], frames + _positions(frames)], 1)
        visible = F.pad(real, (1, 0), value=True)[:, None, None]
        for block in self.blocks:
            tokens = block(tokens, visible)
        tokens = self.norm(tokens)
        query = tokens[:, :1]
        frames = tokens[:, 1:]
        points = torch.cat(
            [level(*_pool(frames, real, stride)) for level, stride in zip(self.levels, self.strides, strict=True)], 1
        )
        return Outputs(
            self.confidence(points).squeeze(2).float(),
            self.boundaries(points).float(),
            F.cosine_similarity(frames.float(), query.float(), dim=2),
        )


class _Block(nn.Module):
    """A pre-norm transformer layer."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, visible: Tensor) -> Tensor:
        q, k, v = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # (rows, heads, tokens, -1)
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=visible).transpose(1, 2).flatten(2)
        tokens = tokens + self.dropout(self.out(mixed))
        return tokens + self.dropout(self.mlp(tokens))


class _Convolution(nn.Module):
    """Two convolutions of width 3, so that a point sees two strides to each side."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(3 * width, width), nn.LayerNorm(width), nn.SiLU()) for _ in range(2)
        )

    def forward(self, points: Tensor, real: Tensor) -> Tensor:
        for layer in self.layers:
            padded = F.pad(points * real[..., None], (0, 0, 1, 1))
            points = layer(torch.cat([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], 2))
        return points


def _pool(frames: Tensor, real: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """The mean of the real frames in each run of `stride`, and which runs have any."""
    extra = -frames.shape[1] % stride
    sums = F.pad(frames * real[..., None], (0, 0, 0, extra)).unflatten(1, (-1, stride)).sum(2)
    counts = F.pad(real, (0, extra)).unflatten(1, (-1, stride)).sum(2)
    return sums / counts.clamp(min=1)[..., None], counts > 0


def _positions(frames: Tensor) -> Tensor:
    """(steps, width) sinusoids. Not a buffer, which a cast of the model to bf16 would round."""
    _, steps, width = frames.shape
    channels = torch.arange(width, device=frames.device, dtype=torch.float32)
    angles = torch.arange(steps, device=frames.device)[:, None] * 1000.0 ** -(channels // 2 * 2 / width)
    return torch.where(channels % 2 == 0, angles.sin(), angles.cos()).to(frames.dtype)

"""Temporal grounding: when does this happen in the video?"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import sigmoid_focal_loss

from vl_lightning.data.row import Row, Video
from vl_lightning.errors import RowError, UserError, require
from vl_lightning.heads.base import Head, RowStates
from vl_lightning.heads.grounding_network import GroundingNetwork, Outputs
from vl_lightning.heads.grounding_points import Pyramid
from vl_lightning.metrics.overlap import span_scores

_TEMPERATURE = 0.07


class TemporalGrounding(Head):
    """Finds the spans of a video that a query describes, in the manner of VideoMind (Liu et al., 2025).

    Targets are a row's `spans`. A prediction is a list of [start, end, confidence] in seconds, best first.
    Scores: r1@0.3, r1@0.5, r1@0.7, miou.

    Args:
        width: The size that the query's and the frames' states are projected to.
        layers: Transformer layers that fuse the query with the frames.
        attention_heads: Attention heads in each layer. It must divide `width`.
        strides: The levels of the temporal pyramid, in time steps.
        dropout: Dropout in the transformer layers.
        focal_weight: Scales the focal loss on confidences.
        boundary_weight: Scales the L1 loss on boundaries.
        contrastive_weight: Scales the loss that draws the query towards the frames inside its spans.
        nms_iou: A span that overlaps a better one by more than this is dropped.
        max_spans: The most spans in a prediction.
        weight: Scales this head's loss.
    """

    tokens = ("<|grounding|>",)
    uses_frames = True

    def __init__(
        self,
        width: int = 256,
        layers: int = 3,
        attention_heads: int = 8,
        strides: tuple[int, ...] = (1, 2, 4, 8),
        dropout: float = 0.0,
        focal_weight: float = 5.0,
        boundary_weight: float = 1.0,
        contrastive_weight: float = 0.05,
        nms_iou: float = 0.75,
        max_spans: int = 10,
        weight: float = 1.0,
    ) -> None:
        super().__init__(weight)
        self.term_weights = (focal_weight, boundary_weight, contrastive_weight)
        for holds, rule in [
            (
                min(width, layers, attention_heads, max_spans) >= 1,
                "width, layers, attention_heads and max_spans of 1 up",
            ),
            (
                width % max(attention_heads, 1) == 0,
                f"a width ({width}) that attention_heads ({attention_heads}) divides",
            ),
            (min(strides, default=0) >= 1, "one or more strides, each of 1 up"),
            (0 <= dropout < 1, "a dropout from 0 to below 1"),
            (0 <= nms_iou <= 1, "an nms_iou from 0 to 1"),
            (min(self.term_weights) >= 0, "a focal_weight, boundary_weight and contrastive_weight of 0 or more"),
        ]:
            require(holds, f"model.heads: TemporalGrounding needs {rule}.")
        self.width = width
        self.layers = layers
        self.attention_heads = attention_heads
        self.dropout = dropout
        self.strides = sorted(set(strides))
        self.nms_iou = nms_iou
        self.max_spans = max_spans

    def build(self, hidden_size: int) -> None:
        self.network = GroundingNetwork(
            hidden_size, self.width, self.layers, self.attention_heads, self.strides, self.dropout
        )

    def target(self, row: Row) -> Any:
        if not row.spans:
            return None
        if not any(isinstance(item, Video) for item in row.media):
            raise RowError("spans without a video", "the row has spans but no video", "Add a video, or drop the spans.")
        for start, end in row.spans:
            if not 0 <= start <= end < np.inf:
                raise RowError("bad span", f"a span runs from {start} to {end}", "Give [start, end] in seconds from 0.")
        return [[float(start), float(end)] for start, end in row.spans]

    def loss(self, states: list[RowStates], targets: list[Any]) -> Tensor:
        outputs, pyramids = self._run(states)
        rows = [pyramid.targets(spans) for pyramid, spans in zip(pyramids, targets, strict=True)]
        real, positive, offsets, inside, outside = (
            outputs.logits.new_tensor(np.stack(column)) for column in zip(*rows, strict=True)
        )
        positives = positive.sum(1).clamp(min=1)
        focal = (sigmoid_focal_loss(outputs.logits, positive, alpha=0.25, gamma=2) * real).sum(1) / positives
        boundary = ((outputs.offsets - offsets).abs().mean(2) * positive).sum(1) / positives
        # InfoNCE of each frame inside a span against all those outside. With none outside, -inf would give NaN.
        similarity = outputs.similarity / _TEMPERATURE
        rivals = similarity.masked_fill(outside == 0, -1e4).logsumexp(1, keepdim=True)
        contrastive = (F.softplus(rivals - similarity) * inside).sum(1) / inside.sum(1).clamp(min=1)
        focal_weight, boundary_weight, contrastive_weight = self.term_weights
        return focal_weight * focal + boundary_weight * boundary + contrastive_weight * contrastive

    @torch.no_grad()
    def predict(self, states: list[RowStates]) -> list[Any]:
        """A row without a video gets no spans."""
        videos = [row for row in states if row.frames is not None]
        if not videos:
            return [[] for _ in states]
        outputs, pyramids = self._run(videos)
        rows = zip(pyramids, outputs.logits.sigmoid().cpu().numpy(), outputs.offsets.cpu().numpy(), strict=True)
        found = (pyramid.spans(scores, offsets, self.nms_iou, self.max_spans) for pyramid, scores, offsets in rows)
        return [[] if row.frames is None else next(found) for row in states]

    def score(self, prediction: Any, target: Any) -> dict[str, float]:
        return span_scores(prediction[0] if prediction else None, target)

    def _run(self, states: list[RowStates]) -> tuple[Outputs, list[Pyramid]]:
        clips = []
        for row in states:
            if row.frames is None or row.times is None or row.interval is None:
                raise UserError("TemporalGrounding needs a video in each row that has spans.")
            clips.append((row.frames, row.times, row.interval))
        frames = pad_sequence([clip[0] for clip in clips], batch_first=True)
        pyramids = [Pyramid(times, interval, self.strides, frames.shape[1]) for _, times, interval in clips]
        real = torch.arange(frames.shape[1]) < torch.tensor([pyramid.steps for pyramid in pyramids])[:, None]
        query = torch.stack([row.tokens[self.tokens[0]] for row in states])
        return self.network(query, frames, real.to(frames.device)), pyramids

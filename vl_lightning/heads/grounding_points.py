"""Between spans in seconds and the points of the temporal pyramid.

The head measures in steps: step i covers i to i + 1, however far apart the frames were sampled.
All of this runs on the host, so it never waits for the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import nms


class Targets(NamedTuple):
    real: np.ndarray
    """(points,): 0 on padding."""
    positive: np.ndarray
    """(points,): 1 where the point answers for a span."""
    offsets: np.ndarray
    """(points, 2): back to that span's start and on to its end, in strides."""
    inside: np.ndarray
    """(padded steps,): 1 on the frames of a span."""
    outside: np.ndarray
    """(padded steps,): 1 on the other real frames."""


class Pyramid:
    """The points of one clip, in a batch that is padded to `padded` steps."""

    def __init__(self, times: Sequence[float], interval: Sequence[float], strides: Sequence[int], padded: int) -> None:
        self.steps = len(times)
        self.padded = padded
        self.strides = strides
        halfway = np.add(times[:-1], times[1:]) / 2
        self.edges = np.maximum.accumulate(np.clip([interval[0], *halfway, interval[1]], interval[0], interval[1]))
        starts = np.concatenate([np.arange(0, padded, stride) for stride in strides])
        self.stride = np.repeat(strides, [-(-padded // stride) for stride in strides])
        self.centre = (starts + np.minimum(starts + self.stride, self.steps)) / 2
        self.real = starts < self.steps

    def targets(self, spans: Sequence[Sequence[float]]) -> Targets:
        """Spans are cut to the part of the video that was sampled."""
        positive = np.zeros(len(self.centre))
        offsets = np.zeros((len(self.centre), 2))
        frames = np.arange(self.padded) + 0.5
        inside = np.zeros(self.padded, dtype=bool)
        seen = [span for span in spans if span[1] >= self.edges[0] and span[0] <= self.edges[-1]]
        in_steps = [np.interp(span, self.edges, range(self.steps + 1)) for span in seen]
        for start, end in sorted(in_steps, key=lambda span: span[0] - span[1]):  # A shared point goes to the shorter.
            length = end - start
            distance = np.abs(self.centre - (start + end) / 2)
            # A level takes spans of 1.5 to 6 strides; the finest also shorter ones, and the coarsest longer ones.
            fitting = np.clip(length, 1.5 * self.strides[0], 6 * self.strides[-1])
            suits = self.real & (1.5 * self.stride <= fitting) & (fitting <= 6 * self.stride)
            chosen = suits & (distance <= np.minimum(1.5 * self.stride, length / 2))
            # A short span can fall between two centres.
            chosen[np.where(self.real & (suits | ~suits.any()), distance, np.inf).argmin()] = True
            positive[chosen] = 1
            offsets[chosen] = (np.stack([self.centre - start, end - self.centre], 1) / self.stride[:, None])[chosen]
            inside |= (start <= frames) & (frames <= end)
            inside[min(int((start + end) / 2), self.steps - 1)] = True
        return Targets(self.real, positive, offsets, inside, ~inside & (frames < self.steps))

    def spans(self, confidence: np.ndarray, offsets: np.ndarray, nms_iou: float, limit: int) -> list[list[float]]:
        """[start, end, confidence] in seconds, best first, leaving out spans that overlap a better one."""
        in_steps = self.centre[:, None] + offsets * [-1, 1] * self.stride[:, None]
        seconds = np.interp(in_steps, range(self.steps + 1), self.edges)
        usable = self.real & (seconds[:, 0] < seconds[:, 1]) & np.isfinite(confidence)
        spans = torch.from_numpy(np.column_stack([seconds, confidence])[usable])
        boxes = spans[:, [0, 0, 1, 1]] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 0, 1])  # of height 1
        return spans[nms(boxes, spans[:, 2], nms_iou)[:limit]].tolist()

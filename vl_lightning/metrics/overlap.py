"""Scores by intersection over union, for boxes and for time spans."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

Extent = Sequence[float]
"""The low corner, then the high one: (start, end) or (x1, y1, x2, y2)."""


def iou(first: Extent, second: Extent) -> float:
    axes = len(first) // 2
    shared = _size([*map(max, first[:axes], second[:axes]), *map(min, first[axes:], second[axes:])])
    return shared / (_size(first) + _size(second) - shared) if shared > 0 else 0.0


def _size(extent: Extent) -> float:
    axes = len(extent) // 2
    return math.prod(max(0.0, high - low) for low, high in zip(extent[:axes], extent[axes:], strict=True))


def reaches(overlap: float, threshold: float) -> bool:
    # In binary, an overlap of exactly the threshold can come out a hair below it.
    return overlap >= threshold * (1 - 1e-9)


def best_iou(top_span: Extent | None, true_spans: Sequence[Extent]) -> float:
    return max((iou(top_span[:2], span) for span in true_spans), default=0.0) if top_span else 0.0


def span_scores(top_span: Extent | None, true_spans: Sequence[Extent]) -> dict[str, float]:
    """One query's grounding scores, against the true span that suits it best. No span scores 0."""
    overlap = best_iou(top_span, true_spans)
    return {f"r1@{threshold}": float(reaches(overlap, threshold)) for threshold in (0.3, 0.5, 0.7)} | {"miou": overlap}


def box_accuracy(predicted: Sequence[Extent], expected: Sequence[Extent], threshold: float) -> float:
    """Boxes paired one to one at the threshold, over the longer list: a missed box and an extra box cost the same."""
    return pairs(predicted, expected, threshold) / max(len(predicted), len(expected), 1)


def pairs(predicted: Sequence[Extent], expected: Sequence[Extent], threshold: float) -> int:
    fits = np.array([[reaches(iou(box, true), threshold) for box in predicted] for true in expected], ndmin=2)
    return int(fits[linear_sum_assignment(fits, maximize=True)].sum())

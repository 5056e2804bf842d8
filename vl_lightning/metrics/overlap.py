"""Scores by overlap, for boxes, points and time spans."""

import math
import re
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from vl_lightning.families.box_parsing import parse_boxes

Extent = Sequence[float]
"""The low corner, then the high one: (start, end) or (x1, y1, x2, y2)."""
Point = tuple[float, float]

_COORDINATE = r"""["']?(-?\d{1,9}+(?:\.\d++)?+)["']?"""
_CLICK = re.compile(
    rf"""\(\s*+{_COORDINATE}\s*+,\s*+{_COORDINATE}\s*+\)
    | \bx1?["']?\s*+[=:]\s*+{_COORDINATE} [\s,]++ ["']?y1?["']?\s*+[=:]\s*+{_COORDINATE}
    | (?:<point>|^)\s*+{_COORDINATE} [\s,]++ {_COORDINATE} \s*+(?:</point>|$)""",
    re.VERBOSE,
)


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


def mean_iou(predicted: Sequence[Extent], expected: Sequence[Extent]) -> float:
    """Of the best one-to-one pairing, over the longer list: a missed box and an extra box cost the same."""
    overlaps = np.array([[iou(box, true) for box in predicted] for true in expected], ndmin=2)
    return float(overlaps[linear_sum_assignment(overlaps, maximize=True)].sum()) / max(len(predicted), len(expected), 1)


def points_in(text: str) -> list[Point]:
    """Points as a model writes them, or as in click(x=1, y=2). A box stands for its centre."""
    found = [box.values for box in parse_boxes(text)]
    if not found:
        found = [tuple(float(value) for value in match.groups() if value) for match in _CLICK.finditer(text)]
    return [((values[0] + values[-2]) / 2, (values[1] + values[-1]) / 2) for values in found]


def holds(box: Extent, point: Point) -> bool:
    return box[0] <= point[0] <= box[2] and box[1] <= point[1] <= box[3]

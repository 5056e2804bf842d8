"""What counts as right, for a confidence. None where the row cannot tell."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from vl_lightning.families.box_parsing import TextBox, parse_boxes
from vl_lightning.metrics import f1, overlap
from vl_lightning.metrics.answer import Answer
from vl_lightning.metrics.built_in import built_in
from vl_lightning.metrics.confidence.claims import Claim
from vl_lightning.metrics.confidence.locating import Field
from vl_lightning.metrics.parsing import final_places, says_none
from vl_lightning.metrics.reading import final_answer
from vl_lightning.metrics.text import json_in

_IOU = 0.5
_OF_PLACES = {"box_f1": 1.0, "box_accuracy": 1.0, "box_iou": _IOU, "point_in_box": 1.0, "r1": 1.0, "miou": _IOU}
_IN_FULL = ("exact_match", "caseless_match", "relaxed_accuracy", "anls", "number", "choice", "json_f1")
_LEAST = _OF_PLACES | dict.fromkeys(_IN_FULL, 1.0) | {"vqa_accuracy": 0.5, "rouge_l": 0.5}
"""The score from which an answer is right."""


def verdicts(
    claims: Sequence[Claim], references: Sequence[str], scores: Mapping[str, float], judges: Collection[str]
) -> list[bool | None]:
    """For the claims of one answer. `scores` are its row's, in the order in which the run names its metrics."""
    if not claims:
        return []
    if claims[0].kind == "heads":
        accuracies = [score for name, score in scores.items() if name.endswith("/accuracy")]
        return [all(accuracies) if accuracies else None]
    fields = [claim.subject for claim in claims if isinstance(claim.subject, Field)]
    boxes = [claim.subject for claim in claims if isinstance(claim.subject, TextBox)]
    final = claims[0].record["final_answer"]
    of_answer = _of_answer(scores, judges)
    if of_answer is None:
        of_answer = _as_json(final, references)
    return [of_answer, *_of_fields(fields, final, references), *_of_boxes(boxes, references)]


def _of_answer(scores: Mapping[str, float], judges: Collection[str]) -> bool | None:
    """By the first metric that tells. Those of boxes and spans go first, since no two texts of them are equal."""
    for name in sorted(scores, key=lambda name: name.partition("@")[0] not in _OF_PLACES):
        if name in judges:
            return scores[name] >= 0.5
        if name == "cer":
            return scores[name] == 0
        if least := _LEAST.get(name.partition("@")[0]):
            return overlap.reaches(scores[name], least)
    return None


def _as_json(final: str, references: Sequence[str]) -> bool | None:
    mark = built_in("json_f1")(Answer(final, tuple(references)))
    return None if mark is None else mark.value == 1


def _of_fields(fields: list[Field], final: str, references: Sequence[str]) -> list[bool | None]:
    """As json_f1 has it, against the reference that suits the answer best."""
    truths = [json_in(final_answer(reference).text) for reference in references] if fields else []
    expected = [set(f1.leaves(truth)) for truth in truths if isinstance(truth, dict | list)]
    if not expected:
        return [None] * len(fields)
    predicted = set(f1.leaves(json_in(final)))
    right = {path for path, *_ in max((predicted & leaves for leaves in expected), key=len)}
    return [field.path in right for field in fields]


def _of_boxes(boxes: list[TextBox], references: Sequence[str]) -> list[bool | None]:
    by_reference = []
    for places in map(final_places, references if boxes else ()):
        expected = [box for box in parse_boxes(places) if len(box.values) == 4]
        if expected or says_none(places):
            by_reference.append(_paired(boxes, expected))
    return [*max(by_reference, key=sum)] if by_reference else [None] * len(boxes)


def _paired(boxes: list[TextBox], expected: list[TextBox]) -> list[bool]:
    """One to one, so that of two boxes on one object only one is right."""
    fits = np.array([[_fits(box, true) for true in expected] for box in boxes], bool)
    rows, columns = linear_sum_assignment(fits, maximize=True)
    is_right = np.zeros(len(boxes), bool)
    is_right[rows] = fits[rows, columns]
    return is_right.tolist()


def _fits(box: TextBox, true: TextBox) -> bool:
    if true.label and f1.plain_label(box) != f1.plain_label(true):
        return False
    if len(box.values) == 2:
        return overlap.holds(true.values, (box.values[0], box.values[1]))
    return overlap.reaches(overlap.iou(box.values, true.values), _IOU)

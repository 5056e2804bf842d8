"""F1 over labelled boxes and over the fields of JSON, in all and for each class or field."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vl_lightning.families.box_parsing import parse_boxes
from vl_lightning.metrics.overlap import pairs
from vl_lightning.metrics.text import NOT_JSON, json_in


class Counts(NamedTuple):
    """Each by class or field."""

    right: Counter[str]
    predicted: Counter[str]
    expected: Counter[str]

    def f1(self, part: str | None = None) -> float:
        right, predicted, expected = (own.total() if part is None else own[part] for own in self)
        return 2 * right / (predicted + expected) if predicted + expected else 1.0


def summed(rows: Sequence[Counts]) -> Counts:
    total = Counts(Counter(), Counter(), Counter())
    for row in rows:
        for column, own in zip(total, row, strict=True):
            column.update(own)
    return total


def box_counts(prediction: str, reference: str, threshold: float) -> Counts | None:
    """None unless the reference has boxes, or is an empty list."""
    predicted, expected = _boxes_by_label(prediction), _boxes_by_label(reference)
    if not expected and json_in(reference) != []:
        return None
    right = {label: pairs(predicted.get(label, []), boxes, threshold) for label, boxes in expected.items()}
    sizes = (Counter({label: len(boxes) for label, boxes in side.items()}) for side in (predicted, expected))
    return Counts(Counter(right), *sizes)


def _boxes_by_label(text: str) -> dict[str, list[tuple[float, ...]]]:
    found: dict[str, list[tuple[float, ...]]] = {}
    for box in parse_boxes(text):
        if len(box.values) == 4:
            found.setdefault(" ".join((box.label or "").casefold().split()), []).append(box.values)
    return found


def json_counts(prediction: str, reference: str) -> Counts | None:
    """None unless the reference is a JSON object or list."""
    truth, answer = json_in(reference), json_in(prediction)
    if not isinstance(truth, dict | list):
        return None
    expected, predicted = set(_leaves(truth)), set() if answer is NOT_JSON else set(_leaves(answer))
    return Counts(*(Counter(_field(path) for path, *_ in side) for side in (predicted & expected, predicted, expected)))


def _leaves(value: Any) -> Iterator[tuple[tuple[str | int, ...], bool, Any]]:
    """Each value with its path. The flag keeps true apart from 1."""
    waiting: list[tuple[tuple[str | int, ...], Any]] = [((), value)]
    while waiting:
        path, item = waiting.pop()
        if item and isinstance(item, dict | list):
            waiting += [
                ((*path, key), inner) for key, inner in (item.items() if isinstance(item, dict) else enumerate(item))
            ]
        elif isinstance(item, dict | list):
            yield path, True, repr(item)
        else:
            yield path, isinstance(item, bool), item.strip() if isinstance(item, str) else item


def _field(path: tuple[str | int, ...]) -> str:
    return " ".join(".".join(key for key in path if isinstance(key, str)).split())

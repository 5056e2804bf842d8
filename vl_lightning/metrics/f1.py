"""F1 over labelled boxes and over the fields of JSON, in all and for each class or field."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from vl_lightning.families.box_parsing import TextBox, parse_boxes
from vl_lightning.metrics.overlap import pairs
from vl_lightning.metrics.parsing import offers_another, says_none
from vl_lightning.metrics.text import NOT_JSON, json_in


class Part(NamedTuple):
    """One class or field in one answer. F1 is the total over the size."""

    total: int
    """Twice those that are right."""
    size: int
    """Those that are predicted, and those that are expected."""
    expected: int


class Comparison(NamedTuple):
    parts: dict[str, Part]
    is_read: bool


def _parts(right: Counter[str], predicted: Counter[str], expected: Counter[str]) -> dict[str, Part]:
    return {name: Part(2 * right[name], count, expected[name]) for name, count in (predicted + expected).items()}


def compare_boxes(prediction: str, reference: str, threshold: float) -> Comparison | None:
    """None unless the reference has boxes, or says that there are none."""
    expected = _boxes_by_label(reference)
    if not expected and not says_none(reference):
        return None
    predicted = _boxes_by_label(prediction)
    if sum(map(len, predicted.values())) > 1 and offers_another(prediction):
        predicted = {}
    is_read = bool(predicted) or says_none(prediction)
    if not is_read and not expected:
        return Comparison({"": Part(0, 1, 0)}, False)  # costs as much as one invented box
    right = {label: pairs(predicted.get(label, []), boxes, threshold) for label, boxes in expected.items()}
    sizes = (Counter({label: len(boxes) for label, boxes in side.items()}) for side in (predicted, expected))
    return Comparison(_parts(Counter(right), *sizes), is_read)


def _boxes_by_label(text: str) -> dict[str, list[tuple[float, ...]]]:
    found: dict[str, list[tuple[float, ...]]] = {}
    for box in parse_boxes(text):
        if len(box.values) == 4:
            found.setdefault(plain_label(box), []).append(box.values)
    return found


def plain_label(box: TextBox) -> str:
    return " ".join((box.label or "").casefold().split())


def compare_json(prediction: str, reference: str) -> Comparison | None:
    """None unless the reference is a JSON object or list."""
    truth = json_in(reference)
    if not isinstance(truth, dict | list):
        return None
    answer = json_in(prediction)
    expected = set(leaves(truth))
    predicted = set() if answer is NOT_JSON else set(leaves(answer))
    sizes = (Counter(_field(path) for path, *_ in side) for side in (predicted & expected, predicted, expected))
    return Comparison(_parts(*sizes), answer is not NOT_JSON)


def leaves(value: Any) -> Iterator[tuple[tuple[str | int, ...], bool, Any]]:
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

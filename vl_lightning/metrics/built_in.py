"""The metrics that have names. Each marks one answer."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from vl_lightning.errors import did_you_mean, require
from vl_lightning.families.box_parsing import parse_boxes
from vl_lightning.metrics import f1, overlap, text
from vl_lightning.metrics.answer import Answer
from vl_lightning.metrics.choices import options_in, read_choice
from vl_lightning.metrics.parsing import final_places, offers_another, parse_spans, says_none
from vl_lightning.metrics.quantities import read_number, same_number
from vl_lightning.metrics.reading import final_answer


@dataclass(frozen=True)
class Mark:
    """What one answer adds to a score, which is the sum of the totals over the sum of the counts."""

    total: float
    count: float = 1
    is_read: bool = True
    """False if the answer holds nothing that the metric could compare."""
    reading: str | None = None
    """What the metric took from the final answer, if not all of it."""
    parts: Mapping[str, f1.Part] = field(default_factory=dict)
    """By class or field."""
    if_uncounted: float | None = None
    """The score where all counts are 0, if that is not the total."""

    @property
    def value(self) -> float:
        if self.count:
            return self.total / self.count
        return self.total if self.if_uncounted is None else self.if_uncounted


Metric = Callable[[Answer], Mark | None]
"""Gives None for a row with no target of its kind."""
Reader = Callable[[Answer], tuple[str, list[str]]]
"""Gives what counts of the prediction, and of each reference."""


def _finals(answer: Answer, whole: bool = False) -> tuple[str, list[str]]:
    references = [final_answer(reference, whole).text for reference in answer.references]
    return final_answer(answer.prediction, whole).text, references


def _places(answer: Answer) -> tuple[str, list[str]]:
    return final_places(answer.prediction), [final_places(reference) for reference in answer.references]


def _text(score: Callable[[str, Sequence[str]], float], answer: Answer, whole: bool = False) -> Mark | None:
    prediction, references = _finals(answer, whole)
    if not references:
        return None
    if prediction:
        return Mark(score(prediction, references))
    # Silence can be right, as for a blank page. Reasoning that was cut off, or empty tags, cannot.
    is_right_silence = not answer.prediction.rpartition("</think>")[2].strip() and "" in references
    return Mark(score("", references)) if is_right_silence else Mark(0, is_read=False)


def _cer(answer: Answer) -> Mark | None:
    prediction, references = _finals(answer, whole=True)
    if not references:
        return None
    edits, length = text.character_errors(prediction, references)
    return Mark(edits, length, is_read=bool(prediction) or not length)


def _valid_json(answer: Answer) -> Mark:
    prediction = final_answer(answer.prediction, whole=True).text
    return Mark(text.valid_json(prediction), is_read=bool(prediction))


def _number(answer: Answer) -> Mark | None:
    truths = [truth for reference in answer.references if (truth := read_number(final_answer(reference)))]
    if not truths:
        return None
    given = read_number(final_answer(answer.prediction))
    if given is None:
        return Mark(0, is_read=False)
    return Mark(float(any(same_number(given, truth) for truth in truths)), reading=given)


def _choice(answer: Answer) -> Mark | None:
    options = answer.options or options_in(answer.question)
    truths = {read_choice(final_answer(reference), options) for reference in answer.references} - {None}
    if not truths:
        return None
    given = read_choice(final_answer(answer.prediction), options)
    return Mark(float(given in truths), is_read=given is not None, reading=given)


def _boxes_in(written: str) -> list[overlap.Extent]:
    return [box.values for box in parse_boxes(written) if len(box.values) == 4]


def _against_boxes(compare: Callable[..., Mark], answer: Answer, **options: float | None) -> Mark | None:
    """`compare` gets the boxes of each reference that has some, or says that there are none."""
    prediction, references = _places(answer)
    truths = [boxes for reference in references if (boxes := _boxes_in(reference)) or says_none(reference)]
    if not truths:
        return None
    return Mark(float([] in truths)) if says_none(prediction) else compare(prediction, truths, **options)


def _overlap(prediction: str, truths: list[list[overlap.Extent]], threshold: float | None = 0.5) -> Mark:
    predicted = _boxes_in(prediction)
    if not predicted or len(predicted) > 1 and offers_another(prediction):
        return Mark(0, is_read=False)
    score = overlap.mean_iou if threshold is None else partial(overlap.box_accuracy, threshold=threshold)
    return Mark(max(score(predicted, expected) for expected in truths))


def _clicks(prediction: str, truths: list[list[overlap.Extent]]) -> Mark:
    points = overlap.points_in(prediction)
    if not points:
        return Mark(0, is_read=False)
    hits = (all(any(overlap.holds(box, point) for box in boxes) for point in points) for boxes in truths)
    return Mark(float(any(hits)), reading=", ".join(f"({x:g}, {y:g})" for x, y in points))


def _spans(answer: Answer, threshold: float | None = None) -> Mark | None:
    prediction, references = _places(answer)
    true_spans = answer.spans or [span for reference in references for span in parse_spans(reference)]
    if not true_spans:
        return None
    spans = parse_spans(prediction)
    if not spans or len(spans) > 1 and offers_another(prediction):
        return Mark(0, is_read=False)
    best = overlap.best_iou(spans[0], true_spans)
    score = best if threshold is None else float(overlap.reaches(best, threshold))
    return Mark(score, reading=f"{spans[0][0]:g} to {spans[0][1]:g}")


def _f1(compare: Callable[..., f1.Comparison | None], read: Reader, answer: Answer, **options: float) -> Mark | None:
    prediction, references = read(answer)
    marks = []
    for reference in references:
        if found := compare(prediction, reference, **options):
            total = sum(part.total for part in found.parts.values())
            count = sum(part.size for part in found.parts.values())
            marks.append(Mark(total, count, found.is_read, parts=found.parts, if_uncounted=1.0))
    return max(marks, key=lambda mark: mark.value, default=None)


_OF_TEXT: dict[str, Metric] = {
    "exact_match": partial(_text, text.exact_match),
    "caseless_match": partial(_text, text.caseless_match),
    "vqa_accuracy": partial(_text, text.vqa_accuracy),
    "relaxed_accuracy": partial(_text, text.relaxed_accuracy),
    "anls": partial(_text, text.anls),
    "cer": _cer,
    "rouge_l": partial(_text, text.rouge_l, whole=True),
    "number": _number,
    "choice": _choice,
}
_PLAIN: dict[str, Metric] = _OF_TEXT | {
    "valid_json": _valid_json,
    "json_f1": partial(_f1, f1.compare_json, _finals),
    "box_accuracy": partial(_against_boxes, _overlap),
    "box_f1": partial(_f1, f1.compare_boxes, _places, threshold=0.5),
    "box_iou": partial(_against_boxes, _overlap, threshold=None),
    "point_in_box": partial(_against_boxes, _clicks),
    "miou": _spans,
}
_AT_THRESHOLD: dict[str, Callable[..., Mark | None]] = {
    "box_accuracy": _PLAIN["box_accuracy"],
    "box_f1": _PLAIN["box_f1"],
    "r1": _spans,
}


def compares_text(name: str) -> bool:
    return name in _OF_TEXT


def built_in(name: str) -> Metric:
    if name in _PLAIN:
        return _PLAIN[name]
    stem, _, threshold = name.partition("@")
    known = [*_PLAIN, *(f"{other}@{threshold or 0.5}" for other in _AT_THRESHOLD)]
    require(
        stem in _AT_THRESHOLD,
        f"model.metrics: there is no metric {name!r}.{did_you_mean(name.lower(), known)} "
        f"Use {', '.join(known)}, a Judge, or the class path of a torchmetrics metric.",
    )
    require(
        re.fullmatch(r"\d*\.?\d+", threshold) and 0 < float(threshold) <= 1,
        f"model.metrics: {name!r} needs an IoU above 0 and at most 1, as in {stem}@0.5.",
    )
    return partial(_AT_THRESHOLD[stem], threshold=float(threshold))

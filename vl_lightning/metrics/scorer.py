"""Turning the names in `model.metrics` into scores."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from vl_lightning.errors import did_you_mean, require
from vl_lightning.families.box_parsing import parse_boxes
from vl_lightning.metrics import f1, graded, overlap, text
from vl_lightning.metrics.parsing import Span, parse_spans

if TYPE_CHECKING:
    from vl_lightning.metrics.custom import CustomMetric


@dataclass(frozen=True)
class Answer:
    prediction: str
    references: tuple[str, ...]
    """Every right answer. Keep repeats: VQA accuracy counts them."""
    spans: tuple[Span, ...] = ()
    """The true time spans. If there are none, they are read from the references."""

    def composed(self) -> "Answer":
        """A letter and its accent may be one character or two."""
        prediction, *references = (unicodedata.normalize("NFC", own) for own in (self.prediction, *self.references))
        return Answer(prediction, tuple(references), self.spans)


_MOST_PARTS = 100  # each is a column in the logs

Share = tuple[float, float] | None
"""What a row adds to a score's numerator and denominator; None if it has no target for that score."""


def _text(score: Callable[[str, Sequence[str]], float], answer: Answer) -> Share:
    return (score(answer.prediction, answer.references), 1) if answer.references else None


def _cer(answer: Answer) -> Share:
    return text.character_errors(answer.prediction, answer.references) if answer.references else None


def _graded(score: Callable[[str, Sequence[str]], float | None], answer: Answer) -> Share:
    prediction, *references = map(graded.final_answer, (answer.prediction, *answer.references))
    value = score(prediction, references)
    return None if value is None else (value, 1)


def _boxes(answer: Answer, threshold: float | None = 0.5) -> Share:
    predicted, *references = (
        [box.values for box in parse_boxes(written) if len(box.values) == 4]
        for written in (answer.prediction, *answer.references)
    )
    score = graded.mean_iou if threshold is None else partial(overlap.box_accuracy, threshold=threshold)
    scores = [score(predicted, expected) for expected in references if expected]
    return (max(scores), 1) if scores else None


def _spans(answer: Answer, threshold: float | None = None) -> Share:
    true_spans = answer.spans or [span for reference in answer.references for span in parse_spans(reference)]
    if not true_spans:
        return None
    best = overlap.best_iou(next(iter(parse_spans(answer.prediction)), None), true_spans)
    return best if threshold is None else float(overlap.reaches(best, threshold)), 1


def _best_counts(count: Callable[..., f1.Counts | None], answer: Answer, **options: float) -> f1.Counts | None:
    found = (count(answer.prediction, reference, **options) for reference in answer.references)
    return max(filter(None, found), key=f1.Counts.f1, default=None)


Metric = Callable[[Answer], Share | f1.Counts]
_PLAIN: dict[str, Metric] = {
    "exact_match": partial(_text, text.exact_match),
    "caseless_match": partial(_text, text.caseless_match),
    "vqa_accuracy": partial(_text, text.vqa_accuracy),
    "anls": partial(_text, text.anls),
    "cer": _cer,
    "rouge_l": partial(_text, text.rouge_l),
    "valid_json": lambda answer: (text.valid_json(answer.prediction), 1),
    "box_accuracy": _boxes,
    "box_f1": partial(_best_counts, f1.box_counts, threshold=0.5),
    "json_f1": partial(_best_counts, f1.json_counts),
    "miou": _spans,
    "box_iou": partial(_boxes, threshold=None),
    "number": partial(_graded, graded.same_number),
    "choice": partial(_graded, graded.same_choice),
}
_AT_THRESHOLD: dict[str, Callable[..., Share | f1.Counts]] = {
    "box_accuracy": _boxes,
    "box_f1": _PLAIN["box_f1"],
    "r1": _spans,
}


def _built_in(name: str) -> Metric:
    if name in _PLAIN:
        return _PLAIN[name]
    stem, _, threshold = name.partition("@")
    known = [*_PLAIN, *(f"{other}@{threshold or 0.5}" for other in _AT_THRESHOLD)]
    require(
        stem in _AT_THRESHOLD,
        f"model.metrics: there is no metric {name!r}.{did_you_mean(name.lower(), known)} "
        f"Use {', '.join(known)}, or the class path of a torchmetrics metric.",
    )
    require(
        re.fullmatch(r"\d*\.?\d+", threshold) and 0 < float(threshold) <= 1,
        f"model.metrics: {name!r} needs an IoU above 0 and at most 1, as in {stem}@0.5.",
    )
    return partial(_AT_THRESHOLD[stem], threshold=float(threshold))


class Scorer:
    """Scores answers, and keeps no state between calls.

    A prediction that cannot be parsed is wrong. A row with no target for a metric, such as a reference with no box,
    is left out of that metric; a metric that no row has a target for is left out of the result.
    """

    def __init__(self, metrics: Sequence[str | dict[str, Any]]) -> None:
        require(
            isinstance(metrics, Sequence) and not isinstance(metrics, str),
            f"model.metrics is {metrics!r}; it should be a list, such as [exact_match, anls].",
        )
        self._built_ins: dict[str, Metric] = {}
        self._custom: list[CustomMetric] = []
        for spec in metrics:
            require(isinstance(spec, str | Mapping), f"model.metrics: {spec!r} is neither a name nor a class path.")
            taken = [*self._built_ins, *(metric.name for metric in self._custom)]
            if isinstance(spec, str) and ("@" in spec or "." not in spec):
                name = spec
                self._built_ins[name] = _built_in(name)
            else:
                from vl_lightning.metrics import custom  # It imports torch.

                self._custom.append(custom.CustomMetric({"class_path": spec} if isinstance(spec, str) else spec))
                name = self._custom[-1].name
            require(name not in taken, f"model.metrics has {name!r} twice. Remove one, or give it another name.")

    @property
    def names(self) -> list[str]:
        return [*self._built_ins, *(name for metric in self._custom for name in metric.names)]

    @property
    def lower_is_better(self) -> dict[str, bool]:
        """Of the user's metrics that say."""
        known = [metric for metric in self._custom if metric.higher_is_better is not None]
        return {name: not metric.higher_is_better for metric in known for name in metric.names}

    def row_scores(self, answer: Answer) -> dict[str, float]:
        """The built-in scores of one answer, without those for each class or field."""
        scores = self._built_in_scores([answer.composed()])
        return {name: value for name, value in scores.items() if name in self._built_ins}

    def badness(self, answer: Answer) -> float:
        """The mean shortfall from perfect scores; by characters where no built-in metric applies."""
        scores = self.row_scores(answer) or Scorer(["cer"]).row_scores(answer)
        return sum(score if name == "cer" else 1 - score for name, score in scores.items()) / max(len(scores), 1)

    def compute(self, answers: Sequence[Answer]) -> dict[str, float]:
        answers = [answer.composed() for answer in answers]
        scores = self._built_in_scores(answers)
        if known := [answer for answer in answers if answer.references]:
            for metric in self._custom:
                scores |= metric.compute([row.prediction for row in known], [row.references for row in known])
        return scores

    def _built_in_scores(self, answers: Sequence[Answer]) -> dict[str, float]:
        scores = {}
        for name, share_of in self._built_ins.items():
            shares = [share for share in map(share_of, answers) if share]
            if counts := [share for share in shares if isinstance(share, f1.Counts)]:
                whole = f1.summed(counts)
                scores[name] = whole.f1()
                parts = sorted(whole.expected, key=lambda part: (-whole.expected[part], part))[:_MOST_PARTS]
                scores |= {f"{name}/{part}": whole.f1(part) for part in sorted(parts) if part}
            elif shares:
                # fsum, so that the order in which ranks hand in their rows cannot change the last digit.
                total, count = map(math.fsum, zip(*shares, strict=True))
                scores[name] = total / max(count, 1)
        return scores

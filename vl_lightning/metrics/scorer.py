"""Turning the names in `model.metrics` into scores."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vl_lightning.errors import UserError, require
from vl_lightning.metrics import calling
from vl_lightning.metrics.answer import Answer
from vl_lightning.metrics.built_in import Mark, Metric, built_in
from vl_lightning.metrics.judge import Judge, refuse_secrets
from vl_lightning.metrics.reading import final_answer

if TYPE_CHECKING:
    from vl_lightning.metrics.custom import CustomMetric

JUDGE_PATHS = ("Judge", "vl_lightning.rewards.Judge")
_MOST_PARTS = 100  # each is a column in the logs


@dataclass
class Marks:
    """Those of one answer."""

    by_metric: dict[str, Mark] = field(default_factory=dict)
    """Without the metrics for which its row has no target."""
    failures: dict[str, str] = field(default_factory=dict)
    """By judge: why it gave no grade."""

    @property
    def values(self) -> dict[str, float]:
        return {name: float(mark.value) for name, mark in self.by_metric.items()}


class Scorer:
    """Scores answers, and keeps no state between calls.

    A prediction that cannot be read is wrong. A row with no target for a metric, such as a reference with no box,
    is left out of that metric; a metric that no row has a target for is left out of the result.
    """

    def __init__(self, metrics: Sequence[str | dict[str, Any] | Judge]) -> None:
        require(
            isinstance(metrics, Sequence) and not isinstance(metrics, str),
            f"model.metrics is {metrics!r}; it should be a list, such as [exact_match, anls].",
        )
        self.built_ins: dict[str, Metric] = {}
        self.judges: dict[str, Judge] = {}
        self._custom: list[CustomMetric] = []
        self.stored: list[str | dict[str, Any]] = []
        """How a run's files name them: with no judge's address."""
        taken = []
        for spec in metrics:
            name = self._add(spec)
            require(name not in taken, f"model.metrics has {name!r} twice. Remove one, or give it another name.")
            taken.append(name)

    def _add(self, spec: str | dict[str, Any] | Judge) -> str:
        require(isinstance(spec, str | Mapping | Judge), f"model.metrics: {spec!r} is neither a name nor a class path.")
        refuse_secrets(spec, "model.metrics")
        if isinstance(spec, Mapping) and spec.get("class_path") in JUDGE_PATHS:
            spec = judge_from(spec, "model.metrics")
        self.stored.append(spec.stored() if isinstance(spec, Judge) else spec)
        if isinstance(spec, Judge):
            self.judges[spec.name] = spec
            return spec.name
        if isinstance(spec, str) and ("@" in spec or "." not in spec):
            self.built_ins[spec] = built_in(spec)
            return spec
        from vl_lightning.metrics import custom  # It imports torch.

        self._custom.append(custom.CustomMetric({"class_path": spec} if isinstance(spec, str) else spec))
        return self._custom[-1].name

    @property
    def names(self) -> list[str]:
        return [*self.built_ins, *self.judges, *(name for metric in self._custom for name in metric.names)]

    @property
    def lower_is_better(self) -> dict[str, bool]:
        """Of the user's metrics that say."""
        known = [metric for metric in self._custom if metric.higher_is_better is not None]
        declared = {name: not metric.higher_is_better for metric in known for name in metric.names}
        return declared | dict.fromkeys(self.judges, False)

    def mark(self, answers: Sequence[Answer]) -> list[Marks]:
        """By the built-in metrics and the judges."""
        marks = [self._built_in_marks(answer) for answer in answers]
        gradings = {
            name: calling.Grading(judge.grade, answers, judge.timeout, True, judge.concurrency)
            for name, judge in self.judges.items()
        }
        calling.run(list(gradings.values()))
        for name, grading in gradings.items():
            for place, value in grading.values.items():
                is_read = bool(final_answer(answers[place].prediction, whole=True).text)
                marks[place].by_metric[name] = Mark(value or 0.0, is_read=is_read)
            for place, error in grading.errors.items():
                marks[place].failures[name] = calling.cause_of(error)
        return marks

    def _built_in_marks(self, answer: Answer) -> Marks:
        composed = answer.composed()
        return Marks({name: mark for name, metric in self.built_ins.items() if (mark := metric(composed))})

    def row_scores(self, answer: Answer) -> dict[str, float]:
        """The built-in scores of one answer, without those for each class or field."""
        return self._built_in_marks(answer).values

    def badness(self, answer: Answer, marks: Marks | None = None) -> float:
        """The mean shortfall from perfect scores; by characters where no metric has marked the answer."""
        scores = (marks.values if marks else self.row_scores(answer)) or Scorer(["cer"]).row_scores(answer)
        return sum(score if name == "cer" else 1 - score for name, score in scores.items()) / max(len(scores), 1)

    def compute(self, answers: Sequence[Answer]) -> dict[str, float]:
        return self.pooled(self.mark(answers)) | self.custom_scores(answers)

    def pooled(self, marks: Sequence[Marks]) -> dict[str, float]:
        """The scores of a set of marked answers."""
        scores = {}
        for name in [*self.built_ins, *self.judges]:
            found = [row.by_metric[name] for row in marks if name in row.by_metric]
            if not found:
                continue
            # fsum, so that the order in which ranks hand in their rows cannot change the last digit.
            total = math.fsum(mark.total for mark in found)
            count = math.fsum(mark.count for mark in found)
            scores[name] = Mark(total, count, if_uncounted=found[0].if_uncounted).value
            scores |= {f"{name}/{part}": score for part, score in _by_part(found).items()}
        return scores

    def custom_scores(self, answers: Sequence[Answer]) -> dict[str, float]:
        """Those of the torchmetrics metrics, which score only a whole set."""
        known = [answer.composed() for answer in answers if answer.references] if self._custom else []
        if not known:
            return {}
        predictions = [final_answer(answer.prediction, whole=True).text for answer in known]
        references = [[final_answer(text, whole=True).text for text in answer.references] for answer in known]
        scores: dict[str, float] = {}
        for metric in self._custom:
            scores |= metric.compute(predictions, references)
        return scores


def judge_from(spec: Mapping[str, Any], key: str) -> Judge:
    require(spec.keys() <= {"class_path", "init_args"}, f"{key}: a Judge's settings go under init_args.")
    try:
        return Judge(**spec.get("init_args") or {})
    except (TypeError, AttributeError) as error:
        raise UserError(f"{key}: a Judge needs url, model and prompt as texts under init_args ({error}).") from error


def _by_part(marks: Sequence[Mark]) -> dict[str, float]:
    """The F1 of the commonest classes or fields."""
    totals: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    expected: Counter[str] = Counter()
    for mark in marks:
        for name, part in mark.parts.items():
            totals[name] += part.total
            counts[name] += part.size
            expected[name] += part.expected
    commonest = sorted(+expected, key=lambda name: (-expected[name], name))[:_MOST_PARTS]
    return {name: totals[name] / counts[name] for name in sorted(commonest) if name}

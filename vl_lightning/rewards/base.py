"""What all rewards have in common, and those that are built in."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vl_lightning.metrics import Answer, Scorer
from vl_lightning.metrics.direction import lower_is_better
from vl_lightning.metrics.judge import Judge
from vl_lightning.metrics.reading import has_think_and_answer

KEY = "model.objective.rewards"


@dataclass
class Step:
    """Where the run is. Other trainers' rewards get it as `trainer_state`."""

    global_step: int = 0
    max_steps: int = 1
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """What the rewards report besides their values."""

    def log(self, name: str, value: float) -> None:
        self.logged[name].append(float(value))


class Reward:
    name: str
    """In the logs."""
    stored: str | dict[str, Any]
    """How a run's files name it: plain values, with no key and no address."""
    columns: Sequence[str] = ()
    """The keys of a record that it reads."""
    required: Sequence[str] = ()
    """Those of them that it cannot do without."""
    compares = False
    """It is known to compare an answer with the row's reference."""
    reads_episodes = False
    """It cannot grade an answer that was not played out."""
    is_built_in = False
    """It neither fails nor hangs, and reads nothing but the answer and the references."""
    costs = False
    """Each call takes long or is paid for, so `check` makes few."""
    one_by_one = False
    concurrency = 64
    timeout: float | None = None
    """In place of the run's."""

    def grade(self, answers: Sequence[Answer], step: Step) -> Any:
        """A number or None for each answer, or an awaitable of those."""
        raise NotImplementedError

    def advice(self, error: BaseException | None) -> str:
        """A sentence or nothing, for an error that it raised, or else for a missing column."""
        return ""


class Format(Reward):
    name = stored = "format"
    is_built_in = True

    def grade(self, answers: Sequence[Answer], step: Step) -> list[float]:
        return [float(has_think_and_answer(answer.prediction)) for answer in answers]


class MetricReward(Reward):
    """The metric's score of each answer alone. An error rate counts against the answer."""

    is_built_in = True

    def __init__(self, spec: str | dict[str, Any]) -> None:
        self._scorer = Scorer([spec])
        self._score = self._scorer.names[0]
        self._sign = -1 if lower_is_better(self._score, self._scorer.lower_is_better) else 1
        path = spec if isinstance(spec, str) else spec.get("name") or spec["class_path"]
        self.name = path if "@" in path else path.rpartition(".")[2]
        self.stored = spec
        self.compares = self.name != "valid_json"

    def grade(self, answers: Sequence[Answer], step: Step) -> list[float | None]:
        scores = [self._scorer.compute([answer]).get(self._score) for answer in answers]
        return [None if score is None else self._sign * score for score in scores]


class JudgeReward(Reward):
    compares = True
    costs = True
    one_by_one = True

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self.name = judge.name
        self.stored = judge.stored()
        self.concurrency = judge.concurrency
        self.timeout = judge.timeout

    def grade(self, answers: Sequence[Answer], step: Step) -> Any:
        return self._judge.grade(answers)

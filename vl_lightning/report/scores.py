"""The table of scores before and after training."""

import math
from dataclasses import dataclass

from vl_lightning.metrics.direction import counts_in_episodes, lower_is_better
from vl_lightning.metrics.intervals import Interval, column
from vl_lightning.report.records import Curve


@dataclass(frozen=True)
class Measured:
    value: float
    step: int
    interval: Interval | None
    unread: float | None
    """The share of answers that could not be read."""


@dataclass(frozen=True)
class Score:
    name: str
    before: Measured | None
    """Of the untuned model."""
    after: Measured | None
    """Of the last validation."""
    best: Measured | None
    test: Measured | None
    sign: int
    """1 if higher is better, else -1."""

    @property
    def change(self) -> float | None:
        return self.after.value - self.before.value if self.before and self.after else None


def measured(curves: dict[str, Curve], name: str, step: int) -> Measured:
    low, high, unread = (curves.get(column(name, kind), {}).get(step) for kind in ("low", "high", "unread"))
    return Measured(curves[name][step], step, None if low is None or high is None else Interval(low, high), unread)


def scores(curves: dict[str, Curve], declared: dict[str, bool]) -> list[Score]:
    shown = [name for name, curve in curves.items() if any(curve.values()) or not counts_in_episodes(name)]
    names = dict.fromkeys(name.partition("/")[2] for name in shown if name.startswith(("val/", "test/")))
    return [_score(name, curves, declared) for name in names]


def _score(name: str, curves: dict[str, Curve], declared: dict[str, bool]) -> Score:
    def at(split: str, step: int | None) -> Measured | None:
        is_there = step in curves.get(f"{split}/{name}", {})
        return measured(curves, f"{split}/{name}", step) if step is not None and is_there else None

    sign = -1 if lower_is_better(name, declared) else 1
    tuned = {step: value for step, value in curves.get(f"val/{name}", {}).items() if step > 0}
    finite = [step for step, value in tuned.items() if math.isfinite(value)]
    best_step = max(finite, key=lambda step: sign * tuned[step], default=None)
    test_step = max(curves.get(f"test/{name}", {}), default=None)
    return Score(
        name, at("val", 0), at("val", max(tuned, default=None)), at("val", best_step), at("test", test_step), sign
    )

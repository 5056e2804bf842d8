"""The table of scores before and after training."""

import math
from dataclasses import dataclass

from vl_lightning.metrics.direction import lower_is_better
from vl_lightning.report.records import Curve


@dataclass(frozen=True)
class Score:
    name: str
    before: float | None
    """Of the untuned model."""
    after: float | None
    """Of the last validation."""
    best: float | None
    best_step: int | None
    test: float | None
    sign: int
    """1 if higher is better, else -1."""

    @property
    def change(self) -> float | None:
        return None if self.before is None or self.after is None else self.after - self.before


def scores(curves: dict[str, Curve], declared: dict[str, bool]) -> list[Score]:
    names = dict.fromkeys(name.partition("/")[2] for name in curves if name.startswith(("val/", "test/")))
    return [_score(name, curves.get(f"val/{name}", {}), curves.get(f"test/{name}", {}), declared) for name in names]


def _score(name: str, val: Curve, test: Curve, declared: dict[str, bool]) -> Score:
    sign = -1 if lower_is_better(name, declared) else 1
    tuned = {step: value for step, value in val.items() if step > 0}
    finite = [step for step, value in tuned.items() if math.isfinite(value)]
    best_step = max(finite, key=lambda step: sign * tuned[step], default=None)
    best = None if best_step is None else tuned[best_step]
    return Score(name, val.get(0), _last(tuned), best, best_step, _last(test), sign)


def _last(curve: Curve) -> float | None:
    return curve[max(curve)] if curve else None

"""The learning-rate schedule, and the best value of a metric, which a plateau schedule follows."""

import math
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from vl_lightning.errors import require
from vl_lightning.options import Scheduler


@dataclass
class Best:
    """Follows the best value of a validation metric."""

    metric: str
    falls: bool
    """Whether lower is better."""
    value: float | None = None
    waited: int = 0
    """Validations since the last improvement."""

    def update(self, scores: dict[str, float]) -> bool:
        require(self.metric in scores, f"The monitored metric {self.metric!r} is none of: {', '.join(scores)}.")
        sign = -1 if self.falls else 1
        score = scores[self.metric]
        improved = math.isfinite(score) and (self.value is None or sign * score > sign * self.value)
        self.value, self.waited = (score, 0) if improved else (self.value, self.waited + 1)
        return improved


class Schedule:
    """The factor on every group's rate, as a function of the steps done. Equals transformers' schedules."""

    def __init__(self, options: Scheduler, total_steps: float, monitor_falls: bool = True) -> None:
        needs_end = options.name in ("linear", "cosine") or 0 < options.warmup < 1
        require(
            math.isfinite(total_steps) or not needs_end,
            "The schedule needs the run's length. Set trainer.max_epochs or trainer.max_steps, or use "
            "model.scheduler.name constant with a warm-up in steps.",
        )
        self.options = options
        self.total_steps = total_steps
        self.warmup = math.ceil(options.warmup)
        if 0 < options.warmup < 1:  # warm-up starts at rate 0, which must not be a run's only step
            self.warmup = min(math.ceil(options.warmup * total_steps), int(total_steps) - 1)
        self.plateau = Best(options.monitor, monitor_falls)
        self.cuts = 0

    def factor(self, step: int) -> float:
        if step < self.warmup:
            return step / self.warmup
        progress = min(1.0, (step - self.warmup) / max(1, self.total_steps - self.warmup))
        shapes = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return shapes.get(self.options.name, self.options.factor**self.cuts)

    def observe(self, scores: dict[str, float]) -> None:
        if self.options.name == "plateau":
            self.plateau.update(scores)
            if self.plateau.waited > self.options.patience:
                self.cuts = self.cuts + 1
                self.plateau.waited = 0

    def state_dict(self) -> dict[str, Any]:
        return {"cuts": self.cuts, "best": self.plateau.value, "waited": self.plateau.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cuts = state["cuts"]
        self.plateau.value = state["best"]
        self.plateau.waited = state["waited"]


class FollowsSchedule(LambdaLR):
    """Tells the kit's scheduler from one that a subclass has made."""

"""A module's settings, apart from those that decide which weights train."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from vl_lightning.configured import described
from vl_lightning.metrics import Scorer
from vl_lightning.metrics.direction import lower_is_better
from vl_lightning.objectives import Objective
from vl_lightning.options import Generation, Optimizer, Scheduler


@dataclass(frozen=True)
class Settings:
    objective: Objective
    optimizer: Optimizer
    scheduler: Scheduler
    generation: dict[str, Any]
    """The fields of `Generation` that the user has given. The weights and the data settle the others."""
    scorer: Scorer
    activation_checkpointing: bool | Literal["auto"]
    score_untuned: bool
    token_loss_weight: float
    router_loss_weight: float
    predictions_path: str | None
    compile: bool | Literal["auto"]

    def stored(self, generation: Generation) -> dict[str, Any]:
        """For the adapter's description and model card."""
        return {
            "objective": described(self.objective, "model.objective"),
            "optimizer": asdict(self.optimizer),
            "scheduler": asdict(self.scheduler),
            "generation": generation.stored(),
            "token_loss_weight": self.token_loss_weight,
            "router_loss_weight": self.router_loss_weight,
        }

    def falls(self, metric: str, mode: str) -> bool:
        """Whether lower is better."""
        return lower_is_better(metric, self.scorer.lower_is_better) if mode == "auto" else mode == "min"

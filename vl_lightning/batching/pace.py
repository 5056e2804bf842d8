"""How long a run is, in optimizer steps."""

import math
import os

from lightning.pytorch import Trainer

from vl_lightning.errors import require
from vl_lightning.options import require_positive


def run_seed() -> int:
    """The seed of `seed_everything`. Row order, initial weights and dropout all derive from it."""
    return int(os.environ.get("PL_GLOBAL_SEED", 42))


class Pace:
    def __init__(self, trainer: Trainer, steps_in_data: int) -> None:
        self.trainer = trainer
        self.given_accumulation = trainer.accumulate_grad_batches
        for name in ("accumulate_grad_batches", "val_check_interval", "check_val_every_n_epoch"):
            if isinstance(value := getattr(trainer, name), int | float):
                require_positive("trainer", **{name: value})
        overfits = trainer.overfit_batches  # type: ignore[attr-defined]
        require(not overfits, "Use trainer.limit_train_batches with data.shuffle false, not overfit_batches.")
        limit = trainer.limit_train_batches
        allowed = limit if isinstance(limit, int) else int(limit * steps_in_data)
        self.steps_per_epoch = max(1, min(steps_in_data, allowed))
        epochs = trainer.max_epochs
        if epochs is None:
            epochs = 1000 if trainer.max_steps == -1 else -1  # Lightning's default
        by_epochs = math.inf if epochs == -1 else epochs * self.steps_per_epoch
        self.total_steps: float = min(by_epochs, math.inf if trainer.max_steps == -1 else trainer.max_steps)
        if trainer.limit_train_batches == 0:
            self.total_steps = 0
        self.epochs = -(-self.total_steps // self.steps_per_epoch) if self.total_steps < math.inf else math.inf

    def position(self) -> tuple[int, int]:
        """The epoch, and the steps of it that are done."""
        return divmod(self.trainer.global_step, self.steps_per_epoch)

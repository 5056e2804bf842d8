"""Resumes the schedulers that a subclass's `configure_optimizers` has made."""

import warnings
from typing import Any

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from vl_lightning.tuning.schedule import FollowsSchedule


def plateau_states(trainer: Trainer) -> list[dict[str, Any]]:
    """Only these depend on more than the step."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return [
        {"state": scheduler.state_dict(), "rates": [group["lr"] for group in scheduler.optimizer.param_groups]}
        for scheduler in schedulers
        if isinstance(scheduler, ReduceLROnPlateau)
    ]


def catch_up(trainer: Trainer, states: list[dict[str, Any]], steps_per_epoch: int) -> None:
    """The others take their steps again, since their state need not be plain data."""
    for config in trainer.lr_scheduler_configs:
        scheduler = config.scheduler
        if isinstance(scheduler, ReduceLROnPlateau) and states:
            saved = states.pop(0)
            scheduler.load_state_dict(saved["state"])
            for group, rate in zip(scheduler.optimizer.param_groups, saved["rates"], strict=True):
                group["lr"] = rate
        elif not isinstance(scheduler, FollowsSchedule | ReduceLROnPlateau):
            done = trainer.global_step // (1 if config.interval == "step" else steps_per_epoch)
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a step before the optimizer's
                for _ in range(done // config.frequency):
                    trainer.lightning_module.lr_scheduler_step(scheduler, None)

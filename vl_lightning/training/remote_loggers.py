"""W&B gets a run's settings and scores, and nothing else unasked."""

import os

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger

from vl_lightning.errors import require


def guard_loggers(trainer: Trainer) -> None:
    """Call it before Lightning starts the loggers."""
    for logger in trainer.loggers:
        if not isinstance(logger, WandbLogger):
            continue
        require(
            not logger._log_model,
            "W&B's log_model takes Lightning's single checkpoint files, and cannot upload a result. Remove it, and "
            "set hub.repo_id to upload to the Hugging Face Hub.",
        )
        settings = {"console": os.environ.get("WANDB_CONSOLE", "off")}  # the console shows rows and answers
        logger._wandb_init.setdefault("settings", settings)

"""Loggers that carry on where they were."""

import os
import uuid
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from vl_lightning.errors import require_extra
from vl_lightning.files import atomic_file
from vl_lightning.run_folder import RunFolder


def default_logger(run: RunFolder, resumed_at: int) -> TensorBoardLogger:
    """TensorBoard forgets the steps after `resumed_at`, which are about to be logged again."""
    first = resumed_at + 1 if resumed_at else 0
    return TensorBoardLogger(run.path, run.tensorboard.name, version="", default_hp_metric=False, purge_step=first)


def settle_wandb(loggers: Any, run: RunFolder) -> None:
    """Gives a W&B logger in the config the run's folder."""
    for logger in loggers if isinstance(loggers, list) else [loggers]:
        if str(getattr(logger, "class_path", "")).endswith("WandbLogger"):
            require_extra("wandb", "The W&B logger")
            arguments = logger.init_args
            arguments.save_dir = str(run.path) if arguments.save_dir == "." else arguments.save_dir


def continue_wandb(loggers: list[Any], run: RunFolder, resumes: bool) -> None:
    """A resumed run stays one W&B run, and a fresh start is a new one. An id that the user gives wins."""
    if any(isinstance(logger, WandbLogger) for logger in loggers):
        record = run.wandb_id
        if not (resumes and record.is_file()):
            with atomic_file(record) as draft:
                draft.write_text(uuid.uuid4().hex[:12])
        os.environ.setdefault("WANDB_RUN_ID", record.read_text())

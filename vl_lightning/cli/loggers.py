"""Loggers that carry on where they were."""

import os
import re
import uuid
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from vl_lightning.errors import require_extra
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
        if not (resumes and _stored_id(run)):
            run.record.write_text(run.wandb_id, uuid.uuid4().hex[:12])
        os.environ.setdefault("WANDB_RUN_ID", _stored_id(run))


def join_wandb(run: RunFolder, weights: Path) -> None:
    """A test of the run's own weights belongs beside its curves."""
    is_the_runs = weights.resolve() == run.result.resolve() or weights.resolve().parent == run.checkpoints.resolve()
    if is_the_runs and _stored_id(run):
        os.environ.setdefault("WANDB_RUN_ID", _stored_id(run))


def _stored_id(run: RunFolder) -> str:
    """Empty if the file is absent, or holds something else."""
    text = run.wandb_id.read_text(errors="replace") if run.wandb_id.is_file() else ""
    return text if re.fullmatch("[0-9a-f]{12}", text) else ""

"""Lightning's own state: the checkpoint that it is about to load, and its loops' counters."""

import inspect
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer


def stage_of(trainer: Trainer) -> str:
    """fit, validate, test or predict."""
    assert trainer.state.fn is not None
    return trainer.state.fn.value


def coming_checkpoint(trainer: Trainer) -> Path | None:
    """Lightning sets the data up before it tells of the checkpoint, on which the rows depend."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "_run" and frame.f_locals.get("self") is trainer):
        frame = frame.f_back
    path = frame and frame.f_locals["ckpt_path"]
    return Path(path) if path else None


def is_validation_due(trainer: Trainer) -> bool:
    """Lightning's ModelCheckpoint saves by steps before it has validated that step."""
    loop = trainer.fit_loop.epoch_loop
    fetcher = trainer.fit_loop._data_fetcher
    packs = loop.batch_progress.total
    is_in_a_step = packs.completed < packs.processed  # type: ignore[attr-defined]
    return fetcher is not None and is_in_a_step and loop._should_check_val_fx(fetcher)


def loop_state(trainer: Trainer, step: int, steps_per_epoch: int) -> dict[str, Any]:
    """Lightning's counters after `step` steps. They count packs, so they are made anew for the present accumulation."""
    epoch, done = divmod(step, steps_per_epoch)
    state = trainer.fit_loop.state_dict()
    packs = trainer.accumulate_grad_batches

    def fill(progress: dict[str, Any], total: int, current: int) -> None:
        progress["total"] = dict.fromkeys(progress["total"], total)
        progress["current"] = dict.fromkeys(progress["current"], current)

    fill(state["epoch_loop.batch_progress"], step * packs, done * packs)
    fill(state["epoch_loop.scheduler_progress"], step, done)
    for progress in state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"].values():
        fill(progress, step, done)
    fill(state["epoch_progress"], epoch, epoch)
    for counts in state["epoch_progress"].values():
        counts["ready"] = counts["started"] = epoch + (done > 0)
    state["epoch_loop.state_dict"]["_batches_that_stepped"] = step
    return {"fit_loop": state}

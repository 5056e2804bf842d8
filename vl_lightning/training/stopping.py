"""Ending a job early, on all ranks together: for a signal, or because the run has stopped improving."""

import os
import signal
from pathlib import Path
from typing import Any, NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from vl_lightning import signals
from vl_lightning.console import say
from vl_lightning.strategies.placement import from_every_rank
from vl_lightning.training.slurm import requeue


def agreed_signal() -> signal.Signals | None:
    """One that any rank has received. All ranks must ask together."""
    received = set(filter(None, from_every_rank(signals.received)))
    if not received:
        return None
    signals.received = None
    return signal.SIGUSR1 if signal.SIGUSR1 in received else signal.Signals(max(received))


def stop_for(trainer: Trainer, cause: signal.Signals, place: str, progress: int) -> NoReturn:
    """`progress` counts the steps or rows that are saved."""
    requeues = cause == signal.SIGUSR1 and "SLURM_JOB_ID" in os.environ
    say(f"Stopped by {cause.name} {place}. The same command resumes from there.")
    if requeues and trainer.is_global_zero:
        say(requeue(Path(trainer.default_root_dir), progress))
    # One status for each node: Lightning's launcher answers a child's failure by killing its parent.
    raise SystemExit(0 if requeues or trainer.local_rank else 128 + cause)


def stock_callback_has_stopped(trainer: Trainer, states: dict[str, Any]) -> bool:
    """Whether Lightning's EarlyStopping has ended the run whose callbacks had these states."""
    for callback in trainer.early_stopping_callbacks:
        state = states.get(callback.state_key)
        if state is None or state["stopping_reason"] == EarlyStoppingReason.NOT_STOPPED.value:
            continue
        is_more_patient = callback.patience > state["wait_count"]
        if state["stopping_reason"] != EarlyStoppingReason.PATIENCE_EXHAUSTED.value or not is_more_patient:
            return True
    return False


def for_a_new_job(trainer: Trainer, states: dict[str, Any]) -> dict[str, Any]:
    """The callbacks' states, less what belongs to the job that saved them: its time, and the patience then set."""
    states = {key: state for key, state in states.items() if key != "Timer"}
    goes_on = not stock_callback_has_stopped(trainer, states)
    for callback in trainer.early_stopping_callbacks:
        if callback.state_key in states and goes_on:
            fresh = {"patience": callback.patience, "stopping_reason": EarlyStoppingReason.NOT_STOPPED.value}
            states[callback.state_key] = states[callback.state_key] | fresh
    return states

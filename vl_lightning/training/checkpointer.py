"""When to save, what to keep, and stopping: early, or for a signal."""

import os
import signal
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from vl_lightning import signals
from vl_lightning.checkpoint.format import newest_whole, read_state, step_folder, step_folders
from vl_lightning.console import say
from vl_lightning.errors import UserError, require
from vl_lightning.export.upload import Uploader
from vl_lightning.files import remove
from vl_lightning.options import Checkpointing, Hub, as_options
from vl_lightning.run_folder import RunFolder
from vl_lightning.strategies.placement import from_every_rank
from vl_lightning.training.history import flush_loggers
from vl_lightning.training.run import Run, RunCallback
from vl_lightning.training.slurm import requeue
from vl_lightning.tuning.schedule import Best


class Checkpointer(Checkpoint, RunCallback):
    """Saves to <default_root_dir>/checkpoints, always between two steps. The CLI adds it; so can any Trainer.

    On SIGTERM, SIGUSR1 or Ctrl-C it finishes the step, saves and exits; SIGUSR1 under SLURM also requeues the job.
    """

    def __init__(self, options: Checkpointing | None = None, hub: Hub | None = None) -> None:
        self.options = as_options(Checkpointing, options or {}, "checkpoint")
        self.hub = as_options(Hub, hub or {}, "hub")
        self.uploader = Uploader(self.hub)
        self.best = Best(self.options.monitor or "", falls=True)
        self.best_step: int | None = None
        self._saved_step = 0

    @staticmethod
    def newest(run: str | Path) -> Path | None:
        """The newest whole checkpoint in a run's folder, for `trainer.fit(..., ckpt_path=...)`."""
        folder, faults = newest_whole(RunFolder(run).checkpoints)
        for fault in faults:
            say(fault)
        return folder

    @staticmethod
    def best_in(run: str | Path) -> Path:
        newest = Checkpointer.newest(run)
        saved = read_state(newest)["callbacks"].get("Checkpointer") if newest else None
        if not (saved and saved["best"]["step"]):
            raise UserError(f"{run} has no best checkpoint. Train with checkpoint.monitor, or use --ckpt_path last.")
        return step_folder(RunFolder(run).checkpoints, saved["best"]["step"])

    @property
    def best_model_path(self) -> str:
        """What Lightning reads for `ckpt_path="best"`. With no metric to go by it is the last, as in Lightning."""
        step = self.best_step or self._saved_step
        return str(step_folder(self.folder, step)) if step else ""

    @property
    def has_stopped_early(self) -> bool:
        return self.options.patience is not None and self.best.waited >= self.options.patience

    @property
    def result_step(self) -> int:
        return self.best_step if self.options.use_best and self.best_step else self._saved_step

    def state_dict(self) -> dict[str, Any]:
        best = {
            "metric": self.best.metric,
            "value": self.best.value,
            "waited": self.best.waited,
            "step": self.best_step,
        }
        return {"best": best, "step": self._saved_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        best, self._saved_step = state["best"], state["step"]
        if best["metric"] == self.best.metric:
            self.best.value, self.best.waited, self.best_step = best["value"], best["waited"], best["step"]

    def begin(self, run: Run) -> None:
        super().begin(run)
        self.folder = run.folder.checkpoints
        self.best.falls = run.falls(self.best.metric, self.options.mode)
        if run.stage == "fit":
            signals.defer(signal.SIGUSR1)  # until the first step, the others may kill: there is nothing to save

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop |= self.has_stopped_early
        self.run.result_step = self.result_step

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        signals.defer(signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if self.best_step and not from_every_rank(step_folder(self.folder, self.best_step).is_dir())[0]:
            say(f"The best checkpoint, of step {self.best_step}, is not in {self.folder}. The search starts anew.")
            self.best, self.best_step = Best(self.best.metric, self.best.falls), None
        if not self.run.writes:
            return
        for leftover in [*self.folder.glob(".step-*"), *self.folder.glob(".upload-*")]:  # of a run that was killed
            remove(leftover)
        for step, folder in step_folders(self.folder).items():
            if step > trainer.global_step:  # damaged, or of a future that is being redone: not ours to delete
                folder.rename(folder.with_name(f"{folder.name}.set-aside-{time.time_ns()}"))
            elif step == trainer.global_step:
                self._push(folder)  # a run that stops for a signal does not wait for its upload

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: object, batch_idx: int) -> None:
        """By now the last step has been validated, so a checkpoint holds all that followed from it."""
        if batch_idx % trainer.accumulate_grad_batches:
            return
        options, step = self.options, trainer.global_step
        is_late = options.every_n_minutes and time.monotonic() - self._saved_at >= 60 * options.every_n_minutes
        ranks = from_every_rank((signals.received, is_late))
        received = {number for number, _ in ranks if number}
        periods = [options.every_n_steps, (options.every_n_epochs or 0) * self.run.data.pace.steps_per_epoch]
        if received or ranks[0][1] or any(period and step % period == 0 for period in periods):
            self._save(trainer)
        if received:
            self._exit(trainer, signal.SIGUSR1 if signal.SIGUSR1 in received else signal.Signals(max(received)))

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.options.monitor or self.run.stage != "fit" or trainer.sanity_checking:
            return
        if self.best.update(self.run.scores):
            self.best_step = trainer.global_step
            self._save(trainer)
        elif self.has_stopped_early:
            trainer.should_stop = True
            say(f"Stopping early: {self.best.metric} has not improved in {self.best.waited} validations.")

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._save(trainer)
        self.run.result_step = self.result_step
        signals.received = None  # too late to matter, and not meant for a later fit

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Lightning runs checkpoint callbacks last, so the result has been written."""
        if self.hub.repo_id and self.run.writes and self.run.result_step:
            self.uploader.push(self.run.folder.result)
            if self.uploader.wait():
                say(f"Pushed it to {self.hub.repo_id}.")

    def _push(self, folder: Path) -> None:
        if self.hub.checkpoints:
            self.uploader.push(folder, f"checkpoints/{folder.name}")

    def _save(self, trainer: Trainer) -> None:
        step = trainer.global_step
        if step == self._saved_step or not self.run.is_real:
            return
        self._saved_step, folder = step, step_folder(self.folder, step)
        flush_loggers(trainer)  # a resumed run does not log these steps again
        failures: list[str] = []
        trainer.save_checkpoint(folder, weights_only=self.options.weights_only, storage_options=failures)
        failures = from_every_rank(failures)[0]
        require(not failures, "".join(failures))
        self._saved_at = time.monotonic()
        if trainer.is_global_zero:
            self._push(folder)
            for old_step, old in list(step_folders(self.folder).items())[: -self.options.keep]:
                if old_step != self.best_step and not RunFolder.added_to(old):
                    trainer.strategy.remove_checkpoint(old)
                    if self.hub.checkpoints:
                        self.uploader.remove(old, f"checkpoints/{old.name}")

    def _exit(self, trainer: Trainer, cause: signal.Signals) -> None:
        signals.received = None
        requeues = cause == signal.SIGUSR1 and "SLURM_JOB_ID" in os.environ
        say(f"Stopped by {cause.name} after step {trainer.global_step}. The same command resumes from there.")
        if requeues and trainer.is_global_zero:
            try:
                say(requeue())
            except OSError as error:
                raise UserError(str(error)) from error
        # One status for each node: Lightning's launcher answers a child's failure by killing its parent.
        raise SystemExit(0 if requeues or trainer.local_rank else 128 + cause)

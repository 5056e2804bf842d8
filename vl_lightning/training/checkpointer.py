"""When to save, what to keep, and which checkpoint is the best."""

import math
import signal
import time
from pathlib import Path
from typing import Any, Protocol, cast

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from vl_lightning import signals
from vl_lightning.checkpoint.format import newest_whole, read_state, step_folder, step_folders
from vl_lightning.console import say
from vl_lightning.datamodule import VLDataModule
from vl_lightning.errors import StopWithCheckpoint, UserError, require
from vl_lightning.export.upload import Uploader
from vl_lightning.files import clear_workspaces, set_aside
from vl_lightning.heads.runner import describe_heads
from vl_lightning.options import Checkpointing, Hub, as_options
from vl_lightning.run_folder import RunFolder
from vl_lightning.strategies.placement import from_every_rank
from vl_lightning.training.history import flush_loggers
from vl_lightning.training.output import Output
from vl_lightning.training.settings import Settings
from vl_lightning.training.stopping import agreed_signal, stop_for
from vl_lightning.tuning.schedule import Best


class _Scored(Protocol):
    """What this needs of a VLModule."""

    settings: Settings
    data: VLDataModule
    scores: dict[str, float]


class Checkpointer(Checkpoint):
    """Saves to <default_root_dir>/checkpoints, always between two steps. The CLI adds it; so can any Trainer.

    On SIGTERM, SIGUSR1 or Ctrl-C it finishes the step, saves and exits; SIGUSR1 under SLURM also requeues the job.
    """

    def __init__(self, options: Checkpointing | None = None, hub: Hub | None = None) -> None:
        self.options = as_options(Checkpointing, options or {}, "checkpoint")
        self.hub = as_options(Hub, hub or {}, "hub")
        self.uploader = Uploader(self.hub)
        self.late_signal: signal.Signals | None = None
        """One that came during the last step, and so stopped nothing."""
        self._saved_step = 0
        self.best = Best(self.options.monitor or "", falls=True)
        self.best_step: int | None = None
        self._best_loss: float | None = None

    @staticmethod
    def newest(run: str | Path) -> Path | None:
        """The newest whole checkpoint in a run's folder, for `trainer.fit(..., ckpt_path=...)`."""
        checkpoints = RunFolder(run).checkpoints
        folder, faults = newest_whole(list(step_folders(checkpoints).values()))
        none_is_whole = f"No checkpoint is whole. Move {checkpoints} away to start again."
        require(folder or not faults, "\n".join([*faults, none_is_whole]))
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

    def state_dict(self) -> dict[str, Any]:
        best = {
            "metric": self.best.metric,
            "value": self.best.value,
            "waited": self.best.waited,
            "step": self.best_step,
            "loss": self._best_loss,
        }
        return {"best": best, "step": self._saved_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved_step = state["step"]
        best = state["best"]
        if best["metric"] == self.best.metric:
            self.best.value = best["value"]
            self.best.waited = best["waited"]
            self.best_step = best["step"]
            self._best_loss = best.get("loss")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._output = Output(trainer)
        self.folder = self._output.folder.checkpoints
        if stage != "fit":
            return
        if not trainer.global_step:  # it may have served another run; a resume loads its state after this
            self._start_the_search()
        self.best.falls = cast(_Scored, pl_module).settings.falls(self.best.metric, self.options.mode)
        if self.hub.repo_id and self._output.writes:
            self.uploader.check(describe_heads(cast(_Scored, pl_module).data.needs.tuning.heads))
        signals.defer(signal.SIGUSR1)  # until the first step, the others may kill: there is nothing to save

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop |= self.has_stopped_early

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        signals.defer(signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
        self._saved_step = trainer.global_step
        self._saved_at = time.monotonic()
        self._stock_states = _early_stopping_states(trainer)
        if self.best_step and not from_every_rank(step_folder(self.folder, self.best_step).is_dir())[0]:
            say(f"The best checkpoint, of step {self.best_step}, is not in {self.folder}. The search starts anew.")
            self._start_the_search()
        if not self._output.writes:
            return
        clear_workspaces(self.folder)
        for step, folder in step_folders(self.folder).items():
            if step > trainer.global_step:  # damaged, or of a future that is being redone
                set_aside(folder)
            elif step == trainer.global_step and self.hub.checkpoints:
                self.uploader.push_checkpoint(folder)  # a run that stops for a signal does not wait for its upload

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: object, batch_idx: int) -> None:
        """By now the last step has been validated, so a checkpoint holds all that followed from it."""
        if batch_idx % trainer.accumulate_grad_batches:
            return
        options = self.options
        cause = agreed_signal()
        is_late = False
        if options.every_n_minutes:
            is_late = from_every_rank(time.monotonic() - self._saved_at >= 60 * options.every_n_minutes)[0]
        steps_per_epoch = cast(_Scored, module).data.pace.steps_per_epoch
        periods = [options.every_n_steps, (options.every_n_epochs or 0) * steps_per_epoch]
        if cause or is_late or any(period and trainer.global_step % period == 0 for period in periods):
            self._save(trainer)
        if cause:
            stop_for(trainer, cause, f"after step {trainer.global_step}", trainer.global_step)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.options.monitor or trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if self._is_best(cast(_Scored, module).scores):
            self.best_step = trainer.global_step
            self._save(trainer, again=True)
        if self.has_stopped_early:
            trainer.should_stop = True
            say(f"Stopping early: {self.best.metric} has not improved in {self.best.waited} validations.")

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._save(trainer, again=self._stock_states != _early_stopping_states(trainer))

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, StopWithCheckpoint) and trainer.state.fn == "fit" and trainer.global_step:
            self._save(trainer)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Lightning runs checkpoint callbacks last, so the result has been written."""
        self.late_signal = agreed_signal()
        if trainer.global_step:
            self.upload(trainer)

    def upload(self, trainer: Trainer) -> None:
        """Sends whatever of the result the repository lacks."""
        output = Output(trainer)
        if self.hub.repo_id and output.writes:
            self.uploader.finish(output.folder.result, list(step_folders(output.folder.checkpoints).values()))

    def on_test_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if cause := agreed_signal():
            stop_for(trainer, cause, "before the end of the test", self._saved_step)

    def _start_the_search(self) -> None:
        self.best = Best(self.best.metric, self.best.falls)
        self.best_step = None
        self._best_loss = None

    def _is_best(self, scores: dict[str, float]) -> bool:
        """A tie goes to the lower validation loss, and then to the later step. It does not renew the patience."""
        loss = scores.get("val/loss")
        if not self.best.update(scores):
            is_tie = scores[self.best.metric] == self.best.value
            is_worse = loss is not None and self._best_loss is not None and not loss <= self._best_loss
            if not is_tie or is_worse:
                return False
        self._best_loss = loss if loss is not None and math.isfinite(loss) else None
        return True

    def _save(self, trainer: Trainer, again: bool = False) -> None:
        """`again`: also if this step has been saved, since its state has changed."""
        step = trainer.global_step
        if step == self._saved_step and not again or not self._output.is_real:
            return
        self._saved_step = step
        self._stock_states = _early_stopping_states(trainer)
        folder = step_folder(self.folder, step)
        flush_loggers(trainer)  # a resumed run does not log these steps again
        failures: list[str] = []
        trainer.save_checkpoint(folder, weights_only=self.options.weights_only, storage_options=failures)
        failures = from_every_rank(failures)[0]
        require(not failures, "".join(failures))
        self._saved_at = time.monotonic()
        if trainer.is_global_zero and self.hub.checkpoints:
            self.uploader.push_checkpoint(folder)
        if trainer.is_global_zero:
            self._prune(trainer)

    def _prune(self, trainer: Trainer) -> None:
        for step, folder in list(step_folders(self.folder).items())[: -self.options.keep]:
            if step != self.best_step:
                trainer.strategy.remove_checkpoint(folder)


def checkpointer_of(trainer: Trainer) -> Checkpointer | None:
    return next((item for item in trainer.checkpoint_callbacks if isinstance(item, Checkpointer)), None)


def best_checkpoint(trainer: Trainer) -> Path | None:
    """The one that is to be the run's result, if that is not the last step."""
    ours = checkpointer_of(trainer)
    if ours and ours.options.use_best is False:
        return None
    if ours and ours.options.monitor:
        return step_folder(RunFolder(trainer.default_root_dir).checkpoints, ours.best_step) if ours.best_step else None
    stock = (item for item in trainer.checkpoint_callbacks if isinstance(item, ModelCheckpoint) and item.monitor)
    return next((Path(item.best_model_path) for item in stock if item.best_model_path), None)


def _early_stopping_states(trainer: Trainer) -> list[object]:
    return [callback.stopping_reason for callback in trainer.early_stopping_callbacks]

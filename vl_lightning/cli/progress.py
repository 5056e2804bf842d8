"""Progress in optimizer steps: a bar in a terminal, and a line now and then in a log."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import cast

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich import progress

from vl_lightning.module import VLModule

_SECONDS_BETWEEN_LINES = 30
_RECENT_STEPS = 200


class StepProgress(ProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: progress.Progress | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("step", trainer.global_step, cast(VLModule, pl_module).data.pace.total_steps)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        self._show_step(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._show_step(trainer)
        else:
            batches = trainer.num_val_batches or trainer.num_test_batches or trainer.num_predict_batches
            self._start("pack", 0, sum(batches))

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if trainer.state.fn != "fit":
            self._update(batch_idx + 1, "")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._stop()

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show_step(trainer)
        self._stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()

    def _show_step(self, trainer: Trainer) -> None:
        """Called by the hooks that follow a step, as within a hook the order of the callbacks is open."""
        module = cast(VLModule, trainer.lightning_module)
        values = module.tally.latest
        if values and trainer.global_step > self._done:
            loss = values.get("train/loss", float("nan"))
            self._update(trainer.global_step, f"loss {loss:.4f}  {values['train/tokens_per_s']:,.0f} tokens/s")
            if trainer.global_step == module.data.pace.steps_per_epoch:  # later epochs find their features cached
                self._recent.clear()

    def _start(self, unit: str, done: int, total: float) -> None:
        now = time.monotonic()
        self._unit = unit
        self._done = done
        self._total = total
        self._recent = deque([(done, now)], _RECENT_STEPS)
        self._next_line = 0.0 if unit == "step" else now + _SECONDS_BETWEEN_LINES
        if self._enabled and sys.stdout.isatty():
            columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TextColumn("{task.description}"))
            self._bar = progress.Progress(unit, *columns)
            self._task = self._bar.add_task("", total=None if total == float("inf") else total, completed=done)
            self._bar.start()

    def _update(self, done: int, text: str) -> None:
        now = time.monotonic()
        self._done = done
        self._recent.append((done, now))
        if self._bar:
            self._bar.update(self._task, completed=done, description=text + self._time_left())
        elif self._enabled and (now >= self._next_line or done == self._total and text):
            self._next_line = now + _SECONDS_BETWEEN_LINES
            print(f"{self._unit} {done}/{self._total}  {text}{self._time_left()}", flush=True)

    def _time_left(self) -> str:
        (first, then) = self._recent[0]
        (done, now) = self._recent[-1]
        if done == first or not done < self._total < float("inf"):
            return ""
        return f"  {timedelta(seconds=round((self._total - done) * (now - then) / (done - first)))} left"

    def _stop(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None

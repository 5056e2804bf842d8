"""After each optimizer step: all ranks compare notes, stop together on a fault, and the step is logged."""

import math
import resource
import sys
import time
from dataclasses import dataclass

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import Optimizer

from vl_lightning.console import say
from vl_lightning.datamodule import VLDataModule
from vl_lightning.errors import UserError
from vl_lightning.pack import Batch, Problem
from vl_lightning.strategies.placement import from_every_rank, placement_of
from vl_lightning.training.output import Output
from vl_lightning.training.row_losses import Pass, passes_in
from vl_lightning.training.row_scores import RowScore, means
from vl_lightning.training.skips import Skips
from vl_lightning.training.tally import Tally
from vl_lightning.training.trained import Trained
from vl_lightning.tuning.optim import group_name


@dataclass
class _RankStep:
    rows: list[RowScore]
    passes: list[Pass]
    broken: dict[int, Problem]
    grad_norm: float
    seconds_waited: float
    peak_bytes: int
    tokens: int
    returned_loss: float
    logged: dict[str, list[tuple[float, int]]]


class StepLog(Callback):
    def __init__(self, data: VLDataModule, trained: Trained, tally: Tally, skips: Skips, output: Output) -> None:
        self._data = data
        self._trained = trained
        self._tally = tally
        self._skips = skips
        self._output = output
        self._norm: torch.Tensor | None = None
        self._flat_steps = 0
        self._flat_steps_told = 0
        self._waited = 0.0
        self._forget_step()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._output.writes:
            self._output.history.rewind(self._tally.step)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._sources = self._data.dataset("train").sources
        self._clock = time.perf_counter()

    def _forget_step(self) -> None:
        self._tokens = 0
        self._losses: list[torch.Tensor] = []
        self._broken: dict[int, Problem] = {}

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._clock = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Batch, batch_idx: int) -> None:
        self._tally.rows_in_batch = len(batch.pack.rows)
        groups = enumerate(trainer.optimizers[0].param_groups)
        self._rates = {f"lr/{group_name(group, place)}": group["lr"] for place, group in groups}

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        """For what a subclass has logged after the last step."""
        logged = _weighted_means(from_every_rank(self._take_logged()))
        if logged and self._output.writes:
            self._output.history.log(trainer.global_step, logged, to_loggers=False)

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Optimizer) -> None:
        parameters = [item for group in optimizer.param_groups for item in group["params"]]
        placement = placement_of(trainer.strategy)
        self._trained.note(item for group in placement.grouped() for item in group)
        self._norm = placement.norm_before_step(parameters)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: object, batch: Batch, batch_idx: int
    ) -> None:
        self._tokens += sum(batch.pack.visibility.row_lengths) if batch.pack.rows else 0
        self._broken |= batch.broken
        if isinstance(outputs, dict) and outputs.get("loss") is not None:
            self._losses.append(outputs["loss"])
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        tally = self._tally
        step = trainer.global_step
        tally.step = step
        ranks = from_every_rank(self._step_of_rank(trainer))
        rows = sorted((row for rank in ranks for row in rank.rows), key=lambda row: row.number)
        if trainer.is_global_zero:
            self._trained.row_losses.add([item for rank in ranks for item in rank.passes], self._sources)
        self._skips.add("train", {number: problem for rank in ranks for number, problem in rank.broken.items()})
        self._require_finite(trainer, rows, ranks)
        tally.latest = self._values(module, rows, ranks)
        for name, value in tally.latest.items():
            is_shown = name in ("train/loss", "train/tokens_per_s")
            LightningModule.log(module, name, value, prog_bar=is_shown, logger=False, batch_size=1)
        self._note_flat_groups()
        is_last = step >= self._data.pace.total_steps
        if self._output.writes:
            is_due = step % max(trainer.log_every_n_steps, 1) == 0  # type: ignore[attr-defined]
            epoch = (step - 1) // self._data.pace.steps_per_epoch
            self._output.history.log(step, {"epoch": epoch} | tally.latest, to_loggers=is_last or is_due)
            if logged := _weighted_means([rank.logged for rank in ranks]):  # Lightning gives these to the loggers
                self._output.history.log(step, logged, to_loggers=False)
        if is_last and trainer.enable_validation:
            trainer.should_stop = True  # so that Lightning validates the last step, also in mid-epoch

    def _step_of_rank(self, trainer: Trainer) -> _RankStep:
        waited_before = self._waited
        self._waited = self._data.train_loader.seconds_waited
        norm = placement_of(trainer.strategy).norm_after_step() if self._norm is None else float(self._norm)
        step = _RankStep(
            [row for pack in self._tally.packs for row in pack.row_scores()],
            passes_in(self._tally.packs),
            self._broken,
            math.nan if norm is None else norm,
            self._waited - waited_before,
            _peak_bytes(trainer.strategy.root_device),
            self._tokens,
            float(sum(self._losses)),
            self._take_logged(),
        )
        self._tally.packs = []
        self._forget_step()
        return step

    def _take_logged(self) -> dict[str, list[tuple[float, int]]]:
        logged = self._tally.logged
        self._tally.logged = {}
        return {name: [(float(value), rows) for value, rows in values] for name, values in logged.items() if values}

    def _note_flat_groups(self) -> None:
        self._flat_steps = self._flat_steps + 1 if self._tally.latest.get("train/flat_groups") == 1 else 0
        if self._flat_steps in (1, 10, 100) and self._flat_steps > self._flat_steps_told:
            self._flat_steps_told = self._flat_steps
            say(
                f"For {self._flat_steps} step(s), each prompt's samples have all had the same reward, which teaches "
                "nothing. If that lasts, use a smoother reward, a higher temperature, or supervised tuning first."
            )

    def _values(self, module: LightningModule, rows: list[RowScore], ranks: list[_RankStep]) -> dict[str, float]:
        dataset = self._data.dataset("train")
        tokens = sum(rank.tokens for rank in ranks)
        figures = self._tally.figures
        self._tally.figures = {}
        if not type(module).training_step.__module__.startswith("vl_lightning."):
            figures["loss"] = figures["total_loss"] = sum(rank.returned_loss for rank in ranks) / len(ranks)
        started = self._clock
        self._clock = time.perf_counter()
        values = (
            figures
            | means(rows)
            | {
                "grad_norm": ranks[0].grad_norm,
                "tokens_per_s": tokens / (self._clock - started),
                "data_wait": max(rank.seconds_waited for rank in ranks),
                "peak_memory_gb": max(rank.peak_bytes for rank in ranks) / 1e9,
            }
        )
        for source in dataset.source_names if len(dataset.source_names) > 1 else []:
            if "loss" in (of_source := means([row for row in rows if dataset.source_name(row.number) == source])):
                values[f"source/{source}/loss"] = of_source["loss"]
        return {f"train/{name}": value for name, value in values.items()} | self._rates

    def _require_finite(self, trainer: Trainer, rows: list[RowScore], ranks: list[_RankStep]) -> None:
        """Lightning runs checkpoint callbacks after this. An fp16 gradient that overflows only skips a step."""
        culprits = [row for row in rows if not all(math.isfinite(share.total) for share in row.shares.values())]
        if not culprits:
            if all(math.isfinite(rank.grad_norm) for rank in ranks):
                return
            if (scaler := placement_of(trainer.strategy).loss_scale) and scaler["scale"] > 1:
                return
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback.save_on_exception = False
        dataset = self._data.dataset("train")
        named = culprits or rows
        places = ", ".join(dataset.where(row.number) for row in named[:32]) + (", ..." if len(named) > 32 else "")
        has_bf16 = trainer.strategy.root_device.type != "cuda" or torch.cuda.is_bf16_supported(False)
        wider = {"16-mixed": "bf16-mixed" if has_bf16 else "32-true", "bf16-mixed": "32-true"}.get(trainer.precision)
        advice = f" trainer.precision {wider} may help too." if wider else ""
        raise UserError(
            f"The {'loss' if culprits else 'gradient'} is not finite in step {trainer.global_step}, on these rows: "
            f"{places}. No checkpoint holds this step. Check the rows, or lower model.optimizer.lr.{advice}"
        )


def _weighted_means(ranks: list[dict[str, list[tuple[float, int]]]]) -> dict[str, float]:
    means = {}
    for name in dict.fromkeys(name for rank in ranks for name in rank):
        pairs = [(value, rows) for rank in ranks for value, rows in rank.get(name, []) if rows]
        if pairs:
            means[name] = sum(value * rows for value, rows in pairs) / sum(rows for _, rows in pairs)
    return means


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

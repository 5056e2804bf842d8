"""After each optimizer step: all ranks compare notes, stop together on a fault, and the step is logged."""

import math
import resource
import sys
import time
from dataclasses import dataclass

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import Optimizer

from vl_lightning.console import say
from vl_lightning.errors import UserError
from vl_lightning.pack import Batch, Problem
from vl_lightning.strategies.placement import from_every_rank
from vl_lightning.training.row_scores import RowScore, means
from vl_lightning.training.run import RunCallback
from vl_lightning.tuning.optim import group_name


@dataclass
class _RankStep:
    rows: list[RowScore]
    broken: dict[int, Problem]
    grad_norm: float
    seconds_waited: float
    peak_bytes: int
    tokens: int
    returned_loss: float
    logged: dict[str, list[tuple[float, int]]]


class StepLog(RunCallback):
    _norm: torch.Tensor | None = None
    _flat_steps_told = 0

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.run.writes:
            self.run.history.rewind(self.run.step)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._clock, self._waited, self._flat_steps = time.perf_counter(), 0.0, 0
        self._forget_step()

    def _forget_step(self) -> None:
        self._tokens, self._losses, self._broken = 0, list[torch.Tensor](), dict[int, Problem]()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._clock = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Batch, batch_idx: int) -> None:
        self.run.rows_in_batch = len(batch.pack.rows)
        groups = enumerate(trainer.optimizers[0].param_groups)
        self._rates = {f"lr/{group_name(group, place)}": group["lr"] for place, group in groups}

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        """For what a subclass has logged after the last step."""
        logged = _weighted_means(from_every_rank(self._take_logged()))
        if logged and self.run.writes:
            self.run.history.log(trainer.global_step, logged, to_loggers=False)

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Optimizer) -> None:
        parameters = (item for group in optimizer.param_groups for item in group["params"])
        self._norm = self.run.placement.norm_before_step(parameters)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: object, batch: Batch, batch_idx: int
    ) -> None:
        self._tokens += sum(batch.pack.visibility.row_lengths) if batch.pack.rows else 0
        self._broken |= batch.broken
        if isinstance(outputs, dict) and outputs.get("loss") is not None:
            self._losses.append(outputs["loss"])
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        run, step = self.run, trainer.global_step
        ranks = from_every_rank(self._own_step(module.device))
        rows = sorted((row for rank in ranks for row in rank.rows), key=lambda row: row.number)
        run.skips.add("train", {number: problem for rank in ranks for number, problem in rank.broken.items()})
        self._require_finite(rows, ranks)
        run.trained_steps, run.latest = step, self._values(rows, ranks)
        for name, value in run.latest.items():
            is_shown = name in ("train/loss", "train/tokens_per_s")
            LightningModule.log(module, name, value, prog_bar=is_shown, logger=False, batch_size=1)
        self._note_flat_groups()
        is_last = step >= run.data.pace.total_steps
        if run.writes:
            is_due = step % max(trainer.log_every_n_steps, 1) == 0  # type: ignore[attr-defined]
            epoch = (step - 1) // run.data.pace.steps_per_epoch
            run.history.log(step, {"epoch": epoch} | run.latest, to_loggers=is_last or is_due)
            if logged := _weighted_means([rank.logged for rank in ranks]):  # Lightning gives these to the loggers
                run.history.log(step, logged, to_loggers=False)
        if is_last and trainer.enable_validation:
            trainer.should_stop = True  # so that Lightning validates the last step, also in mid-epoch

    def _own_step(self, device: torch.device) -> _RankStep:
        packs, self.run.packs = self.run.packs, []
        waited, self._waited = self._waited, self.run.data.train_loader.seconds_waited
        norm = self.run.placement.norm_after_step() if self._norm is None else float(self._norm)
        own = _RankStep(
            [row for pack in packs for row in pack.row_scores()],
            self._broken,
            math.nan if norm is None else norm,
            self._waited - waited,
            _peak_bytes(device),
            self._tokens,
            float(sum(self._losses)),
            self._take_logged(),
        )
        self._forget_step()
        return own

    def _take_logged(self) -> dict[str, list[tuple[float, int]]]:
        logged, self.run.logged = self.run.logged, {}
        return {name: [(float(value), rows) for value, rows in values] for name, values in logged.items() if values}

    def _note_flat_groups(self) -> None:
        self._flat_steps = self._flat_steps + 1 if self.run.latest.get("train/flat_groups") == 1 else 0
        if self._flat_steps in (1, 10, 100) and self._flat_steps > self._flat_steps_told:
            self._flat_steps_told = self._flat_steps
            say(
                f"For {self._flat_steps} step(s), each prompt's samples have all had the same reward, which teaches "
                "nothing. If that lasts, use a smoother reward, a higher temperature, or supervised tuning first."
            )

    def _values(self, rows: list[RowScore], ranks: list[_RankStep]) -> dict[str, float]:
        dataset = self.run.data.dataset("train")
        tokens, figures, self.run.figures = sum(rank.tokens for rank in ranks), self.run.figures, {}
        if not type(self.run.trainer.lightning_module).training_step.__module__.startswith("vl_lightning."):
            figures["loss"] = figures["total_loss"] = sum(rank.returned_loss for rank in ranks) / len(ranks)
        started, self._clock = self._clock, time.perf_counter()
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
            if "loss" in (own := means([row for row in rows if dataset.source_name(row.number) == source])):
                values[f"source/{source}/loss"] = own["loss"]
        return {f"train/{name}": value for name, value in values.items()} | self._rates

    def _require_finite(self, rows: list[RowScore], ranks: list[_RankStep]) -> None:
        """Lightning runs checkpoint callbacks after this. An fp16 gradient that overflows only skips a step."""
        run = self.run
        culprits = [row for row in rows if not all(math.isfinite(share.total) for share in row.shares.values())]
        if not culprits:
            if all(math.isfinite(rank.grad_norm) for rank in ranks):
                return
            if (scaler := run.placement.loss_scale) and scaler["scale"] > 1:
                return
        for callback in run.trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback.save_on_exception = False
        dataset, named = run.data.dataset("train"), culprits or rows
        places = ", ".join(dataset.where(row.number) for row in named[:32]) + (", ..." if len(named) > 32 else "")
        has_bf16 = run.trainer.strategy.root_device.type != "cuda" or torch.cuda.is_bf16_supported(False)
        wider = {"16-mixed": "bf16-mixed" if has_bf16 else "32-true", "bf16-mixed": "32-true"}.get(
            run.trainer.precision
        )
        raise UserError(
            f"The {'loss' if culprits else 'gradient'} is not finite in step {run.step}, on these rows: {places}. "
            "No checkpoint holds this step. Check the rows, or lower model.optimizer.lr."
            + f" trainer.precision {wider} may help too."
            * bool(wider)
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

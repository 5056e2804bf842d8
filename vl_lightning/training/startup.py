"""Prints what a run will do, and what to do when it runs out of memory."""

import errno
import math
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from vl_lightning.batching.summary import headline, sharing_advice, statistics, warnings_for
from vl_lightning.console import printable, say, table
from vl_lightning.errors import UserError
from vl_lightning.files import write_json
from vl_lightning.model.memory import full_shape
from vl_lightning.training.preflight import base_dtype
from vl_lightning.training.run import Run, RunCallback
from vl_lightning.tuning.optim import group_name


class Startup(RunCallback):
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self.run
        if run.stage != "fit":
            [split] = run.data.splits(run.stage)
            say(printable(f"Using {run.origin.name}.\n{headline(split, statistics(run.data.dataset(split)))}"))

    on_test_start = on_predict_start = on_validation_start

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        run, data, spec = self.run, self.run.data, self.run.tuning.spec
        if not trainer.is_global_zero:
            return
        stats = {split: statistics(data.dataset(split)) for split in data.splits("fit")}
        stats["train"]["steps_per_epoch"] = data.pace.steps_per_epoch
        if "val" in stats:
            stats["val"]["lower_is_better"] = run.settings.scorer.lower_is_better
        if run.writes:
            write_json(run.folder.statistics, stats)
        groups = [
            [
                group_name(group, place),
                len(group["params"]),
                f"{sum(math.prod(full_shape(item)) for item in group['params']):,}",
            ]
            + [f"{group.get('initial_lr', group['lr']):g}", f"{group.get('weight_decay', 0):g}"]
            for place, group in enumerate(_groups(run))
        ]
        blocks = run.network.blocks
        lines = [
            f"{spec.name} ({spec.config.model_type})",
            f"{trainer.precision} on {trainer.world_size} x {trainer.strategy.root_device.type}; recomputing "
            f"{len(blocks.recomputed)} of {blocks.recomputable} blocks{'; compiling' * bool(blocks.fusion)}",
            *(headline(split, figures) for split, figures in stats.items()),
            f"{data.pace.total_steps:,} steps of {data.global_batch_size} rows, "
            f"{data.pace.steps_per_epoch:,} in an epoch",
            *_notes(run),
            table([["group", "tensors", "parameters", "rate", "decay"], *groups]),
        ]
        say("\n".join(lines))

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, OSError) and exception.errno == errno.ENOSPC and exception.filename is None:
            exception.filename = trainer.default_root_dir  # a logger's write
        if isinstance(exception, torch.OutOfMemoryError) or "can't allocate memory" in str(exception):
            raise UserError(
                "A pack does not fit in the device's memory. Lower data.max_pack_tokens "
                f"(now {self.run.data.max_pack_tokens}) or set model.activation_checkpointing to true. "
                "If one row is too long by itself, lower data.max_pixels or data.video_max_frames; "
                "if the weights are too large, use a sharding trainer.strategy."
            ) from exception


def _groups(run: Run) -> list[dict[str, Any]]:
    optimizer = run.trainer.optimizers[0]
    return [group | {"params": own} for group, own in zip(optimizer.param_groups, run.placement.grouped(), strict=True)]


def _cache_note(run: Run) -> str:
    data, backbone = run.data, run.network.backbone
    columns = data.dataset("train").columns
    _, firsts = np.unique(columns["media_key"], return_index=True)
    tokens = columns["patches"][firsts].sum() / data.frontend.merge**2
    size = 4 if run.trainer.precision == "16-mixed" else base_dtype(run.trainer).itemsize
    needed = tokens * size * len(backbone.mergers) * backbone.feature_width(not run.network.tower.mergers_train) / 1e9
    held = f"{data.feature_cache_gb / needed:.0%}" if needed > data.feature_cache_gb else "all"
    amount = f"about {needed:,.1f}" if needed >= 0.1 else "under 0.1"
    return (
        f"Vision features are cached in {data.cache}. The training media need {amount} GB, and "
        f"data.feature_cache_gb ({data.feature_cache_gb:g}) holds {held} of that."
    )


def _notes(run: Run) -> list[str]:
    trainer, data, spec, notes = run.trainer, run.data, run.tuning.spec, []
    if not data.pace.total_steps:
        notes.append("Nothing will be trained or saved: trainer.max_steps, max_epochs or limit_train_batches is 0.")
    if data.has("val"):
        longest = run.settings.generation.max_new_tokens if run.settings.scorer.names else data.max_length
        notes += warnings_for("val", data.dataset("val"), data.dataset("train"), longest)
    if trainer.accumulate_grad_batches > data.pace.given_accumulation:
        notes.append(
            f"Raised accumulate_grad_batches to {trainer.accumulate_grad_batches}, so that packs fit "
            f"data.max_pack_tokens ({data.max_pack_tokens})."
        )
    if data.share_prefixes and (advice := sharing_advice(data.train_sampler.splitter.columns, data.train_sampler.plan)):
        notes.append(
            advice if data.shares_prefixes else "This family cannot share prefixes exactly, so each row runs whole."
        )
    if data.transform:
        notes.append("data.transform changes the training pictures in each epoch, so their features are not cached.")
    elif data.caches_features("train") and run.network.tower.is_frozen:
        notes.append(_cache_note(run))
    elif data.feature_cache is True:
        notes.append("The vision tower trains, so its features cannot be cached.")
    if trainer.strategy.root_device.type == "cuda" and trainer.precision == "32-true":
        notes.append("fp32 is slow on a GPU, and has no FlashAttention. Give the Trainer precision='bf16-mixed'.")
    notes += spec.family.notes()
    if spec.family.moe and run.tuning.quantization:
        notes.append("bitsandbytes does not quantize fused experts; they stay at full size.")
    if spec.inherited.base_fingerprint not in ("", spec.fingerprint):
        notes.append(f"{spec.name} differs from the base that the adapter was trained on.")
    return notes

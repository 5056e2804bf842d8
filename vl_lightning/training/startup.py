"""Prints what a run will do, and what to do when it runs out of memory."""

import errno
import math

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from vl_lightning.batching.summary import headline, sharing_advice, statistics, warnings_for
from vl_lightning.console import printable, say, table
from vl_lightning.datamodule import VLDataModule
from vl_lightning.errors import UserError
from vl_lightning.model.memory import full_shape
from vl_lightning.model.network import Network
from vl_lightning.strategies.placement import placement_of
from vl_lightning.training.calibrating import notes_at_start
from vl_lightning.training.loop_state import stage_of
from vl_lightning.training.output import Output
from vl_lightning.training.precision import base_dtype
from vl_lightning.training.settings import Settings
from vl_lightning.training.skips import Skips
from vl_lightning.training.trained import Trained
from vl_lightning.tuning.optim import group_name


class Startup(Callback):
    def __init__(self, settings: Settings, data: VLDataModule, trained: Trained, skips: Skips, output: Output) -> None:
        self._settings = settings
        self._data = data
        self._trained = trained
        self._skips = skips
        self._output = output

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._skips.announce()
            [split] = self._data.splits(stage_of(trainer))
            rows = headline(split, statistics(self._data.dataset(split)))
            say(printable(f"Using {self._trained.origin.name}.\n{rows}"))

    on_test_start = on_predict_start = on_validation_start

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        self._skips.announce()
        data = self._data
        spec = data.needs.tuning.spec
        network = self._trained.network
        stats = {split: statistics(data.dataset(split)) for split in data.splits("fit")}
        stats["train"]["steps_per_epoch"] = data.pace.steps_per_epoch
        if "val" in stats:
            stats["val"]["lower_is_better"] = self._settings.scorer.lower_is_better
        if self._output.writes:
            self._output.folder.record.write_json(self._output.folder.statistics, stats)
        blocks = network.blocks
        compiling = "; compiling" if blocks.fusion else ""
        lines = [
            f"{spec.name} ({spec.config.model_type})",
            f"{trainer.precision} on {trainer.world_size} x {trainer.strategy.root_device.type}; recomputing "
            f"{len(blocks.recomputed)} of {blocks.recomputable} blocks{compiling}",
            *(headline(split, figures) for split, figures in stats.items()),
            f"{data.pace.total_steps:,} steps of {data.global_batch_size} rows, "
            f"{data.pace.steps_per_epoch:,} in an epoch",
            *_notes(trainer, data, network),
            table([["group", "tensors", "parameters", "rate", "decay"], *_group_lines(trainer)]),
        ]
        say("\n".join(lines))

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, OSError) and exception.errno == errno.ENOSPC and exception.filename is None:
            exception.filename = trainer.default_root_dir  # a logger's write
        if isinstance(exception, torch.OutOfMemoryError) or "can't allocate memory" in str(exception):
            raise UserError(
                "A pack does not fit in the device's memory. Lower data.max_pack_tokens "
                f"(now {self._data.max_pack_tokens}) or set model.activation_checkpointing to true. "
                "If one row is too long by itself, lower data.max_pixels or data.video_max_frames; "
                "if the weights are too large, use a sharding trainer.strategy."
            ) from exception


def _group_lines(trainer: Trainer) -> list[list[object]]:
    members = placement_of(trainer.strategy).grouped()
    lines: list[list[object]] = []
    for place, (group, parameters) in enumerate(zip(trainer.optimizers[0].param_groups, members, strict=True)):
        values = sum(math.prod(full_shape(parameter)) for parameter in parameters)
        rate = group.get("initial_lr", group["lr"])
        decay = group.get("weight_decay", 0)
        lines.append([group_name(group, place), len(parameters), f"{values:,}", f"{rate:g}", f"{decay:g}"])
    return lines


def _cache_note(trainer: Trainer, data: VLDataModule, network: Network) -> str:
    backbone = network.backbone
    columns = data.dataset("train").columns
    _, firsts = np.unique(columns["media_key"], return_index=True)
    tokens = columns["patches"][firsts].sum() / data.frontend.merge**2
    size = 4 if trainer.precision == "16-mixed" else base_dtype(trainer).itemsize
    needed = tokens * size * len(backbone.mergers) * backbone.feature_width(not network.tower.mergers_train) / 1e9
    held = f"{data.feature_cache_gb / needed:.0%}" if needed > data.feature_cache_gb else "all"
    amount = f"about {needed:,.1f}" if needed >= 0.1 else "under 0.1"
    return (
        f"Vision features are cached in {data.cache}. The training media need {amount} GB, and "
        f"data.feature_cache_gb ({data.feature_cache_gb:g}) holds {held} of that."
    )


def _notes(trainer: Trainer, data: VLDataModule, network: Network) -> list[str]:
    spec = data.needs.tuning.spec
    notes = list(data.advice)
    lora = data.needs.tuning.targets.lora or {}
    if lora.get("lora_dropout") and not data.needs.objective.uses_dropout:
        notes.append("LoRA's dropout is off, since this objective compares passes of the model with each other.")
    if not data.pace.total_steps:
        notes.append("Nothing will be trained or saved: trainer.max_steps, max_epochs or limit_train_batches is 0.")
    if data.has("val"):
        longest = data.generation.longest if "val" in data.needs.generates else data.max_length
        notes += warnings_for("val", data.dataset("val"), data.dataset("train"), longest)
        notes += notes_at_start(data)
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
    elif data.caches_features("train") and network.tower.is_frozen:
        notes.append(_cache_note(trainer, data, network))
    elif data.feature_cache is True:
        notes.append("The vision tower trains, so its features cannot be cached.")
    if trainer.strategy.root_device.type == "cuda" and trainer.precision == "32-true":
        notes.append("fp32 is slow on a GPU, and has no FlashAttention. Give the Trainer precision='bf16-mixed'.")
    notes += spec.family.notes()
    if spec.family.moe and data.needs.tuning.quantization:
        notes.append("bitsandbytes does not quantize fused experts; they stay at full size.")
    if not spec.has_trained_base:
        notes.append(f"{spec.name} differs from the base that the adapter was trained on.")
    return notes

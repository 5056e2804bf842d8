"""At the start of training: chooses the recomputation, and prints what the run will do."""

import errno
import math

import torch
from lightning.pytorch import LightningModule, Trainer

from vl_lightning.batching.summary import headline, sharing_advice, statistics, warnings_for
from vl_lightning.console import printable, say, table
from vl_lightning.errors import UserError
from vl_lightning.files import write_json
from vl_lightning.model import memory
from vl_lightning.model.network import full_shape
from vl_lightning.strategies.placement import from_every_rank
from vl_lightning.training.preflight import base_dtype
from vl_lightning.training.run import Run, RunCallback
from vl_lightning.tuning.optim import parameter_groups


class Startup(RunCallback):
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self.run
        if run.stage != "fit":
            [split] = run.data.splits(run.stage)
            say(printable(f"Using {run.origin.name}.\n{headline(split, statistics(run.data.dataset(split)))}"))

    on_test_start = on_predict_start = on_validation_start

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        module.train()
        run, data, spec = self.run, self.run.data, self.run.tuning.spec
        blocks, wanted = len(memory.recomputable_blocks(run.network)), run.settings.activation_checkpointing
        count = _blocks_to_recompute(run) if wanted == "auto" else blocks * wanted
        memory.recompute_first(run.network, count)
        if not trainer.is_global_zero:
            return
        stats = {split: statistics(data.dataset(split)) for split in data.splits("fit")}
        stats["train"]["steps_per_epoch"] = data.pace.steps_per_epoch
        if "val" in stats:
            stats["val"]["lower_is_better"] = run.settings.scorer.lower_is_better
        if run.writes:
            write_json(run.folder.statistics, stats)
        groups = [
            [group["name"], len(group["params"]), f"{sum(math.prod(full_shape(item)) for item in group['params']):,}"]
            + [f"{group['lr']:g}", f"{group['weight_decay']:g}"]
            for group in parameter_groups(run.network, run.settings.optimizer)
        ]
        lines = [
            f"{spec.name} ({spec.config.model_type})",
            f"{trainer.precision} on {trainer.world_size} x "
            f"{trainer.strategy.root_device.type}; recomputing {count} of {blocks} blocks",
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


def _blocks_to_recompute(run: Run) -> int:
    trainer, data, columns = run.trainer, run.data, run.data.dataset("train").columns
    longest = int(columns["tokens"].max())
    rows_in_a_pack = math.ceil(data.global_batch_size / (trainer.world_size * trainer.accumulate_grad_batches))
    tokens = max(longest, min(data.max_pack_tokens, (rows_in_a_pack + 1) * longest))
    patches = int(tokens * (columns["patches"] / columns["tokens"]).max())
    free = min(from_every_rank(memory.free_bytes(trainer.strategy.root_device, trainer.num_devices)))
    shards = trainer.world_size if run.placement.shards_optimizer else 1
    return memory.blocks_to_recompute(run.network, tokens, patches, base_dtype(trainer).itemsize, shards, free)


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
    if data.share_prefixes and (advice := sharing_advice(data.dataset("train"), data.train_sampler.plan)):
        notes.append(
            advice if data.shares_prefixes else "This family cannot share prefixes exactly, so each row runs whole."
        )
    if data.transform:
        notes.append("data.transform changes the training pictures in each epoch, so their features are not cached.")
    elif data.caches_features("train") and run.network.tower.is_frozen:
        notes.append(f"Vision features are cached in {data.cache}, up to {data.feature_cache_gb:g} GB.")
    elif data.feature_cache is True:
        notes.append("The vision tower trains, so its features cannot be cached.")
    notes += spec.family.notes()
    if spec.family.moe and run.tuning.quantization:
        notes.append("bitsandbytes does not quantize fused experts; they stay at full size.")
    if spec.inherited.base_fingerprint not in ("", spec.fingerprint):
        notes.append(f"{spec.name} differs from the base that the adapter was trained on.")
    return notes

"""The memory that a run will need on each device, from its config and its data alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from vl_lightning.console import table
from vl_lightning.datamodule import VLDataModule
from vl_lightning.model import memory
from vl_lightning.options import Optimizer
from vl_lightning.training.settings import Settings
from vl_lightning.tuning.loading import skeleton
from vl_lightning.tuning.plan import Tuning

_RUNTIME = 1.5e9  # CUDA's context, and the workspace of its libraries
_QUANTIZED_BYTES = {"nf4": 0.55, "int8": 1.05}


def heaviest_pack(data: VLDataModule, packs_in_a_step: int) -> tuple[int, int]:
    """Its tokens and patches."""
    columns = data.dataset("train").columns
    to_sample = data.needs.to_sample("train")
    costliest = int(data.planned_rows("train")["tokens"].max())
    longest = int(columns["tokens"].max()) + to_sample if to_sample else costliest
    if data.needs.embeds:  # a row's documents are spread over packs
        longest = int(columns["longest"].max())
    rows = math.ceil(data.global_batch_size / packs_in_a_step) + 1
    tokens = max(longest, min(data.max_pack_tokens, rows * costliest))
    unshared = columns["tokens"] + columns["other_tokens"] - columns["other_shared"]
    return tokens, int(tokens * (columns["patches"] / unshared).max())


def update_bytes(optimizer: Optimizer) -> int:
    """For each value that trains: its gradient, and the optimizer's state."""
    moments = {"sgd": 4 if optimizer.momentum else 0, "adamw_8bit": 2}
    return 4 + moments.get(optimizer.name, 8)


@dataclass
class Estimate:
    """In bytes."""

    weights: float
    training_state: float
    """Gradients, the optimizer's state and a reference's weights."""
    activations: memory.Activations
    sampling: float
    recomputation: bool | str
    tokens: int
    with_tokens: Callable[[int], memory.Activations]
    """For a pack of another size."""

    def total(self, recomputed: int) -> float:
        return _RUNTIME + self.weights + self.training_state + max(self.activations.total(recomputed), self.sampling)

    def describe(self, size: float | None) -> tuple[str, bool]:
        """The lines for `check`, and whether the run fits in a device of that size."""
        blocks = len(self.activations.blocks)
        parts = {
            "weights": self.weights,
            "gradients and optimizer": self.training_state,
            f"a pack of {self.tokens:,} tokens": self.activations.total(0),
            "  with all blocks recomputed": self.activations.total(blocks),
            **({"sampling": self.sampling} if self.sampling else {}),
            "in all, with none recomputed": self.total(0),
            "in all, with all recomputed": self.total(blocks),
        }
        lines = table([[name, f"{value / 1e9:.1f} GB"] for name, value in parts.items()])
        if size is None:
            return f"{lines}\nGive --device_memory_gb to learn whether that fits.", True
        allowed = {True: [blocks], False: [0]}.get(self.recomputation, range(blocks + 1))  # type: ignore[arg-type]
        count = next((count for count in allowed if self.total(count) <= size), None)
        if count is not None:
            return f"{lines}\nIt fits in {size / 1e9:g} GB, with {count} of {blocks} blocks recomputed.", True
        return f"{lines}\nIt does not fit in {size / 1e9:g} GB. {self._remedy(size)}", False

    def _remedy(self, size: float) -> str:
        least = self.total(len(self.activations.blocks))
        if least <= size:
            return "Set model.activation_checkpointing to auto."
        fixed = _RUNTIME + self.weights + self.training_state
        for tokens in range(self.tokens // 256 * 256, 255, -256):
            if fixed + self.with_tokens(tokens).total(len(self.activations.blocks)) <= size:
                return (
                    f"Lower data.max_pack_tokens to {tokens}, and for rows longer than that, data.max_pixels or "
                    "data.video_max_frames."
                )
        smaller = "LoRA in place of full tuning" if self.training_state > self.weights else "model.quantization nf4"
        return f"Use trainer.strategy deepspeed_stage_3 or fsdp on more devices, or {smaller}."


def estimate(
    tuning: Tuning, settings: Settings, data: VLDataModule, dtype: torch.dtype, devices: int, stage: int, offload: bool
) -> Estimate:
    """`stage` is ZeRO's: 0 shards nothing, 1 and 2 the optimizer, 3 the weights too, as FSDP does."""
    model = skeleton(tuning.spec, dtype)
    tuning.targets.apply(model)
    backbone = tuning.spec.family.backbone(model)
    size = dtype.itemsize
    frozen, trained = (memory.count_values(model, trained) for trained in (False, True))
    weights: float = size * frozen + (size if stage else 4) * trained
    if kind := tuning.quantization or tuning.spec.stored_quantization:
        linears = [module for module in backbone.language.layers.modules() if isinstance(module, torch.nn.Linear)]
        weights -= (size - _QUANTIZED_BYTES[kind]) * sum(memory.count_values(layer, trained=False) for layer in linears)
    state: float = trained * update_bytes(settings.optimizer)
    if settings.objective.uses_reference:
        state += 4 * trained
    if stage and offload:
        state = 0
    elif stage:
        state = (state + 4 * trained) / devices  # with the fp32 masters
        if stage == 1:
            state += 4 * trained  # whole gradients
    if stage == 3:
        layer = backbone.language.layers[0]
        gathered = [layer, layer, backbone.language.embed_tokens, model.lm_head]
        parameters = [item for part in gathered for item in part.parameters()]
        at_work = sum(item.numel() * (size + 4 if item.requires_grad else size) for item in parameters)
        weights = at_work + (0 if offload else weights / devices)
    tokens, patches = heaviest_pack(data, devices)
    steps = data.needs.to_sample("train")  # at the least, the samples of one pack are drawn together
    sampling = memory.sampling_bytes(backbone, tokens, tokens // steps, steps, size) if steps else 0

    def with_tokens(count: int) -> memory.Activations:
        return memory.activations(backbone, count, patches * count // tokens, size, tuning.is_quantized)

    return Estimate(
        weights, state, with_tokens(tokens), sampling, settings.activation_checkpointing, tokens, with_tokens
    )

"""The memory that a run will need on each device, from its config and its data alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from vl_lightning.console import table
from vl_lightning.datamodule import VLDataModule
from vl_lightning.families.backbone import Backbone
from vl_lightning.model import memory
from vl_lightning.options import Optimizer
from vl_lightning.training.settings import Settings
from vl_lightning.tuning.loading import skeleton
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.teacher_plan import TeacherPlan

_RUNTIME = 1.5e9  # CUDA's context, and the workspace of its libraries
_QUANTIZED_BYTES = {"nf4": 0.55, "int8": 1.05}


def heaviest_pack(data: VLDataModule, packs_in_a_step: int) -> tuple[int, int]:
    """Its tokens and patches."""
    columns = data.dataset("train").columns
    to_sample = data.most_added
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
    teacher: float = 0
    """The weights that it does not share with the student."""
    teachers_pass: float = 0

    @property
    def _fixed(self) -> float:
        return _RUNTIME + self.weights + self.training_state + self.teacher

    def total(self, recomputed: int) -> float:
        return self._fixed + max(self.activations.total(recomputed), self.sampling, self.teachers_pass)

    def describe(self, size: float | None) -> tuple[str, bool]:
        """The lines for `check`, and whether the run fits in a device of that size."""
        blocks = len(self.activations.blocks)
        optional = {"sampling": self.sampling, "the teacher's weights": self.teacher, "its pass": self.teachers_pass}
        parts = {
            "weights": self.weights,
            "gradients and optimizer": self.training_state,
            f"a pack of {self.tokens:,} tokens": self.activations.total(0),
            "  with all blocks recomputed": self.activations.total(blocks),
            **{name: value for name, value in optional.items() if value},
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
        for tokens in range(self.tokens // 256 * 256, 255, -256):
            if self._fixed + self.with_tokens(tokens).total(len(self.activations.blocks)) <= size:
                return (
                    f"Lower data.max_pack_tokens to {tokens}, and for rows longer than that, data.max_pixels or "
                    "data.video_max_frames."
                )
        smaller = "LoRA in place of full tuning" if self.training_state > self.weights else "model.quantization nf4"
        if self.teacher > max(self.weights, self.training_state):
            smaller = "model.objective.teacher_quantization nf4"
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
    weights -= _saved_by_quantizing(backbone, tuning.quantization or tuning.spec.stored_quantization, size)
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
        weights = _gathered_bytes(backbone, size) + (0 if offload else weights / devices)
    tokens, patches = heaviest_pack(data, devices)
    steps = data.needs.to_sample("train")  # at the least, the samples of one pack are drawn together
    sampling = memory.sampling_bytes(backbone, tokens, tokens // steps, steps, size) if steps else 0

    def with_tokens(count: int) -> memory.Activations:
        return memory.activations(backbone, count, patches * count // tokens, size, tuning.is_quantized)

    recomputation = settings.activation_checkpointing
    needed = Estimate(weights, state, with_tokens(tokens), sampling, recomputation, tokens, with_tokens)
    if plan := data.needs.teacher:
        of_teacher = plan.spec.family.backbone(skeleton(plan.spec, dtype))
        needed.teacher = _teachers_bytes(plan, of_teacher, backbone, size)
        if stage == 3:
            needed.teacher = _gathered_bytes(of_teacher, size) + (0 if offload else needed.teacher / devices)
        needed.teachers_pass = _teachers_pass(data, of_teacher, tokens, size)
    return needed


def _saved_by_quantizing(backbone: Backbone, kind: str | None, size: int) -> float:
    if not kind:
        return 0
    linears = [module for module in backbone.language.layers.modules() if isinstance(module, torch.nn.Linear)]
    return (size - _QUANTIZED_BYTES[kind]) * sum(memory.count_values(layer, trained=False) for layer in linears)


def _gathered_bytes(backbone: Backbone, size: int) -> int:
    """What a rank holds whole at one time of weights that are sharded."""
    layer = backbone.language.layers[0]
    gathered = [layer, layer, backbone.language.embed_tokens, backbone.model.lm_head]
    parameters = [item for part in gathered for item in part.parameters()]
    return sum(item.numel() * (size + 4 if item.requires_grad else size) for item in parameters)


def _teachers_bytes(plan: TeacherPlan, teacher: Backbone, student: Backbone, size: int) -> float:
    adapter = plan.spec.adapter
    of_adapter = size * sum(tensor.numel() for tensor in adapter.tensors().values()) if adapter else 0
    if plan.shares_base:
        changed = [
            item for name, item in student.model.named_parameters() if item.requires_grad and "lora_" not in name
        ]
        return of_adapter + size * sum(item.numel() for item in changed)
    saved = _saved_by_quantizing(teacher, plan.quantization or plan.spec.stored_quantization, size)
    return of_adapter + size * memory.count_values(teacher.model, trained=False) - saved


def _teachers_pass(data: VLDataModule, teacher: Backbone, tokens: int, size: int) -> int:
    """It keeps nothing for backward. The longest row tells how much more it reads than the student's `tokens`."""
    rows = data.dataset("train")
    sample = rows.sample(int(rows.columns["tokens"].argmax()))
    assert sample.for_teacher is not None
    longest = len(sample.for_teacher.input_ids)
    count = max(longest, min(data.max_pack_tokens, tokens * longest // len(sample.input_ids)))
    patches = sum(math.prod(item.grid) for item in sample.for_teacher.media) * count // longest
    return memory.activations(teacher, count, patches, size, quantized=False).beside

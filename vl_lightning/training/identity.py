"""What a checkpoint says of its run: what must stay the same, what may change, and how the weights were trained."""

import json
import uuid
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer

from vl_lightning.checkpoint.weights import StoredWeights, Weights
from vl_lightning.configured import described
from vl_lightning.data.layouts.reader import TEXT_AS_CAPTION
from vl_lightning.datamodule import VLDataModule
from vl_lightning.files import digest
from vl_lightning.options import Generation
from vl_lightning.run_folder import RunFolder
from vl_lightning.training.settings import Settings
from vl_lightning.tuning.adapter import Adapter, Description


def run_identity(trainer: Trainer, settings: Settings, data: VLDataModule, steps_per_epoch: int) -> dict[str, Any]:
    """What must stay the same for a run to resume. The keys are part of the checkpoint's format."""
    tuning = data.needs.tuning
    objective = described(settings.objective, "model.objective")
    for name in settings.objective.places:
        objective["init_args"].pop(name, None)
    of_training = {
        "model.objective": objective,
        "model.optimizer.name": settings.optimizer.name,
        "steps in an epoch": steps_per_epoch,
    }
    if data.needs.teacher:
        of_training["the teacher's weights (model.objective.teacher)"] = data.needs.teacher.identity()
    if tuning.spec.random_weights:  # ZeRO-3 builds the model sharded, and so draws other weights
        is_zero_3 = getattr(trainer.strategy, "zero_stage_3", False)
        of_training["the random base (drawn anew under ZeRO-3; see trainer.strategy)"] = is_zero_3
    return tuning.identity() | data.identity() | of_training


def adjustable_settings(trainer: Trainer, settings: Settings, data: VLDataModule) -> dict[str, Any]:
    """Those that change what is learned and may change on a resume, as JSON values."""
    names = ("precision", "gradient_clip_val", "max_steps", "max_epochs")
    sections = {
        "model": settings.stored(_generation(settings, data)),
        "data": {"on_error": data.on_error, "transform": data.transform and data.transform.name},
        "trainer": {name: getattr(trainer, name) for name in names},
    }
    return json.loads(json.dumps(sections, default=str))


def scored_on(settings: Settings, data: VLDataModule) -> str:
    """Validation scores can be compared while this stays the same."""
    rows = data.dataset("val") if data.has("val") else None
    generation = _generation(settings, data).stored() if "val" in data.needs.generates else None
    return digest(rows and (rows.fingerprint, rows.media_fingerprint), generation)


def _generation(settings: Settings, data: VLDataModule) -> Generation:
    """Without the stop texts that come from the objective, which cannot change within a run."""
    return replace(data.generation, stop=settings.generation.get("stop", []))


def describe_run(
    folder: RunFolder, settings: Settings, data: VLDataModule, start: Weights, so_far: Description | None
) -> Description:
    """`so_far` is the description of a run that goes on. Steps and scores are added with each save."""
    stored = settings.stored(data.generation) | {"global_batch_size": data.global_batch_size}
    if settings.objective.uses_reference:
        stored["uses_reference"] = True
    if data.needs.embeds:
        stored["embeds"] = True
    if data.needs.is_agent:
        stored["max_length"] = data.max_length
    if data.needs.knows_captions or TEXT_AS_CAPTION in data.dataset("train").notes:
        stored["text_is_caption"] = True
    description = replace(data.needs.tuning.description(folder, stored), templates=data.templates, rows=data.kept_rows)
    if so_far and so_far.run:
        return replace(description, run=so_far.run, parent=so_far.parent)
    return replace(description, run=uuid.uuid4().hex[:12], parent=_as_parent(start))


def _as_parent(weights: Weights) -> dict[str, Any]:
    if not isinstance(weights, StoredWeights):
        return weights.identity() if weights.hash else {}
    if not (weights.hash or weights.step):
        return {}
    return {"folder": str(weights.folder), "is_base": not Adapter.is_at(weights.folder)} | weights.identity()

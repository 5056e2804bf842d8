"""What a module asks of its data. Where the user has left a setting open, it is as the weights were trained."""

from pathlib import Path

from vl_lightning.checkpoint.format import read_state
from vl_lightning.checkpoint.weights import StoredWeights, weights_in
from vl_lightning.data_needs import DataNeeds
from vl_lightning.earlier_rows import EarlierRows
from vl_lightning.options import generation_over
from vl_lightning.templates import Templates
from vl_lightning.training.settings import Settings
from vl_lightning.training.trained import Trained
from vl_lightning.tuning.adapter import Description, description_in
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.teacher_plan import TeacherPlan


def checkpoint_description(folder: Path) -> Description:
    read_state(folder)  # names what is wrong with it
    return description_in(folder)


def data_needs(
    settings: Settings, tuning: Tuning, teacher: TeacherPlan | None, trained: Trained, is_fit: bool, so_far: Path | bool
) -> DataNeeds:
    """`so_far` is the checkpoint that is about to load, or whether a fit goes on from the weights as they are."""
    learned = trained.description
    weights = trained.origin
    if isinstance(so_far, Path):
        learned = checkpoint_description(so_far)
        weights = weights_in(so_far.resolve())
    folder = weights.folder if isinstance(weights, StoredWeights) else None
    earlier = EarlierRows(
        learned.rows, weights.run, folder, resumes=is_fit and bool(so_far), starts_anew=is_fit and not so_far
    )
    # A resume must be told its pixel limits again, so that a change to them shows.
    preprocessing = (trained.description if is_fit else learned).preprocessing
    token_loss = settings.token_loss_weight > 0
    rollouts = settings.objective.rollouts
    validated_with = {} if is_fit else learned.settings.get("generation", {})
    generation = generation_over(validated_with, settings.generation, "The adapter's generation")
    if rollouts:
        generation = generation.or_stop(rollouts.stop)
    generates = {"val", "test"} if settings.scorer.names or rollouts else set()
    embeds = settings.objective.takes == "matches" or not is_fit and learned.settings.get("embeds", False)
    if token_loss and learned.settings.get("token_loss_weight", 1) > 0 and not embeds:
        generates.add("predict")
        if generation.schema is not None:  # json_f1 tells which answers are right, and so calibrates them
            generates |= {"val", "test"}
    return DataNeeds(
        tuning,
        preprocessing,
        token_loss,
        generation,
        frozenset(generates),
        learned.settings.get("text_is_caption", False),
        Templates() if is_fit else Templates.common_to(learned.templates),
        earlier,
        settings.objective,
        teacher,
        embeds=embeds,
    )

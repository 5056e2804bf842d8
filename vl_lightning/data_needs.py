"""What a module hands to its data module. Nothing goes the other way but batches."""

from dataclasses import dataclass
from typing import Any

from vl_lightning.earlier_rows import EarlierRows
from vl_lightning.objectives import Objective
from vl_lightning.options import Generation
from vl_lightning.templates import Templates
from vl_lightning.tuning.plan import Tuning


@dataclass(frozen=True)
class DataNeeds:
    """What the data depend on in a model. None of it holds weights."""

    tuning: Tuning
    preprocessing: dict[str, Any]
    """That of the weights, for what the data module leaves open."""
    token_loss: bool
    generation: Generation
    generates: frozenset[str]
    """The splits whose answers are generated."""
    knows_captions: bool
    """The model has learned a record's `text` as the answer."""
    templates: Templates
    """Those that the weights were validated with, for sources that set none."""
    earlier: EarlierRows
    objective: Objective

    def to_sample(self, split: str) -> int:
        """The tokens that rolling out may add to a row."""
        rollouts = self.objective.rollouts
        return rollouts.max_new_tokens if rollouts and split != "predict" else 0

    @property
    def copies(self) -> int:
        """The samples that a training row is rolled out to."""
        return self.objective.rollouts.generations if self.objective.rollouts else 1

    @property
    def updates(self) -> int:
        """The steps in a row that have the same rows."""
        return self.objective.rollouts.updates if self.objective.rollouts else 1

    def sends_samples(self, split: str) -> bool:
        """Whether batches bring their samples, and not only their packs."""
        return split != "predict" and (self.objective.prepares or self.objective.rollouts is not None)

    def sends_pngs(self, split: str) -> bool:
        """Whether those samples bring their pictures, for an engine."""
        rollouts = self.objective.rollouts
        return bool(split == "train" and rollouts and rollouts.engine and rollouts.engine.takes_pictures)

    def goes_by_steps(self, split: str) -> bool:
        """Whether the objective sees all packs of a step before the first runs."""
        return self.sends_samples(split) and (split == "train" or self.objective.rollouts is None)

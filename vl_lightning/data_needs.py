"""What a module hands to its data module. Nothing goes the other way but batches."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vl_lightning.batching.summary import problem_list
from vl_lightning.data.dataset import Dataset
from vl_lightning.data.encoding import ChatSource, Encoder
from vl_lightning.data.item_encoding import ItemEncoder
from vl_lightning.data.teacher_view import TaughtEncoder
from vl_lightning.earlier_rows import EarlierRows
from vl_lightning.errors import UserError, require
from vl_lightning.model.attention import require_within_window
from vl_lightning.objectives import Contrastive, Objective
from vl_lightning.options import Generation
from vl_lightning.templates import Templates
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.teacher_plan import TeacherPlan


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
    teacher: TeacherPlan | None = None
    embeds: bool = False
    """The rows are queries and documents, by the objective or else as the weights were trained."""

    def encoder(self, tuning: Tuning) -> Encoder:
        """`tuning` has the pixel limits to use."""
        thinking = self.generation.thinking
        arguments = (tuning.processor(), tuning.spec.frontend, tuning.heads, self.token_loss, self.objective, thinking)
        if self.teacher is None:
            kind = ItemEncoder if self.embeds else Encoder
            return kind(*arguments, preprocessing=tuning.preprocessing)
        view = self.teacher.view(tuning, self.objective.takes, thinking)
        return TaughtEncoder(view, *arguments, preprocessing=tuning.preprocessing)

    def advice(self, train: Dataset, rows_in_step: int) -> list[str]:
        of_teacher = [self.teacher.introduction(train.sample(0), train.where(0))] if self.teacher else []
        return of_teacher + self.objective.review(train.notes, rows_in_step)

    def to_sample(self, split: str) -> int:
        """The tokens that rolling out may add to a row; for an agent, in its first turn."""
        rollouts = self.objective.rollouts
        return rollouts.max_new_tokens if rollouts and (split != "predict" or self.is_agent) else 0

    @property
    def is_agent(self) -> bool:
        """Its episodes may grow to `data.max_length`, and its predictions are episodes too."""
        return bool(self.objective.rollouts and self.objective.rollouts.agent)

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
        return bool(self.to_sample(split)) or split != "predict" and self.objective.prepares

    def sends_pngs(self, split: str) -> bool:
        """Whether those samples bring their pictures, for an engine."""
        rollouts = self.objective.rollouts
        return bool(split == "train" and rollouts and rollouts.engine and rollouts.engine.takes_pictures)

    def goes_by_steps(self, split: str) -> bool:
        """Whether the objective sees all packs of a step before the first runs."""
        return self.sends_samples(split) and (split == "train" or self.objective.rollouts is None)

    @property
    def reads_records(self) -> bool:
        """Whether the objective needs more of a row than its tokens."""
        return self.objective.takes != "answers" or bool(self.objective.columns or self.teacher)

    def require_usable(self, split: str, dataset: Dataset, skips_bad_rows: bool, is_augmented: bool) -> None:
        if self.embeds and split != "predict":
            self._require_embedding()
        skips = skips_bad_rows or self.earlier.skips(dataset)
        if dataset.problems and not (skips and len(dataset)):
            remedy = "Fix them, or set data.on_error to skip." if len(dataset) else "No row is usable."
            if self.teacher and any(problem.kind == "nothing to learn" for problem in dataset.problems.values()):
                remedy += " To distill without answers, set model.objective.on_policy to true."
            listed = problem_list(dataset.problems.values(), most=5)
            raise UserError(f"data.{split} has {len(dataset.problems):,} bad row(s).\n{listed}\n{remedy}")
        require(len(dataset), f"data.{split} has no rows. Check its path and split.")
        if not all(isinstance(file.source, ChatSource) for file in dataset.files):
            other = f"data.{split} has synthetic or preset rows"
            require(split not in self.generates, f"Answers can be generated only for chats, and {other}.")
            require(self.token_loss, f"model.token_loss_weight is 0, and {other}, with no head targets.")
            require(split != "train" or not is_augmented, f"data.transform needs pictures, and {other}.")
            require(not self.reads_records, f"model.objective needs chats, and {other}.")
        longest = int(dataset.columns["longest"].max()) + self.to_sample(split)
        require_within_window(self.tuning.spec.config, longest, f"A row of data.{split}")
        if split == "train":
            self._require_lessons(dataset)

    def _require_embedding(self) -> None:
        objective = self.objective
        require(objective.takes == "matches", "These weights embed. To score them, set model.objective to Contrastive.")
        require(not self.generates, "An embedding model writes no answers for model.metrics to score. Remove them.")
        require(not self.tuning.heads, "An embedding model has no task heads. Remove model.heads, or use another base.")
        width = self.tuning.spec.config.text_config.hidden_size
        sizes = objective.sizes if isinstance(objective, Contrastive) else []
        require(max(sizes, default=0) <= width, f"model.objective: sizes must be at most the model's width, {width}.")

    def _require_lessons(self, dataset: Dataset) -> None:
        if self.objective.takes == "pairs" and not dataset.columns["others"].all():
            raise UserError(
                f"{dataset.where(int(dataset.columns['others'].argmin()))} has no rejected answer, and model.objective "
                "takes pairs. Name its keys, as in `columns: {chosen: better, rejected: worse}`, or remove the row."
            )
        for place, name in enumerate(self.tuning.heads):
            unused = ", ".join(sorted(set().union(*dataset.unused.values()))[:20]) or "none"
            has_target = (dataset.columns["targets"] >> np.uint64(place) & 1).any()
            require(
                name in self.tuning.spec.inherited.heads or has_target,
                f"The head {name!r} finds no target in data.train. Check its `field`; the keys that nothing reads "
                f"are: {unused}.",
            )

"""An objective is a loss: it turns what the model gives for a pack into terms, which feed the gradient and the log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import Tensor

from vl_lightning.configured import Configured
from vl_lightning.data.row import Row, Takes
from vl_lightning.data.sample import Sample
from vl_lightning.model.log_probs import Logits
from vl_lightning.objectives.teacher import Teacher
from vl_lightning.pack import Batch, Pack, StepTotals
from vl_lightning.rollouts import Rollouts

Value = TypeVar("Value")


@dataclass
class Term:
    """A mean over a whole step, as one pack's rows contribute to it."""

    sums: Tensor
    """(rows,): what each row of the pack adds to the numerator."""
    counts: Sequence[float]
    """What each row adds to the denominator. Logs divide by those of the rows that they cover."""
    divisor: float
    """The denominator of the whole step, on all ranks. The gradient divides by it."""
    weight: float = 1.0
    """Scales the gradient, and not the logged value. 0 for a figure that is only logged."""
    worst: Tensor | None = None
    """(rows,): the loss of each row's worst part, where a high one casts doubt on its label. It ranks the suspects."""


Terms = dict[str, Term]
"""Each is logged as train/<name> and val/<name>. With none named "loss", that is their weighted sum."""


@dataclass
class Scored:
    """What the model gives for one pack."""

    pack: Pack
    log_probs: Tensor
    """(labels,) in fp32: of each of `pack.label_ids`."""
    correct: Tensor
    """(labels,): 1 where the label is the model's top guess."""
    states: Tensor
    """(labels, hidden): the final states that the labels are predicted from."""
    vectors: Tensor
    """(rows, hidden): the final state of each row's last token."""
    of_logits: Tensor
    """(labels,): what `Objective.of_logits` has made of each label's logits. Empty without one, and in `prepare`."""

    def by_row(self, values: Tensor) -> Tensor:
        """(labels,) -> (rows,): the sum over each row's labels."""
        return values.new_zeros(len(self.pack.rows)).index_add(0, self.pack.label_rows, values)

    def values(self, name: str) -> Tensor:
        """(rows,) for one of the samples' `values`, and (labels,) for one of their `token_values`."""
        return self.pack.extras[name] if self.pack.rows else self.log_probs.new_zeros(0)


class Policy(Protocol):
    """Scores without gradient, for `Objective.prepare`. All ranks must make the same calls.

    The `reference` is the objective's teacher, or without one the weights that the run started from.
    """

    is_training: bool
    state: dict[str, Tensor]
    """Lasts from step to step, for each split apart. That of training is saved, so keep it the same on all ranks."""
    rows: int
    """In the split."""
    rows_change: bool
    """They are augmented, and so differ from epoch to epoch."""

    def scored(self, batches: Sequence[Batch], reference: bool = False) -> list[Scored]: ...

    def log_probs(self, batches: Sequence[Batch], reference: bool = False) -> list[Tensor]:
        """(labels,) for each batch."""

    def logits(self, batches: Sequence[Batch], reference: bool = False) -> list[Logits]:
        """For each batch. `logits[chunk]` computes those of a chunk of its labels, also later in the step."""

    def log_probs_of(self, samples: Sequence[Sample], reference: bool = False) -> list[Tensor]:
        """(labels,) for each of these samples, which need not be the step's own but show its media."""

    def from_every_rank(self, value: Value) -> list[Value]: ...

    def log(self, figures: dict[str, float]) -> None:
        """As train/<name>, for this step."""


class Objective(Configured):
    """Subclass it, and give it as `model.objective`. `__init__` takes settings that JSON can hold."""

    takes: Takes = "answers"
    columns: Sequence[str] = ()
    """The keys of a record that it reads itself. They count as used, and each sample has them."""
    needs_question = True
    """False where something else may write the whole prompt, as an environment does."""
    uses_reference = False
    """Whether `prepare` scores with the weights that the run started from."""
    teacher: Teacher | None = None
    """Another model, which is the reference in their place."""
    places: Sequence[str] = ()
    """The arguments that only say where something lies. A resume may change them."""
    rollouts: Rollouts | None = None
    """Makes its samples from prompts. None: they are the data's own."""

    @property
    def prepares(self) -> bool:
        return type(self).prepare is not Objective.prepare

    @property
    def reads_logits(self) -> bool:
        return type(self).of_logits is not Objective.of_logits

    @property
    def uses_dropout(self) -> bool:
        """LoRA's. It is off where the loss compares the training pass with one that has none."""
        return not self.uses_reference and self.rollouts is None

    def variants(self, row: Row) -> list[Row]:
        """The sequences that a row becomes. They stay in one pack, where they share their prefix."""
        return [row]

    def review(self, notes: Mapping[str, int], rows_in_step: int) -> list[str]:
        """Advice before training, from how many rows have each of `Row.notes`. It may raise UserError."""
        return []

    def learns_from(self, sample: Sample) -> bool:
        """Of those that were rolled out. The others get no pass, and still count in the step's totals."""
        return True

    def prepare(self, batches: list[Batch], policy: Policy) -> None:
        """Looks at this rank's packs of a step before the first runs, and may add to their `extras`."""

    def of_logits(self, logits: Tensor, chunk: slice, pack: Pack) -> Tensor:
        """(chunk, vocabulary) in fp32 -> (chunk,), for this chunk of the pack's labels. `loss` gets them all.

        Each value must follow from its own label's logits, and from nothing else that trains.
        """
        raise NotImplementedError

    def loss(self, scored: Scored, step: StepTotals) -> Terms:
        """A pack may have no rows."""
        raise NotImplementedError

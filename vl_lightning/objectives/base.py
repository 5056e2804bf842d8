"""An objective turns a pack's log-probabilities into terms, which feed both the gradient and the log."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from torch import Tensor

from vl_lightning.configured import Configured
from vl_lightning.data.row import Row, Takes
from vl_lightning.data.sample import Sample
from vl_lightning.options import Generation
from vl_lightning.pack import Batch, Generated, Pack, StepTotals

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


Terms = dict[str, Term]
"""Each is logged as train/<name> and val/<name>. With none named "loss", that is their weighted sum."""


@dataclass
class Scored:
    pack: Pack
    log_probs: Tensor
    """(labels,) in fp32, with gradient: of each of `pack.label_ids`."""
    correct: Tensor
    """(labels,): 1 where the label is the model's top guess."""

    def by_row(self, values: Tensor) -> Tensor:
        """(labels,) -> (rows,): the sum over each row's labels."""
        return values.new_zeros(len(self.pack.rows)).index_add(0, self.pack.label_rows, values)


class Policy(Protocol):
    """The model and the run, as `Objective.prepare` may use them. All ranks must make the same calls."""

    is_training: bool
    rank: int
    step: int
    """The optimizer steps that are done."""
    total_steps: int
    step_in_epoch: int
    seed: int
    state: dict[str, Tensor]
    """Lasts from step to step, for each split apart. That of training is saved, so keep it the same on all ranks."""
    rows: int
    """In the split."""
    rows_change: bool
    """They are augmented, and so differ from epoch to epoch."""
    has_other_losses: bool
    """Those of heads or of the router."""

    def log_probs(self, batches: Sequence[Batch], reference: bool = False) -> list[Tensor]:
        """(labels,) for each batch. The `reference` is the weights that the run started from."""

    def sample(
        self, batches: Sequence[Batch], options: Generation, copies: int, seeds: list[list[int]]
    ) -> list[list[list[Generated]]]:
        """By batch, row and copy. `seeds` has one for each row."""

    def repack(self, batches: Sequence[Batch], groups: Sequence[Sequence[tuple[int, Sample]]]) -> list[list[int]]:
        """Gives the batches new packs of these (row number, sample), whose groups share their prompts.

        Returns, for each row of each new pack, its place among all the samples.
        """

    def from_every_rank(self, value: Value) -> list[Value]: ...

    def where(self, number: int) -> str:
        """A row's file and line."""

    def log(self, figures: dict[str, float]) -> None:
        """As train/<name>, for this step."""

    def show(self, groups: list[dict[str, Any]]) -> None:
        """Keeps a few groups of samples for the report."""


class Objective(Configured):
    """Subclass it, and give it as `model.objective`. `__init__` takes settings that JSON can hold."""

    takes: Takes = "answers"
    uses_reference = False
    """Whether `prepare` asks for the log-probabilities of the weights that the run started from."""
    temperature = 1.0
    """Divides the logits."""
    generations = 1
    max_new_tokens = 0
    """For an objective that takes prompts: how many samples each gets, and the longest."""
    updates = 1
    """Optimizer steps in a row on the same rows."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The keys of a record that it reads itself."""
        return ()

    @property
    def prepares(self) -> bool:
        return type(self).prepare is not Objective.prepare

    def variants(self, row: Row) -> list[Row]:
        """The sequences that a row becomes. They stay in one pack, where they share their prefix."""
        return [row]

    def prepare(self, batches: list[Batch], policy: Policy) -> None:
        """Without gradient, before the first of a step's batches on this rank. It leaves `pack.extras` for `loss`."""

    def loss(self, scored: Scored, step: StepTotals) -> Terms:
        """A pack may have no rows."""
        raise NotImplementedError

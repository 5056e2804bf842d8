"""An objective turns a pack's log-probabilities into terms, which feed both the gradient and the log."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from vl_lightning.configured import Configured
from vl_lightning.pack import Pack, StepTotals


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


class Objective(Configured):
    """Subclass it, and give it as `model.objective`. `__init__` takes settings that JSON can hold."""

    def loss(self, scored: Scored, step: StepTotals) -> Terms:
        """A pack may have no rows."""
        raise NotImplementedError

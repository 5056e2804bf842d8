"""A number, or a fixed count of numbers, for each row."""

import contextlib
import reprlib
from statistics import fmean
from typing import Any

from torch import Tensor, nn

from vl_lightning.data.row import Row
from vl_lightning.errors import RowError, require
from vl_lightning.heads.base import Head, RowStates
from vl_lightning.heads.common import as_list, read_field, read_out

_LIMIT = 1e18  # Its square still fits in fp32.


class Regression(Head):
    """Predicts numbers from the state at the end of the prompt, by mean squared error. Scores: mae, mse.

    Args:
        field: The key of the row that holds its number, or its list of numbers. Values near 1 train best.
        size: How many numbers each row has.
        weight: Scales this head's loss.
    """

    def __init__(self, field: str = "target", size: int = 1, weight: float = 1.0) -> None:
        super().__init__(weight)
        require(size >= 1, f"model.heads: Regression's size is {size}; it must be 1 or more.")
        self.field = field
        self.size = size

    def build(self, hidden_size: int) -> None:
        self.output = nn.Linear(hidden_size, self.size)

    def target(self, row: Row) -> Any:
        value = read_field(row, self.field)
        if value is None:
            return None
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            numbers = [float(item) for item in as_list(value)]
            if len(numbers) == self.size and all(abs(number) < _LIMIT for number in numbers):
                return numbers[0] if self.size == 1 else numbers
        wanted = "one finite number" if self.size == 1 else f"a list of {self.size} finite numbers"
        raise RowError(
            "bad regression target", f"{self.field} is {reprlib.repr(value)}", f"Give {wanted}, below {_LIMIT:g}."
        )

    def loss(self, states: list[RowStates], targets: list[Any]) -> Tensor:
        predicted = read_out(self.output, states)
        return (predicted - predicted.new_tensor(targets).view_as(predicted)).square().mean(1)

    def predict(self, states: list[RowStates]) -> list[Any]:
        return read_out(self.output, states).squeeze(1).tolist()

    def score(self, prediction: Any, target: Any) -> dict[str, float]:
        errors = [guess - true for guess, true in zip(as_list(prediction), as_list(target), strict=True)]
        return {"mae": fmean(map(abs, errors)), "mse": fmean(error * error for error in errors)}

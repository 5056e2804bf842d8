"""The figures that the module's steps leave for the callbacks that log them."""

from dataclasses import dataclass, field

from torch import Tensor

from vl_lightning.training.row_scores import PackResult
from vl_lightning.training.split_scores import SplitScores


@dataclass
class Tally:
    step: int = 0
    """How many steps the weights have been trained for."""
    packs: list[PackResult] = field(default_factory=list)
    """Of the optimizer step in progress."""
    figures: dict[str, float] = field(default_factory=dict)
    """What the objective has logged for that step."""
    logged: dict[str, list[tuple[Tensor | float, int]]] = field(default_factory=dict)
    """What the user has passed to `self.log` since it was last recorded, each value with its rows."""
    rows_in_batch: int = 1
    latest: dict[str, float] = field(default_factory=dict)
    """What the last step logged."""
    scores: dict[str, float] = field(default_factory=dict)
    """Of the last validation or test."""
    evaluation: SplitScores = field(default_factory=SplitScores)
    """Those of them that are ours, with their intervals."""

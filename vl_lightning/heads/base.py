"""What a task head is, and what it gets."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vl_lightning.configured import Configured
from vl_lightning.data.row import Row


@dataclass
class RowStates:
    """One row's final hidden states. None of them has seen the row's last answer."""

    end: Tensor
    """(hidden,): at the end of the prompt, where the answer would begin."""
    tokens: dict[str, Tensor]
    """(hidden,) at each of the head's special tokens."""
    frames: Tensor | None = None
    """(frames, hidden): the mean over each time step of the row's first video. Needs `Head.uses_frames`."""
    times: list[float] | None = None
    """The time of each of `frames`, in seconds."""
    interval: tuple[float, float] | None = None
    """The start and end of the part of the video that was sampled, in seconds."""


class Head(Configured, nn.Module):
    """A task head: subclass it, and name the class in `model.heads`.

    `__init__` takes settings that JSON can hold, and passes `weight` on. Layers are made in `build`.

    Args:
        weight: Scales this head's loss.
    """

    tokens: tuple[str, ...] = ()
    """Special tokens to add and train. Those that a prompt lacks are put at the end of its last user turn."""
    uses_frames: bool = False
    """Whether `RowStates.frames` is needed."""

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight

    def build(self, hidden_size: int) -> None:
        """Make the layers."""
        raise NotImplementedError

    def target(self, row: Row) -> Any:
        """The row's target as plain JSON values, or None if it has none. Raise `RowError` for a bad one.

        Runs in loader workers, on a copy of the head that has no layers.
        """
        raise NotImplementedError

    def loss(self, states: list[RowStates], targets: list[Any]) -> Tensor:
        """(rows,): the loss of each row. Only rows with a target are given, and at least one."""
        raise NotImplementedError

    def predict(self, states: list[RowStates]) -> list[Any]:
        """A prediction for each row, as plain JSON values."""
        raise NotImplementedError

    def score(self, prediction: Any, target: Any) -> dict[str, float]:
        """One row's scores by name. Their means over the rows are logged as val/<head>/<name>."""
        return {}

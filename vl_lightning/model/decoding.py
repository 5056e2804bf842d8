"""What the sampler asks of a decoder, which holds the samples that grow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from vl_lightning.model.history import History
from vl_lightning.pack import Pack


class Prompts(NamedTuple):
    """A pack of prompts, with its media in place."""

    pack: Pack
    embeddings: Tensor
    deeper_features: list[Tensor]
    histories: Sequence[History] = ()
    """For each row, where the pack has only what is new in them."""


@dataclass(eq=False)
class Draft:
    """A sample in the making."""

    row: int
    """Of its prompt, in its pack."""
    copy: int
    """No other draft of its prompt, or of a later turn of that prompt, has the same."""
    uniform: np.ndarray
    """A random number for each token."""
    prompt_ids: list[int]
    """Only where a repetition penalty needs them."""
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    is_done: bool = False
    opening: str = ""
    """What the template has written of the answer, such as <think>."""
    longest: int = 1
    goes_on: bool = False
    """Whether a further turn may follow, for which the decoder is to keep its history."""


class Decoder(Protocol):
    def has_room(self) -> bool:
        """For another pack of prompts."""

    def start(self, prompts: Prompts, drafts: list[Draft]) -> Tensor:
        """Returns the (rows, hidden) final states that the drafts' first tokens follow from."""

    def arrange(self, steps: int) -> list[Draft | None]:
        """Who is in each slot for so many steps. There is at least one slot, and no finished draft."""

    def step(self, ids: Tensor) -> Tensor:
        """Each slot's last token -> (slots, hidden) final states."""

    def claim(self, draft: Draft) -> History | None:
        """Of a finished draft, unless it had to make room. It must go to `start`, or to `release`."""

    def release(self, history: History) -> None: ...

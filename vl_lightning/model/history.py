"""What the device keeps of an episode from one turn to the next, and how a pack of new tokens attends to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vl_lightning.families.passes import Past
from vl_lightning.model.pages import Pool
from vl_lightning.pack import Segment, Visibility, upload


@dataclass(eq=False)
class History:
    """The first tokens of a sequence. The one after them is text, and so has the same position on every axis."""

    pages: list[int] = field(default_factory=list)
    tokens: np.ndarray = field(default_factory=lambda: np.arange(0))
    """Each one's place among the tokens of these pages."""
    whole_pages: int = 0
    """So many of the first are full, and can be shared as they are."""
    position: int = 0
    """Of the next token."""
    states: dict[int, tuple[Tensor, ...]] = field(default_factory=dict)
    """Of recurrent layers: (1, ...) each."""

    def __len__(self) -> int:
        return len(self.tokens)

    def places(self, pool: Pool) -> np.ndarray:
        return pool.token_places(self.pages)[self.tokens]


def past_of(histories: Sequence[History], new: Visibility, pool: Pool) -> Past:
    """`new` is that of a pack with a row for each."""
    device = new.visible.device
    bounds = np.cumsum([0, *map(len, histories)])
    rows = [np.append(np.arange(bounds[row], bounds[row + 1]), bounds[-1] + at) for row, at in enumerate(new.rows())]
    visibility = Visibility(
        [Segment(segment.length, len(history)) for segment, history in zip(new.segments, histories, strict=True)],
        visible=upload(np.concatenate(rows), device),
        own_bounds=new.own_bounds,
        row_bounds=upload(np.cumsum([0, *map(len, rows)]).astype(np.int32), device),
    )
    places = upload(np.concatenate([history.places(pool) for history in histories]), device)
    states = {}
    for layer in histories[0].states:
        by_kind = zip(*(history.states[layer] for history in histories), strict=True)
        states[layer] = tuple(torch.cat(of_rows) for of_rows in by_kind)
    return Past(partial(pool.read, places), visibility, states)

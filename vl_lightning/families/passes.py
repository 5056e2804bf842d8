"""What travels down to a model's layers, beside the hidden states."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from torch import Tensor

from vl_lightning.pack import Pack, Visibility


@dataclass
class PackPass:
    """One pass over a pack. It travels down to every layer as the keyword argument `pack_pass`."""

    pack: Pack
    deeper_features: list[Tensor]
    """(media tokens, hidden) for each level of the features but the first."""
    kept: "Kept | None" = None
    """Given before sampling, for the layers to fill."""
    is_pruned: bool = False
    """Only the final states at `pack.read_positions` are wanted."""
    past: "Past | None" = None
    """Given where each row goes on from earlier tokens. Such rows share no prefix within the pack."""
    derived: dict[str, Any] = field(default_factory=dict)
    """What the first layer has worked out from the pack, for the others."""


@dataclass
class Kept:
    """What the tokens after a prompt need of it, by layer."""

    keys_and_values: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """(L, heads, size) each."""
    states: dict[int, tuple[Tensor, ...]] = field(default_factory=dict)
    """Of recurrent layers: (rows, ...) each."""


@dataclass
class Past:
    """What the rows of a pack go on from."""

    keys_and_values: Callable[[int], Tensor]
    """A layer -> (2, tokens of all rows, heads, size)."""
    visibility: Visibility
    """Over those tokens, followed by the pack's."""
    states: dict[int, tuple[Tensor, ...]]
    """As `Kept.states`."""


Attention = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""(samples, heads, size) queries, keys and values, and the scale -> (samples, heads, size)."""


class TokenPass(Protocol):
    """One further token of each sample. It travels down to every layer as the keyword argument `token_pass`."""

    attentions: dict[int, Attention]
    states: dict[int, tuple[Tensor, ...]]
    """Both by layer. Recurrent layers change theirs in place."""


Stage = TypeVar("Stage", bound=Callable[..., Any])


class Fuse(Protocol):
    def __call__(self, stage: Stage) -> Stage:
        """Compiles a function of a block and of tensors whose first axis may have any length."""


Staged = Callable[..., Tensor]
"""A block's forward pass as (fuse, block, a seed of dropout for each token, the arguments of the stock block)."""

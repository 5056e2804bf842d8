"""What draws tokens: the model that trains, or a server that is kept up with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vl_lightning.configured import Configured
from vl_lightning.data.sample import Sample
from vl_lightning.options import Generation


@dataclass(frozen=True)
class Drawn:
    ids: Sequence[int]
    """Through the end token, or as many as were allowed."""
    log_probs: Sequence[float] = ()
    """Of each id, at the temperature that it was drawn at. With these the log has `sampler_gap`."""
    entropies: Sequence[float] = ()
    """Of what each id was drawn from. With these the log has `entropy`."""


@dataclass(frozen=True)
class Weights:
    """Those that are to be sampled from."""

    step: int
    """The optimizer steps that they have had."""
    save: Callable[[Path], None]
    """Writes them as a PEFT adapter in a new folder. All ranks must call it, and rank 0 writes."""


class Engine(Configured):
    """Subclass it, and give it as GRPO's `engine`. Each rank has its own."""

    async def generate(self, prompt: Sample, options: Generation, seed: int, copy: int) -> Drawn:
        """One answer. The calls of a step run together. `seed` and `copy` must decide its random numbers."""
        raise NotImplementedError

    def update(self, weights: Weights) -> None:
        """Called on all ranks, before each step that samples."""
        raise NotImplementedError

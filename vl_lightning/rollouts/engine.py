"""What draws tokens: the model that trains, or a server that is kept up with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

from vl_lightning.configured import Configured
from vl_lightning.data.dataset import Dataset
from vl_lightning.data.encoding import Encoder
from vl_lightning.data.sample import Sample
from vl_lightning.errors import StopWithCheckpoint
from vl_lightning.options import Generation

Value = TypeVar("Value")


class Exchanges(Protocol):
    def __call__(self, value: Value) -> list[Value]: ...


class EngineError(StopWithCheckpoint):
    """An engine cannot go on. `generate` may raise it on any ranks, and `update` on all. The run saves, and ends."""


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


@dataclass(frozen=True)
class Setup:
    """What is known of a run before its weights load."""

    folder: Path
    """A place in the run's folder for the weights that an engine saves."""
    encoder: Encoder
    prompts: Dataset
    temperature: float
    peft_config: dict[str, Any] | None
    """That of the adapters to come. None without LoRA."""
    vision_modules: tuple[str, ...]
    """How the names of the tower's and the mergers' modules begin."""
    rank: int
    from_every_rank: Exchanges


class Engine(Configured):
    """Subclass it, and give it as GRPO's `engine`. Each rank has its own."""

    takes_pictures: ClassVar[bool] = False
    """Whether the loader is to fill in the `pngs` of the prompts' media."""

    def start(self, setup: Setup) -> None:
        """Called on all ranks, before the weights load. It may refuse the run."""

    async def generate(self, prompt: Sample, options: Generation, seed: int, copy: int) -> Drawn:
        """One answer. The calls of a step run together. `seed` and `copy` must decide its random numbers."""
        raise NotImplementedError

    def update(self, weights: Weights) -> None:
        """Called on all ranks, before each step that samples."""
        raise NotImplementedError

    def release(self) -> None:
        """Called on all ranks once they all have their samples, and the weights of `update` have served."""

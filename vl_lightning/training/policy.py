"""The model, as an objective sees it when it prepares a step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from torch import Tensor

from vl_lightning.batching.repacking import Repacker
from vl_lightning.data.sample import Sample
from vl_lightning.errors import require
from vl_lightning.model.network import Outputs
from vl_lightning.objectives import Scored
from vl_lightning.pack import Batch, Pack
from vl_lightning.strategies.placement import Placement, from_every_rank
from vl_lightning.strategies.reference import Reference


def scored(pack: Pack, outputs: Outputs) -> Scored:
    return Scored(pack, outputs.log_probs, outputs.correct, outputs.states, outputs.vectors)


@dataclass
class StepPolicy:
    """The `Policy` of one step."""

    is_training: bool
    state: dict[str, Tensor]
    rows: int
    rows_change: bool
    figures: dict[str, float]
    forward: Callable[[Pack], Outputs]
    repacker: Repacker
    reference: Reference | None
    placement: Placement

    from_every_rank = staticmethod(from_every_rank)

    def scored(self, batches: Sequence[Batch], reference: bool = False) -> list[Scored]:
        with self._reference_weights() if reference else nullcontext():
            return [self._scored(batch.pack) for batch in batches]

    def log_probs(self, batches: Sequence[Batch], reference: bool = False) -> list[Tensor]:
        return [of_pack.log_probs for of_pack in self.scored(batches, reference)]

    def log_probs_of(self, samples: Sequence[Sample], reference: bool = False) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        with self._reference_weights() if reference else nullcontext():
            for pack, places in self.repacker.to_score([replace(sample, others=[]) for sample in samples]):
                log_probs = self._scored(pack).log_probs
                by_row = log_probs.split([row.labels for row in pack.rows]) if pack.rows else ()
                found |= {places[row.place]: values for row, values in zip(pack.rows, by_row, strict=True)}
        return [found[place] for place in range(len(samples))]

    def log(self, figures: dict[str, float]) -> None:
        if self.is_training:
            self.figures |= figures

    def _scored(self, pack: Pack) -> Scored:
        outputs = self.forward(pack)
        self.repacker.take_media(pack)
        return scored(pack, outputs)

    @contextmanager
    def _reference_weights(self) -> Iterator[None]:
        require(self.reference is not None, "An objective that asks for the reference must set uses_reference.")
        assert self.reference is not None
        self.reference.swap(self.placement)
        try:
            yield
        finally:
            self.reference.swap(self.placement)

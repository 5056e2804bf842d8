"""The model, as an objective sees it when it prepares a step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from torch import Tensor

from vl_lightning.batching.repacking import Repacker
from vl_lightning.data.sample import Sample
from vl_lightning.errors import require
from vl_lightning.model.log_probs import Logits
from vl_lightning.model.network import Network, Outputs
from vl_lightning.objectives import Scored
from vl_lightning.pack import Batch, Pack
from vl_lightning.strategies.placement import Placement, from_every_rank
from vl_lightning.strategies.reference import StartingWeights
from vl_lightning.training.teaching import Teaching, output_layer


def scored(pack: Pack, outputs: Outputs) -> Scored:
    of_logits = outputs.log_probs.new_zeros(0) if outputs.of_logits is None else outputs.of_logits
    return Scored(pack, outputs.log_probs, outputs.correct, outputs.states, outputs.vectors, of_logits)


@dataclass
class StepPolicy:
    """The `Policy` of one step."""

    is_training: bool
    state: dict[str, Tensor]
    rows: int
    rows_change: bool
    figures: dict[str, float]
    network: Network
    forward: Callable[[Pack], Outputs]
    repacker: Repacker
    reference: StartingWeights | Teaching | None
    placement: Placement

    from_every_rank = staticmethod(from_every_rank)

    def scored(self, batches: Sequence[Batch], reference: bool = False) -> list[Scored]:
        if reference and isinstance(self.reference, Teaching):
            return self.reference.scored(batches)
        with self._reference_weights() if reference else nullcontext():
            return [self._scored(batch.pack) for batch in batches]

    def log_probs(self, batches: Sequence[Batch], reference: bool = False) -> list[Tensor]:
        return [of_pack.log_probs for of_pack in self.scored(batches, reference)]

    def logits(self, batches: Sequence[Batch], reference: bool = False) -> list[Logits]:
        if reference and isinstance(self.reference, Teaching):
            return self.reference.logits(batches)
        with self._reference_weights() if reference else nullcontext():
            output = output_layer(self.network, self.placement.whole)
            return [replace(output, states=self._scored(batch.pack).states) for batch in batches]

    def log_probs_of(self, samples: Sequence[Sample], reference: bool = False) -> list[Tensor]:
        require(
            not (reference and isinstance(self.reference, Teaching)), "A teacher scores only the step's own samples."
        )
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
        assert isinstance(self.reference, StartingWeights)
        self.reference.swap(self.placement)
        try:
            yield
        finally:
            self.reference.swap(self.placement)

"""A teacher scores a step's samples: it packs what it is shown of them, and answers in the student's order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vl_lightning.batching.feature_cache import FeatureCache
from vl_lightning.batching.repacking import Repacker
from vl_lightning.data.sample import Sample
from vl_lightning.errors import require
from vl_lightning.model.lean import compute_dtype
from vl_lightning.model.log_probs import Logits
from vl_lightning.model.network import Network
from vl_lightning.objectives import Scored
from vl_lightning.pack import Batch
from vl_lightning.strategies.frozen import FrozenModel


@dataclass
class Teaching:
    """The teacher's part in one step."""

    teacher: FrozenModel
    repacker: Repacker
    student_repacker: Repacker
    cache: FeatureCache | None
    temperature: float

    def logits(self, batches: Sequence[Batch]) -> list[Logits]:
        return [logits for logits, _ in self._passes(batches)]

    def scored(self, batches: Sequence[Batch]) -> list[Scored]:
        found = []
        for batch, (logits, vectors) in zip(batches, self._passes(batches), strict=True):
            log_probs, correct = logits.log_probs(batch.pack.label_ids, self.temperature)
            found.append(Scored(batch.pack, log_probs, correct, logits.states, vectors, log_probs.new_zeros(0)))
        return found

    def _passes(self, batches: Sequence[Batch]) -> list[tuple[Logits, Tensor]]:
        """Where the two towers are the same, each picture goes through one of them."""
        if self.teacher.shares_features:
            self.repacker.take_features(self.student_repacker)
        with self.teacher.at_work() as network:
            output = output_layer(network, Tensor.detach)
            passes = [self._states(network, batch) for batch in batches]
        if self.teacher.shares_features:
            self.student_repacker.take_features(self.repacker)
            for batch in batches:
                self.student_repacker.give_features(batch.pack)
        return [(replace(output, states=states), vectors) for states, vectors in passes]

    def _states(self, network: Network, batch: Batch) -> tuple[Tensor, Tensor]:
        """Those that predict the labels of the student's pack, and those of its rows' last tokens."""
        config = network.model.config.text_config
        samples = _as_shown(batch, config.vocab_size)
        states: dict[int, Tensor] = {}
        vectors: dict[int, Tensor] = {}
        for pack, places in self.repacker.to_read(samples):
            hidden = network.final_states(pack, self.cache, keep=True, is_pruned=True)
            self.repacker.take_media(pack)
            if pack.rows:
                order = [places[row.place] for row in pack.rows]
                states |= zip(order, hidden[pack.label_positions].split([row.labels for row in pack.rows]), strict=True)
                vectors |= zip(order, hidden[pack.last_positions].split(1), strict=True)
        if not samples:
            nothing = torch.zeros(0, config.hidden_size, device=self.teacher.device)
            return nothing, nothing
        in_order = range(len(samples))
        return torch.cat([states[place] for place in in_order]), torch.cat([vectors[place] for place in in_order])


def output_layer(network: Network, whole: Callable[[Tensor], Tensor]) -> Logits:
    """With no states yet. What trains is copied, as it may be swapped or stepped before the logits are read."""

    def as_it_is(parameter: Tensor) -> Tensor:
        value = whole(parameter)
        return value.to(compute_dtype(value), copy=parameter.requires_grad)

    matrix = as_it_is(network.log_probs.weight)
    new = network.output_rows
    return Logits(matrix[:0], matrix, as_it_is(new.rows), new.ids) if new else Logits(matrix[:0], matrix)


def _as_shown(batch: Batch, vocabulary: int) -> list[Sample]:
    """For each row of the pack."""
    variants: dict[tuple[int, int], Sample] = {}
    for place, sample in enumerate(batch.samples):
        variants |= {(place, variant.variant): variant for variant in (sample, *sample.others)}
    samples = []
    for row in batch.pack.rows:
        shown = variants[row.place, row.variant].for_teacher
        require(
            shown is not None and shown.label_count == row.labels,
            "A sample's labels were changed after its row was read, so the teacher cannot follow. Use `extended`.",
        )
        assert shown is not None
        # A student may draw the token of one of its heads, for which the teacher has no row.
        samples.append(replace(shown, input_ids=np.minimum(shown.input_ids, vocabulary - 1)))
    return samples

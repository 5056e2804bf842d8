"""Contrastive learning: each query is to find its document among all those of the step."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vl_lightning.data.layouts.matches import HAS_NEGATIVES
from vl_lightning.data.row import Row
from vl_lightning.data.sample import Item
from vl_lightning.errors import require
from vl_lightning.metrics.retrieval import Search
from vl_lightning.objectives.base import Objective, Policy, Scored, Term, Terms
from vl_lightning.pack import Batch, StepTotals


class Contrastive(Objective):
    """Makes the state of an item's last token its embedding.

    Args:
        temperature: Divides the cosines.
        margin: A document that scores more than this above the positive is no negative. Qwen uses 0.1.
        sizes: Matryoshka: the loss is summed over these leading parts of the vector. Null: the whole vector.
        size_weights: One for each of `sizes`. Null: all 1.
    """

    takes = "matches"
    uses_dropout = False  # the second pass must give the vectors of the first

    def __init__(
        self,
        temperature: float = 0.05,
        *,
        margin: float | None = None,
        sizes: list[int] | None = None,
        size_weights: list[float] | None = None,
    ) -> None:
        self.temperature = temperature
        self.margin = margin
        self.sizes = list(sizes or [])
        self.size_weights = list(size_weights or [1.0] * len(self.sizes))
        require(temperature > 0, "model.objective: temperature must be above 0.")
        require(margin is None or margin >= 0, "model.objective: margin must be 0 or more.")
        are_sizes = all(isinstance(size, int) and size > 0 for size in self.sizes)
        require(are_sizes, "model.objective: sizes must be whole numbers above 0.")
        are_weights = len(self.size_weights) == len(self.sizes) and all(weight > 0 for weight in self.size_weights)
        require(are_weights, "model.objective: size_weights needs a number above 0 for each of sizes.")

    def variants(self, row: Row) -> list[Row]:
        return [row, *row.documents]

    def review(self, notes: Mapping[str, int], rows_in_step: int) -> list[str]:
        has_negatives = rows_in_step > 1 or notes.get(HAS_NEGATIVES)
        require(has_negatives, "A query's negatives are the other rows of its step. Raise data.global_batch_size.")
        return []

    def prepare(self, batches: list[Batch], policy: Policy) -> None:
        """Takes the whole step's loss, and its slope by each vector. A pack then needs no other pack's graph."""
        samples = [[batch.samples[row.place] for row in batch.pack.rows] for batch in batches]
        items = [[sample.item for sample in of_pack if sample.item] for of_pack in samples]
        here = torch.cat([scored.vectors for scored in policy.scored(batches)]).float()
        gathered = policy.from_every_rank((list(chain(*items)), here.cpu().numpy()))
        all_items = [item for of_rank, _ in gathered for item in of_rank]
        all_vectors = np.concatenate([of_rank for _, of_rank in gathered])
        # Equal queries have one vector, and each of them carries a share of its slope.
        all_keys = np.array([item.key for item in all_items], np.uint64)
        keys, firsts, repeats = np.unique(all_keys, return_index=True, return_counts=True)
        places = {key: place for place, key in enumerate(keys.tolist())}
        queries = sorted((item for item in all_items if item.is_query), key=lambda query: query.key)

        vectors = here.new_tensor(all_vectors[firsts], requires_grad=policy.is_training)
        results = vectors.new_zeros(len(queries) + 1, 2)  # documents read the last line, which stays 0
        slopes = torch.zeros_like(vectors)
        if queries:
            with torch.enable_grad(), torch.autocast(vectors.device.type, enabled=False):
                of_queries = self.results(vectors, queries, places)
                if policy.is_training:
                    [slopes] = torch.autograd.grad(of_queries[:, 0].sum(), vectors)
            results[:-1] = of_queries.detach()
        slopes = slopes / slopes.new_tensor(repeats)[:, None]

        lines = {query: line for line, query in enumerate(queries)}
        by_key = {key: all_vectors[firsts[place]] for key, place in places.items()}
        for batch, its_items, its_samples in zip(batches, items, samples, strict=True):
            extras = batch.pack.extras
            extras["slopes"] = slopes[[places[item.key] for item in its_items]]
            extras["results"] = results[[lines.get(item, -1) for item in its_items]]
            extras["queries"] = len(queries)
            if not policy.is_training:
                extras["searches"] = [Search.of(sample, by_key, self.sizes) for sample in its_samples]

    def results(self, vectors: Tensor, queries: Sequence[Item], places: Mapping[int, int]) -> Tensor:
        """(queries, 2): the loss, and whether no negative scores as high. Both are means over a row's positives."""
        keys = sorted({document.key for query in queries for document in query.documents})
        columns = {key: column for column, key in enumerate(keys)}
        pairs = [(line, query, positive) for line, query in enumerate(queries) for positive in query.positives]
        asking = torch.tensor([places[query.key] for _, query, _ in pairs], device=vectors.device)
        targets = asking.new_tensor([columns[positive.key] for *_, positive in pairs])
        is_relevant = torch.zeros(len(vectors), len(keys), dtype=torch.bool, device=vectors.device)
        is_relevant[asking, targets] = True
        document_places = asking.new_tensor([places[key] for key in keys])
        is_negative = ~is_relevant[asking] & (asking[:, None] != document_places)  # (pairs, documents)
        documents = vectors[document_places]

        losses = vectors.new_zeros(len(pairs))
        for size, weight in sorted(zip(self.sizes, self.size_weights, strict=True)) or [(vectors.shape[1], 1.0)]:
            cosines = F.normalize(vectors[asking, :size]) @ F.normalize(documents[:, :size]).T
            of_positive = cosines.gather(1, targets[:, None])
            counts = is_negative if self.margin is None else is_negative & (cosines <= of_positive + self.margin)
            logits = torch.cat([of_positive, cosines.masked_fill(~counts, -torch.inf)], dim=1) / self.temperature
            losses = losses - weight * logits.log_softmax(dim=1)[:, 0]
        is_first = ~(is_negative & (cosines >= of_positive)).any(dim=1)  # at the largest size
        shares = vectors.new_tensor([1 / len(query.positives) for _, query, _ in pairs])
        by_pair = torch.stack([losses, is_first.float()], dim=1) * shares[:, None]
        return by_pair.new_zeros(len(queries), 2).index_add(0, asking.new_tensor([line for line, *_ in pairs]), by_pair)

    def loss(self, scored: Scored, step: StepTotals) -> Terms:
        extras = scored.pack.extras
        losses, are_first = extras["results"].T
        carrier = (scored.vectors.float() * extras["slopes"]).sum(dim=1)  # has the gradient, but not the value
        carrier = carrier + scored.by_row(scored.log_probs)  # zeros: ranks wait for the output matrix, if that trains
        is_query = [row.variant == 0 for row in scored.pack.rows]
        return {
            "loss": Term(losses + (carrier - carrier.detach()), is_query, extras["queries"], worst=losses),
            "accuracy": Term(are_first, is_query, extras["queries"], weight=0.0),
        }

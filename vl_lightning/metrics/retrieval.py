"""Recall and nDCG of queries against all documents of a split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from vl_lightning.data.sample import Item, Sample

RECALL_AT = (1, 5, 10)
_NDCG_AT = 10
SCORES = (*(f"recall@{k}" for k in RECALL_AT), f"ndcg@{_NDCG_AT}")
_CELLS_AT_ONCE = 1 << 24


@dataclass
class Search:
    """One row: a query, and the documents that it brings to the split."""

    number: int
    """In the dataset."""
    query: Item
    vectors: list[np.ndarray]
    """Of the query, then of each of its documents."""
    sizes: Sequence[int] = ()
    """Leading parts of the vectors that are scored too."""

    @classmethod
    def of(cls, sample: Sample, vectors: Mapping[int, np.ndarray], sizes: Sequence[int]) -> "Search | None":
        """None for a document. `vectors` are by key."""
        item = sample.item
        if item is None or not item.is_query:
            return None
        return cls(sample.number, item, [vectors[each.key] for each in (item, *item.documents)], sizes)


@dataclass
class Ranking:
    """What a query finds."""

    rank: int
    """Of its best positive, from 1."""
    top: Item
    top_place: tuple[int, int]
    """The number of the row that brought the top document, and its place among that one's documents."""
    scores: dict[str, float] = field(default_factory=dict)
    """Only the first of the rows with one query has them, so that a mean counts each query once."""


def embedding_record(is_query: bool, state: np.ndarray) -> dict[str, object]:
    """For a line of predictions. Further decimals would only make the file longer."""
    return {"is_query": is_query, "embedding": _unit(state[None].astype(float))[0].round(8).tolist()}


def rankings(searches: Sequence[Search]) -> list[Ranking]:
    """A query's positives are those of all its rows."""
    origins: dict[int, tuple[int, int]] = {}
    firsts: dict[int, Search] = {}
    for number, search in enumerate(searches):
        firsts.setdefault(search.query.key, search)
        for place, document in enumerate(search.query.documents):
            origins.setdefault(document.key, (number, place))
    columns = {key: column for column, key in enumerate(origins)}
    relevant: dict[int, set[int]] = {key: set() for key in firsts}
    for search in searches:
        relevant[search.query.key].update(columns[positive.key] for positive in search.query.positives)
    queries = np.stack([search.vectors[0] for search in firsts.values()])
    places = list(origins.values())
    documents = np.stack([searches[number].vectors[1 + place] for number, place in places])

    found = {}
    for key, (ranks, top) in zip(firsts, _ranked(queries, documents, [*relevant.values()]), strict=True):
        number, place = places[top]
        search = searches[number]
        found[key] = Ranking(int(ranks[0]), search.query.documents[place], (search.number, place), _scores(ranks))
    for size in (size for size in searches[0].sizes if size < queries.shape[1]):
        of_size = _ranked(queries[:, :size], documents[:, :size], [*relevant.values()])
        for ranking, (ranks, _) in zip(found.values(), of_size, strict=True):
            ranking.scores |= {f"size_{size}/{name}": value for name, value in _scores(ranks).items()}
    results = []
    for search in searches:
        ranking = found[search.query.key]
        is_first = firsts[search.query.key] is search
        results.append(ranking if is_first else Ranking(ranking.rank, ranking.top, ranking.top_place))
    return results


def _ranked(queries: np.ndarray, documents: np.ndarray, relevant: list[set[int]]) -> list[tuple[np.ndarray, int]]:
    """For each query: its positives' ranks, and its top document. A tie, or a NaN, counts against the positive."""
    queries = _unit(queries)
    documents = _unit(documents)
    at_once = max(1, _CELLS_AT_ONCE // len(documents))
    results = []
    for start in range(0, len(queries), at_once):
        block = queries[start : start + at_once] @ documents.T
        for cosines, positives in zip(block, relevant[start : start + at_once], strict=True):
            of_positives = -np.sort(-cosines[list(positives)])
            others = np.delete(cosines, list(positives))
            contenders = np.sort(np.nan_to_num(others[~(others < of_positives[-1])], nan=np.inf))
            before = len(contenders) - np.searchsorted(contenders, np.nan_to_num(of_positives, nan=-np.inf))
            results.append((before + np.arange(1, len(positives) + 1), int(cosines.argmax())))
    return results


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def _scores(ranks: np.ndarray) -> dict[str, float]:
    recalls = [float((ranks <= k).mean()) for k in RECALL_AT]
    gain = (1 / np.log2(1 + ranks[ranks <= _NDCG_AT])).sum()
    best_gain = (1 / np.log2(2 + np.arange(min(len(ranks), _NDCG_AT)))).sum()
    return dict(zip(SCORES, [*recalls, float(gain / best_gain)], strict=True))

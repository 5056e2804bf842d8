"""Recall and nDCG of queries against all documents of a split."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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
    origins: dict[int, tuple[Search, int]] = {}
    firsts: dict[int, Search] = {}
    for search in searches:
        firsts.setdefault(search.query.key, search)
        for place, document in enumerate(search.query.documents):
            origins.setdefault(document.key, (search, place))
    columns = {key: column for column, key in enumerate(origins)}
    wanted = {key: _Wanted(set(), columns.get(key)) for key in firsts}
    for search in searches:
        wanted[search.query.key].positives.update(columns[positive.key] for positive in search.query.positives)
    by_column = list(origins.values())
    queries = np.stack([search.vectors[0] for search in firsts.values()])
    documents = np.stack([search.vectors[1 + place] for search, place in by_column])

    found = {}
    for key, (ranks, top) in zip(firsts, _ranked(queries, documents, [*wanted.values()]), strict=True):
        search, place = by_column[top]
        found[key] = Ranking(int(ranks[0]), search.query.documents[place], (search.number, place), _scores(ranks))
    for size in (size for size in searches[0].sizes if size < queries.shape[1]):
        of_size = _ranked(queries[:, :size], documents[:, :size], [*wanted.values()])
        for ranking, (ranks, _) in zip(found.values(), of_size, strict=True):
            ranking.scores |= {f"size_{size}/{name}": value for name, value in _scores(ranks).items()}
    results = []
    for search in searches:
        ranking = found[search.query.key]
        results.append(ranking if firsts[search.query.key] is search else replace(ranking, scores={}))
    return results


class _Wanted(NamedTuple):
    """Of one query, as places among the documents."""

    positives: set[int]
    itself: int | None
    """Where it is some other query's document too. To find that is no fault."""


def _ranked(queries: np.ndarray, documents: np.ndarray, wanted: list[_Wanted]) -> Iterator[tuple[np.ndarray, int]]:
    """For each query: its positives' ranks, and its top document. A tie, or a NaN, counts against the positive."""
    queries = _unit(queries)
    documents = _unit(documents)
    at_once = max(1, _CELLS_AT_ONCE // len(documents))
    for start in range(0, len(queries), at_once):
        block = np.nan_to_num(queries[start : start + at_once] @ documents.T, copy=False, nan=-2)
        for cosines, (positives, itself) in zip(block, wanted[start : start + at_once], strict=True):
            if itself is not None and itself not in positives:
                cosines[itself] = -np.inf
            of_positives = -np.sort(-cosines[list(positives)])
            others = np.delete(cosines, list(positives))
            contenders = np.sort(others[others >= of_positives[-1]])
            before = len(contenders) - np.searchsorted(contenders, of_positives)
            yield before + np.arange(1, len(positives) + 1), int(cosines.argmax())


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def _scores(ranks: np.ndarray) -> dict[str, float]:
    recalls = [float((ranks <= k).mean()) for k in RECALL_AT]
    gain = (1 / np.log2(1 + ranks[ranks <= _NDCG_AT])).sum()
    best_gain = (1 / np.log2(2 + np.arange(min(len(ranks), _NDCG_AT)))).sum()
    return dict(zip(SCORES, [*recalls, float(gain / best_gain)], strict=True))

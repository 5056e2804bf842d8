"""Packs a step's queries and documents so that a document that recurs, on whichever ranks, is computed once."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vl_lightning.batching.repacking import Repacker
from vl_lightning.batching.sampler import Splitter
from vl_lightning.data.sample import Sample
from vl_lightning.data.scanning import COLUMNS
from vl_lightning.pack import Batch

Holdings = tuple[int, dict[int, int]]
"""Of a rank: the tokens of its queries, and those of each of its documents, by key."""


def spread_items(
    batches: list[Batch], repacker: Repacker, least: int, rank: int, gather: Callable[[Holdings], list[Holdings]]
) -> None:
    """Each item becomes a sample of its own, in any of this rank's packs. At `least` so many of those are used."""
    rows = [sample for batch in batches for sample in batch.samples]
    documents: dict[int, Sample] = {}
    for row in rows:
        for other in row.others:
            assert other.item is not None
            documents.setdefault(other.item.key, replace(other, number=row.number))
    holdings = (sum(len(row.input_ids) for row in rows), {key: len(item.input_ids) for key, item in documents.items()})
    owners = owners_of(gather(holdings))
    items = [replace(row, others=[]) for row in rows]
    items += [document for key, document in documents.items() if owners[key] == rank]

    columns = np.zeros(len(items), COLUMNS)
    columns["tokens"] = [len(item.input_ids) for item in items]
    splitter = Splitter(columns, repacker.max_tokens, world_size=1, share_prefixes=False)
    places = np.arange(len(items))
    count = min(len(batches), max(least, splitter.fewest_packs(places)))
    packs = splitter.split(places, count) + [(0, []) for _ in batches[count:]]
    if not splitter.fits(packs):  # the loader's own division may have been the better one
        slots = {sample.number: slot for slot, batch in enumerate(batches) for sample in batch.samples}
        of_items = np.array([slots[item.number] for item in items])
        members = [np.flatnonzero(of_items == slot) for slot in range(len(batches))]
        packs = min(packs, [(int(columns["tokens"][held].sum()), held.tolist()) for held in members], key=max)
    for batch, (_, held) in zip(batches, packs, strict=True):
        batch.samples = [items[place] for place in held]
        batch.pack = repacker.pack(batch.samples)


def owners_of(ranks: list[Holdings]) -> dict[int, int]:
    """The rank that computes each document: of those that have loaded it, the one with the least to do so far."""
    holders: dict[int, list[int]] = {}
    tokens: dict[int, int] = {}
    for rank, (_, documents) in enumerate(ranks):
        tokens |= documents
        for key in documents:
            holders.setdefault(key, []).append(rank)
    loads = [of_queries for of_queries, _ in ranks]
    owners = {}
    for key in sorted(holders, key=lambda key: (len(holders[key]), -tokens[key])):
        owners[key] = min(holders[key], key=loads.__getitem__)
        loads[owners[key]] += tokens[key]
    return owners

"""Which rows `val_fraction` holds out: the same in every run, with rows that share media on one side."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

SPLIT_RULE = 2
"""A run stores the rule that it began with, and keeps to it. Where none is stored, it is 1."""


def held_out(columns: np.ndarray, origins: np.ndarray, fraction: float, rule: int) -> np.ndarray:
    group = _linked_groups(len(columns), origins["row"], origins["origin" if rule == 1 else "content"])
    sizes = np.bincount(group)
    wanted = max(1, round(fraction * len(columns)))
    is_small = sizes <= max(2 * wanted, sizes.min())  # a logo in most rows must not take them all
    if rule == 1:
        order = np.random.default_rng(0).permutation(len(sizes))
        order = order[is_small[order]]
        return np.isin(group, order[: np.searchsorted(sizes[order].cumsum(), wanted) + 1])
    # A group's own content decides, so other rows may come and go.
    draws = np.where(columns["media_key"] == 0, columns["question"], 0) / 2.0**64
    draws[origins["row"]] = origins["content"] / 2.0**64
    first = np.full(len(sizes), np.inf)
    np.minimum.at(first, group, draws)
    # The lowest of n different draws is small more often than one is. This makes it even again.
    different = np.bincount(np.unique(np.column_stack([group, draws]), axis=0)[:, 0].astype(int))
    chance = np.where(is_small, 1 - (1 - first) ** different, np.inf)
    held = chance < fraction
    held[chance.argmax()] = False  # neither side is left empty
    held[chance.argmin()] = True
    return held[group]


def _linked_groups(count: int, rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Each row's group: the rows that a chain of shared media leads to. They are numbered by their first rows."""
    names, origins = np.unique(origins, return_inverse=True)
    nodes = count + len(names)  # the rows, then the media
    links = coo_array((np.ones(len(rows), bool), (rows, count + origins)), shape=(nodes, nodes))
    return connected_components(links, directed=False)[1][:count]

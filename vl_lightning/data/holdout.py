"""Which rows `val_fraction` holds out: the same in every run, with rows that share media on one side."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def held_out(columns: np.ndarray, origins: np.ndarray, fraction: float, seen: np.ndarray) -> np.ndarray:
    """A mask of the rows. `seen` masks those that stay in training, with all that share their media."""
    group = linked_groups(len(columns), origins["row"], origins["content"])
    sizes = np.bincount(group)
    is_free = np.bincount(group, seen) == 0
    if not is_free.any():
        return np.zeros(len(columns), bool)
    wanted = max(1, round(fraction * len(columns)))
    is_free &= sizes <= max(2 * wanted, sizes[is_free].min())  # a logo in most rows must not take them all
    # A group's own content decides, so other rows may come and go.
    draws = np.where(columns["media_key"] == 0, columns["question"], 0) / 2.0**64
    draws[origins["row"]] = origins["content"] / 2.0**64
    first = np.full(len(sizes), np.inf)
    np.minimum.at(first, group, draws)
    # The lowest of n different draws is small more often than one is. This makes it even again.
    chance = np.where(is_free, 1 - (1 - first) ** _different_draws(group, draws), np.inf)
    held = chance < fraction
    held[chance.argmax()] = False  # neither side is left empty
    held[chance.argmin()] = True
    return held[group]


def linked_groups(count: int, rows: np.ndarray, media: np.ndarray) -> np.ndarray:
    """Each row's group: the rows that a chain of shared media leads to. They are numbered by their first rows."""
    names, places = np.unique(media, return_inverse=True)
    nodes = count + len(names)  # the rows, then the media
    links = coo_array((np.ones(len(rows), bool), (rows, count + places)), shape=(nodes, nodes))
    return connected_components(links, directed=False)[1][:count]


def _different_draws(group: np.ndarray, draws: np.ndarray) -> np.ndarray:
    order = np.lexsort((draws, group))
    is_new = np.append(True, (np.diff(group[order]) != 0) | (np.diff(draws[order]) != 0))
    return np.bincount(group[order[is_new]])

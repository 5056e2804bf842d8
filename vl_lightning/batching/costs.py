"""What a row will take of a pack, where that is more or less than its own tokens."""

import numpy as np

from vl_lightning.data.scanning import OPENINGS


def with_text_prefixes(columns: np.ndarray) -> np.ndarray:
    """A row that shares no media with another gets, as its prefix, the longest opening of text that it does share."""
    if not columns["openings"][:, 0].any():
        return columns
    columns, is_open = columns.copy(), ~_recurs(columns["prefix_key"])
    for length, keys in zip(OPENINGS, columns["openings"].T, strict=True):
        rows = is_open & _recurs(keys)
        columns["prefix_key"][rows], columns["prefix_tokens"][rows] = keys[rows], length
    return columns


def with_variants(columns: np.ndarray, copies: int, to_sample: int, prefix_cost: float) -> np.ndarray:
    """`tokens` come to count a row's further variants, or its `copies` samples of `to_sample` tokens each."""
    if not (to_sample or columns["other_tokens"].any()):
        return columns
    columns = columns.copy()
    of_others = columns["other_tokens"] - (1 - prefix_cost) * columns["other_shared"]
    columns["tokens"] = columns["tokens"] * (1 + (copies - 1) * prefix_cost) + of_others + copies * to_sample
    return columns


def packs_for_a_group(prompt: int, copies: int, to_sample: int, prefix_cost: float, max_tokens: int) -> int:
    """Over how many packs one prompt's samples may have to be spread."""
    further = (max_tokens - prompt - to_sample) // max(1, int(prompt * prefix_cost) + to_sample)
    return -(-copies // (1 + max(0, further)))


def _recurs(keys: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return (keys != 0) & (counts[inverse] > 1)

"""What a row will take of a pack, where that is more or less than its own tokens."""

from collections.abc import Iterator

import numpy as np

from vl_lightning.data.mapped import among, derived, in_blocks, path_of, recurring
from vl_lightning.data.scanning import COLUMNS, OPENINGS


def with_text_prefixes(columns: np.ndarray) -> np.ndarray:
    """A row that shares no media with another gets, as its prefix, the longest opening of text that it does share."""
    if not columns["openings"][:, 0].any():
        return columns

    def changed_blocks() -> Iterator[np.ndarray]:
        shared_media = recurring(columns["prefix_key"])
        shared_openings = [recurring(keys) for keys in columns["openings"].T]
        for block in map(np.array, in_blocks(columns)):
            is_open = ~among(block["prefix_key"], shared_media)
            for length, keys, shared in zip(OPENINGS, block["openings"].T, shared_openings, strict=True):
                rows = is_open & among(keys, shared)
                block["prefix_key"][rows] = keys[rows]
                block["prefix_tokens"][rows] = length
            yield block

    return derived(path_of(columns), "text prefixes", COLUMNS, changed_blocks)


def with_variants(columns: np.ndarray, copies: int, to_sample: int, prefix_cost: float) -> np.ndarray:
    """`tokens` come to count a row's further variants, or its `copies` samples of `to_sample` tokens each."""
    if not (to_sample or columns["other_tokens"].any()):
        return columns

    def changed_blocks() -> Iterator[np.ndarray]:
        for block in map(np.array, in_blocks(columns)):
            of_others = block["other_tokens"] - (1 - prefix_cost) * block["other_shared"]
            block["tokens"] = block["tokens"] * (1 + (copies - 1) * prefix_cost) + of_others + copies * to_sample
            yield block

    return derived(path_of(columns), ["variants", copies, to_sample, prefix_cost], COLUMNS, changed_blocks)


def packs_for_a_group(prompt: int, copies: int, to_sample: int, prefix_cost: float, max_tokens: int) -> int:
    """Over how many packs one prompt's samples may have to be spread."""
    further = (max_tokens - prompt - to_sample) // max(1, int(prompt * prefix_cost) + to_sample)
    return -(-copies // (1 + max(0, further)))


def packs_for_items(columns: np.ndarray, max_tokens: int) -> int:
    """Over how many packs one query and its documents may have to be spread."""
    packs = 1
    for block in in_blocks(columns):
        rows = block[block["tokens"] + block["other_tokens"] > max_tokens]
        # A pack is full when the longest item no longer fits.
        by_tokens = -(-(rows["tokens"] + rows["other_tokens"]) // np.maximum(1, max_tokens - rows["longest"]))
        by_count = -(-(1 + rows["others"]) // np.maximum(1, max_tokens // rows["longest"]))
        packs = int(np.minimum(by_tokens, by_count).max(initial=packs))
    return packs

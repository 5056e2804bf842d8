"""Which rows a run of the first format held out, and how it knew its media. It stored a rule, and not the rows.

Those releases knew a file by a sample of its bytes, and a URL by its text. Each function reads every row once.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from vl_lightning.data.dataset import Dataset
from vl_lightning.data.holdout import held_out, linked_groups
from vl_lightning.data.media.identity import MediaFile
from vl_lightning.data.parallel import in_chunks
from vl_lightning.data.sample import Media
from vl_lightning.data.scanning import COLUMNS, ORIGINS, key_of, question_of
from vl_lightning.errors import RowError

_PIECES = 16
_PIECE_BYTES = 4096


@dataclass
class _Row:
    """Its keys, as they were then."""

    names: list[int]
    contents: list[int]
    """Both have an entry for each file."""
    question: int
    """Of a row without media."""


def first_format_held_out(
    dataset: Dataset, fraction: float, rule: int, skipped: Collection[int] | None = None
) -> np.ndarray:
    """The input rows that rule 1 or 2 held out of the whole `dataset`.

    `skipped` are the input rows that were bad then; by default, those that are bad now.
    """
    input_rows = np.asarray(dataset.input_rows)
    if skipped is not None:
        input_rows = np.setdiff1d(np.arange(dataset.input_count), list(skipped))
    if not len(input_rows):
        return input_rows
    rows = _read(dataset, input_rows)
    keys = [row.names if rule == 1 else row.contents for row in rows]
    origins = np.array([(number, key) for number, of_row in enumerate(keys) for key in of_row], ORIGINS)
    if rule == 1:
        return input_rows[_by_shuffling(len(rows), origins, fraction)]
    # Rule 2 is the present one, with other keys.
    columns = np.zeros(len(rows), COLUMNS)
    columns["question"] = np.array([row.question for row in rows], np.uint64)
    return input_rows[held_out(columns, origins, fraction, seen=np.zeros(len(rows), bool))]


def first_format_media_fingerprint(dataset: Dataset) -> str:
    keys = [key_of(repr(row.contents)) for row in _read(dataset, dataset.input_rows)]
    return xxhash.xxh3_128_hexdigest(np.array(keys, np.uint64).tobytes())


def _by_shuffling(count: int, origins: np.ndarray, fraction: float) -> np.ndarray:
    group = linked_groups(count, origins["row"], origins["content"])
    sizes = np.bincount(group)
    wanted = max(1, round(fraction * count))
    order = np.random.default_rng(0).permutation(len(sizes))
    order = order[sizes[order] <= max(2 * wanted, sizes.min())]
    return np.isin(group, order[: np.searchsorted(sizes[order].cumsum(), wanted) + 1])


def _read(dataset: Dataset, input_rows: np.ndarray) -> list[_Row]:
    def read(numbers: Sequence[int]) -> list[_Row]:
        return [_row(dataset, number) for number in numbers]

    return [row for chunk in in_chunks(read, input_rows.tolist()) for row in chunk]


def _row(dataset: Dataset, input_row: int) -> _Row:
    try:
        sample = dataset.input_sample(input_row)
    except RowError:  # usable then and refused now; it still takes its place in rule 1's shuffle
        return _Row([], [], key_of(str(input_row)))
    files = [(item, file) for item in sample.all_media for file in item.shown_files]
    names = [key_of(file.path or file.url or file.digest if item.files else item.origin) for item, file in files]
    contents = [key_of(_content(item, file)) for item, file in files]
    if sample.row:
        return _Row(names, contents, key_of("[]" + question_of(sample.row)))
    return _Row(names, contents, key_of("[]", sample.input_ids[: sample.prompt_length]))


def _content(item: Media, file: MediaFile) -> str:
    if item.content:  # a preset's
        patches = item.load()
        return xxhash.xxh3_128_hexdigest(patches[:: max(1, len(patches) // _PIECES)].numpy().tobytes())
    if file.size <= _PIECES * _PIECE_BYTES:
        return file.url or file.digest
    offsets = ((file.size - _PIECE_BYTES) * piece // (_PIECES - 1) for piece in range(_PIECES))
    with open(file.path, "rb", buffering=0) as opened:
        pieces = b"".join(os.pread(opened.fileno(), _PIECE_BYTES, offset) for offset in offsets)
    return xxhash.xxh3_128_hexdigest(pieces, file.size)

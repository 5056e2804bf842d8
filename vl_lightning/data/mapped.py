"""Tables with an entry for each row. Large ones are mapped from the cache, so that a node's ranks share them.

A table's name follows from what it holds. So a whole one is never replaced, which would end a job that maps it.
"""

import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from vl_lightning.files import atomic_file, code_digest, digest, locked

WORTH_SHARING = 100_000
"""Entries. Below this a table is held in memory."""
_BLOCK = 1 << 18

Blocks = Callable[[], Iterable[np.ndarray]]


def blocks(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _BLOCK, count)) for start in range(0, count, _BLOCK))


def in_blocks(table: np.ndarray) -> Iterator[np.ndarray]:
    return (table[block] for block in blocks(len(table)))


def among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """Like np.isin, which would copy `ascending` and sort it."""
    if not len(ascending):
        return np.zeros(len(values), bool)
    return ascending.take(np.searchsorted(ascending, values), mode="clip") == values


def recurring(keys: np.ndarray) -> np.ndarray:
    """Those other than 0 that occur more than once, ascending."""
    keys = keys[keys != 0]
    keys.sort()
    return np.unique(keys[1:][keys[1:] == keys[:-1]])


def open_table(path: Path, dtype: DTypeLike) -> np.ndarray:
    if path.stat().st_size < WORTH_SHARING * np.dtype(dtype).itemsize:
        return np.fromfile(path, dtype)
    return np.memmap(path, dtype, "r")


def path_of(table: np.ndarray) -> Path | None:
    """None for a table in memory, and for a part of a mapped one."""
    is_whole = isinstance(table, np.memmap) and isinstance(table.base, mmap.mmap)
    return Path(table.filename) if is_whole else None  # type: ignore[attr-defined]


def derived(source: Path | None, facts: object, dtype: DTypeLike, make: Blocks) -> np.ndarray:
    """The table that follows from the one at `source` and from `facts`. One process makes it, block by block."""
    if source is not None:
        stem = digest(code_digest(), source.name, facts)
        with suppress(OSError):  # the cache is full or another user's, or was emptied under this run
            return open_table(_written(source.with_name(f"{stem}.table"), dtype, make), dtype)
    return np.concatenate([np.zeros(0, dtype), *(np.asarray(block, dtype) for block in make())])


def _written(path: Path, dtype: DTypeLike, make: Blocks) -> Path:
    if not _is_whole(path):
        with locked(path.with_suffix(".lock")):
            if not _is_whole(path):
                with atomic_file(path) as draft, draft.open("wb") as file:
                    for block in make():
                        file.write(np.asarray(block, dtype).tobytes())
                    path.with_suffix(".size").write_text(str(file.tell()))
    return path


def _is_whole(path: Path) -> bool:
    try:
        return path.with_suffix(".size").read_bytes() == b"%d" % path.stat().st_size
    except OSError:
        return False

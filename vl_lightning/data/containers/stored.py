"""Records as lines of JSON, with an index of where each lies. All but JSON Lines files are converted to that once."""

import functools
import json
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from vl_lightning.data import limits
from vl_lightning.data.containers.decoding import decoded
from vl_lightning.data.containers.table import REMARKS, Remarked, Rows, Table
from vl_lightning.errors import RowError, UserError
from vl_lightning.files import atomic_file

# A record's offset, size and line number. A negative size marks a stored error. In place of a line number there may
# be minus the size of a JSON text that follows the record and names its place.
_ENTRY = struct.Struct("<qqq")
_BLOCK_BYTES = 4 << 20


class StoredTable(Table):
    def __init__(
        self, name: str, folder: Path | None, fingerprint: str, cache: Path, rows: Callable[[], Rows] | Path
    ) -> None:
        """`rows` gives the records, or is a JSON Lines file in UTF-8 to read in place."""
        super().__init__(name, folder, fingerprint)
        index = cache.absolute() / "tables" / f"{fingerprint}.index"
        data = rows.resolve() if isinstance(rows, Path) else index.with_suffix(".jsonl")
        if not (index.exists() and data.exists()):
            with atomic_file(index) as draft, draft.open("wb") as entries:
                if isinstance(rows, Path):
                    entries.writelines(_scan_lines(rows))
                else:
                    _convert(rows(), data, entries)
        self._index = str(index)
        self._data = str(data)
        self._length = index.stat().st_size // _ENTRY.size
        # A converted copy is the same whoever wrote it, but the user's own file may change under us.
        self._version = _version(data.stat()) if isinstance(rows, Path) else None

    def __len__(self) -> int:
        return self._length

    def where(self, index: int) -> str:
        offset, size, line = self._entry(index)
        if line > 0:
            return f"{self.name}:{line}"
        return json.loads(self._read(self._data, offset + abs(size), -line, None))

    def record(self, index: int) -> dict[str, Any]:
        limits.check_row_size(self._entry(index)[1])
        record = limits.parse_json(self.text(index))
        if not isinstance(record, dict):
            raise RowError("not an object", f"the row is {limits.brief(record)}", "Write each row as a JSON object.")
        remarks = record.pop(REMARKS, None)
        return Remarked(record, **remarks) if remarks else record

    def text(self, index: int) -> str:
        offset, size, line = self._entry(index)
        raw = self._read(self._data, offset, abs(size), self._version)
        if size < 0:
            raise RowError(*json.loads(raw))
        return decoded(raw, self.name, line)

    def _entry(self, index: int) -> tuple[int, int, int]:
        self._check_index(index)
        return _ENTRY.unpack(self._read(self._index, index * _ENTRY.size, _ENTRY.size, None))

    def _read(self, path: str, offset: int, size: int, version: tuple[int, int] | None) -> bytes:
        try:
            file = _open(path, self.fingerprint)
            if version is None or version == _version(os.fstat(file.descriptor)):
                return os.pread(file.descriptor, size, offset)  # No shared position, so forks don't collide.
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error}. Restore the file and start again.") from error
        raise UserError(f"{self.name} changed while it was in use. Start again to read the new version.")


class _OpenFile:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._close = os.close  # `os` may be gone by the time that Python exits.

    def __del__(self) -> None:
        self._close(self.descriptor)


@functools.lru_cache(maxsize=64)  # However many shards there are, few files stay open.
def _open(path: str, fingerprint: str) -> _OpenFile:
    return _OpenFile(os.open(path, os.O_RDONLY))


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _scan_lines(path: Path) -> Iterator[bytes]:
    """The index entries of the lines that are not blank."""
    position = start = 0
    line = 1
    pending = False
    with path.open("rb") as file:
        if file.read(3) == b"\xef\xbb\xbf":
            position = start = 3
        file.seek(position)
        while block := file.read(_BLOCK_BYTES):
            data = np.frombuffer(block + b" ", np.uint8)
            breaks = np.flatnonzero(data == ord("\n"))
            # One flag for each line that ends in this block, and one for the unfinished rest.
            filled = np.maximum.reduceat(data, np.r_[0, breaks + 1]) > ord(" ")
            filled[0] |= pending
            starts = np.r_[start, position + breaks + 1]
            entries = np.stack([starts[:-1], position + breaks - starts[:-1], line + np.arange(len(breaks))], axis=1)
            yield entries[filled[:-1]].astype("<i8").tobytes()
            position += len(block)
            start = int(starts[-1])
            line += len(breaks)
            pending = filled[-1]
    if pending:
        yield _ENTRY.pack(start, position - start, line)


def _convert(rows: Rows, path: Path, entries: BinaryIO) -> None:
    with atomic_file(path) as draft, draft.open("wb") as data:
        offset = 0
        for place, row in rows:
            raw = (json.dumps(row.args) if isinstance(row, RowError) else row).encode()
            label = json.dumps(place).encode() if isinstance(place, str) else b""
            size = -len(raw) if isinstance(row, RowError) else len(raw)
            entries.write(_ENTRY.pack(offset, size, -len(label) or place))
            offset += data.write(raw + label + b"\n")

"""What every container offers."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vl_lightning.data.row import Row
from vl_lightning.errors import RowError
from vl_lightning.files import code_digest, digest, file_stamp

Rows = Iterator[tuple[int | str, str | RowError]]
"""Each record's line number or other place, with its JSON text or the reason why it has none."""

REMARKS = "vl_lightning:remarks"


class Table(ABC):
    """Records, in any order. It can be pickled, and used on both sides of a fork.

    Args:
        folder: Where relative media paths start.
        fingerprint: Changes when the records do. Empty if that cannot be known.
    """

    def __init__(self, name: str, folder: Path | None, fingerprint: str) -> None:
        self.name = name
        self.folder = folder
        self.fingerprint = fingerprint

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def record(self, index: int) -> dict[str, Any]:
        """Raises RowError if this one record cannot be read."""

    @abstractmethod
    def where(self, index: int) -> str:
        """The record's place, for messages."""

    def readable(self, indices: Iterable[int]) -> Iterator[dict[str, Any]]:
        """For a look at the table. The records that are left out here are reported when they are indexed."""
        for index in indices:
            try:
                yield self.record(index)
            except RowError:
                continue

    def first_record(self) -> dict[str, Any]:
        return next(self.readable(range(min(len(self), 20))), {})

    def _check_index(self, index: int) -> None:
        if not 0 <= index < len(self):
            raise IndexError(f"{self.name} has no record {index}")


class Remarked(dict[str, Any]):
    """A record with what its container has to say about it.

    Args:
        notes: For the row's notes.
        faults: By key, the arguments of a RowError. It is raised unless nothing reads that key.
        origin: What an annotation tool's file says of the image, beside the record.
    """

    def __init__(
        self,
        record: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        notes: Iterable[str] = (),
        faults: Mapping[str, Iterable[str]] | None = None,
        origin: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(record)
        self.notes = tuple(notes)
        self.faults = dict(faults or {})
        self.origin = dict(origin or {})

    def to_json(self) -> str:
        """As a `StoredTable` reads it back."""
        remarks = {name: value for name, value in vars(self).items() if value}
        return json.dumps({**self, REMARKS: remarks} if remarks else self)


def with_remarks(row: Row, record: Mapping[str, Any]) -> Row:
    """The row that was read from `record`, with its container's notes. Raises a fault in a key that was read."""
    if not isinstance(record, Remarked):
        return row
    for key, fault in record.faults.items():
        if key not in row.unused:
            raise RowError(*fault)
    return replace(row, notes=(*row.notes, *record.notes))


def fingerprint_of(files: list[Path], *settings: object) -> str:
    return digest(code_digest(), [(file.absolute(), file_stamp(file)) for file in files], settings)

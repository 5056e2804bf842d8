"""What every container offers."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from vl_lightning.files import code_digest, digest, file_stamp


class Table(ABC):
    """Records, in any order. It can be pickled, and used on both sides of a fork.

    Args:
        folder: Where relative media paths start.
        fingerprint: Changes when the records do. Empty if that cannot be known.
    """

    def __init__(self, name: str, folder: Path | None, fingerprint: str) -> None:
        self.name, self.folder, self.fingerprint = name, folder, fingerprint

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def record(self, index: int) -> dict[str, Any]:
        """Raises RowError if this one record cannot be read."""

    @abstractmethod
    def where(self, index: int) -> str:
        """The record's place, for messages."""

    def _check_index(self, index: int) -> None:
        if not 0 <= index < len(self):
            raise IndexError(f"{self.name} has no record {index}")


def fingerprint_of(files: list[Path], *settings: object) -> str:
    return digest(code_digest(), [(file.absolute(), file_stamp(file)) for file in files], settings)

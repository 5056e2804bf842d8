"""A file of predictions that a later job can go on with."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from vl_lightning import locks
from vl_lightning.files import json_line, naming, set_aside
from vl_lightning.record import Record

Line = dict[str, Any]


def is_stream(path: Path) -> bool:
    """A pipe or a device is written to, and never replaced. /dev/stdout may lead to a file all the same."""
    return path.exists() and not (path.is_file() or path.is_dir()) or path.parent in (Path("/dev"), Path("/dev/fd"))


def write_lines(path: Path, lines: Iterable[Line]) -> None:
    with ExitStack() as stack:
        if not is_stream(path):
            path = path.resolve()
            path = stack.enter_context(Record(path.parent).writing(path))
        with path.open("a", encoding="utf-8") as file:
            file.writelines(map(json_line, lines))


def read_lines(path: Path) -> list[Line]:
    with path.open("rb") as file:
        return [json.loads(line) for line in file]


class PredictionFile:
    """`job` stands for the weights, rows and settings. `id_of` gives the id of an input row."""

    def __init__(self, path: Path, job: str, rows: int, id_of: Callable[[int], object]) -> None:
        self.lines = 0
        self._path = path
        self._held = ExitStack()
        if not is_stream(path):
            self._path = path.resolve()
            self._held.enter_context(locks.exclusive_file(self._path, "--output"))
            self._take_up(f"job {job}", rows, id_of)
        self._file = self._held.enter_context(self._path.open("ab"))

    def add(self, lines: list[Line]) -> None:
        with naming(self._path):
            self._file.write("".join(map(json_line, lines)).encode())
            self._file.flush()
        self.lines += len(lines)

    def close(self) -> None:
        self._held.close()

    def _take_up(self, job: str, rows: int, id_of: Callable[[int], object]) -> None:
        """The record names the job in place of a digest, so that no other job takes the file for its own."""
        path = self._path
        record = Record(path.parent)
        if path.exists() and path.stat().st_size:
            whole = _whole_lines(path, rows, id_of) if record.expected(path) == [job] else None
            if whole is None:
                set_aside(path)
            else:
                self.lines, size = whole
                if size < path.stat().st_size:
                    os.truncate(path, size)
        record.expect(path, job)


def _whole_lines(path: Path, rows: int, id_of: Callable[[int], object]) -> tuple[int, int] | None:
    """How many there are, and their bytes. None if the file holds anything but these and the start of the next."""
    count = 0
    size = 0
    with path.open("rb") as file:
        for text in file:
            beginning = b'{"row": %d, "id": ' % count
            if count == rows or not (text.startswith(beginning) or beginning.startswith(text)):
                return None
            if not text.endswith(b"\n"):
                break
            if _id_in(text) != [id_of(count)]:
                return None
            count += 1
            size += len(text)
    return count, size


def _id_in(text: bytes) -> list[object]:
    with suppress(ValueError):
        return [json.loads(text)["id"]]
    return []

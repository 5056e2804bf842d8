"""Which files of a folder we wrote. Only those are ever replaced, removed or uploaded, and only while unchanged."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vl_lightning.errors import UserError
from vl_lightning.files import (
    atomic_file,
    atomic_folder,
    digest,
    file_digest,
    json_line,
    json_text,
    naming,
    read_json,
    remove,
    set_aside,
    workspace,
    write_json,
)
from vl_lightning.migrations import is_unrecorded_output

RECORD = ".vl_lightning.files.json"
STATE = "state.json"
"""A checkpoint's record: it lists the other files, and has a checksum of its own."""
CARD = "README.md"

Entries = dict[str, list[str]]
"""By relative name: the digests that a file of ours may have. A write is noted beforehand, so a kill leaves one."""


class Record:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def listed(self) -> list[str]:
        """The relative names of our files that are as we wrote them."""
        return [name for name, digests in self._entries().items() if _digest_of(self.folder / name) in digests]

    def changed(self) -> list[str]:
        """Those of our files that have been changed or removed."""
        listed = set(self.listed())
        return [name for name in self._entries() if name not in listed]

    def strangers(self) -> list[Path]:
        """All else in the folder: files, links and empty folders."""
        ours = {RECORD, *self.listed()}
        return [path for path in _leaves(self.folder) if self._name(path) not in ours]

    def knows(self, path: Path) -> bool:
        """Whether a run wrote the file, whatever has been done to it since."""
        return self._name(path) in self._entries() or is_unrecorded_output(path)

    def owns(self, path: Path) -> bool:
        return _digest_of(path) in self.expected(path)

    def expected(self, path: Path) -> list[str]:
        return self._entries().get(self._name(path), [])

    def expect(self, path: Path, *digests: str) -> None:
        self._write(self._entries() | {self._name(path): list(digests)})

    def note_all(self) -> None:
        """For a folder that we have just filled."""
        self._write({self._name(path): [file_digest(path)] for path in _leaves(self.folder) if path.is_file()})

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Yields a draft, which then becomes the file."""
        with atomic_file(path) as draft:
            yield draft
            before = [file_digest(path)] if self.owns(path) else []
            if not before and os.path.lexists(path):
                set_aside(path)
            self.expect(path, *before, file_digest(draft))

    def write_text(self, path: Path, text: str) -> None:
        with self.writing(path) as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")  # JSON can hold half of a surrogate pair

    def write_json(self, path: Path, value: Any) -> None:
        self.write_text(path, json_text(value))

    def append_line(self, path: Path, value: Any) -> None:
        """For a log that is never replaced."""
        if os.path.lexists(path) and not self.knows(path):
            set_aside(path)
        self.expect(path)
        with naming(path), path.open("a", encoding="utf-8") as file:
            file.write(json_line(value))

    def remove(self, path: Path) -> None:
        """Frees the name, if a run wrote the file."""
        if self.owns(path):
            path.unlink()
        elif os.path.lexists(path) and self.knows(path):
            set_aside(path)
        if self._name(path) in (entries := self._entries()):
            del entries[self._name(path)]
            self._write(entries)

    def hand_over(self, path: Path, other: "Record") -> None:
        """Moves a file into the other folder, with its entry."""
        entries = self._entries()
        other.expect(other.folder / path.name, *entries.pop(self._name(path), []))
        path.rename(other.folder / path.name)
        self._write(entries)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _entries(self) -> Entries:
        stored = _stored_entries(self.folder / RECORD)
        return _checkpoint_entries(self.folder / STATE) if stored is None else stored

    def _write(self, entries: Entries) -> None:
        path = self.folder / RECORD
        if os.path.lexists(path) and _stored_entries(path) is None:
            set_aside(path)
        write_json(path, {"vl_lightning_files": entries})


@contextmanager
def recorded_folder(path: Path, contested: bool = False) -> Iterator[Path]:
    """Yields a draft of a model's folder, which gets its record and then takes the place of `path`."""
    with atomic_folder(path, contested, retire) as draft:
        yield draft
        Record(draft).note_all()


def retire(old: Path, new: Path) -> None:
    """What the user added to a folder goes into its successor. One whose weights are not ours is set aside whole."""
    if old.is_symlink() and (new.parent / old.readlink() / STATE).is_file():  # ModelCheckpoint's link to its last
        old.unlink()
        return
    record = Record(old)
    edited = [name for name in record.changed() if name != CARD and os.path.lexists(old / name)]
    if old.is_symlink() or edited or not record.listed():
        set_aside(old, new)
        return
    for stranger in record.strangers():
        target = new / stranger.relative_to(old)
        target.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(target) and target != new / CARD:
            set_aside(stranger, target)
        else:
            stranger.replace(target)
    old.rename(old.with_name("retired"))  # the workspace takes it along


def remove_folder(path: Path) -> bool:
    """Removes a folder if all in it is ours. A kill leaves no half of it under its name."""
    if path.is_symlink() or not path.is_dir() or Record(path).strangers():
        return False
    with workspace(path) as scratch:
        remove(path.rename(scratch / "retired"))
    return True


def _leaves(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink() and any(path.iterdir()):
            yield from _leaves(path)
        else:
            yield path


def _digest_of(path: Path) -> str | None:
    """We write no links."""
    return file_digest(path) if path.is_file() and not path.is_symlink() else None


def _stored_entries(path: Path) -> Entries | None:
    with suppress(UserError):
        match read_json(path):
            case {"vl_lightning_files": dict(entries)}:
                return {name: list(digests) for name, digests in entries.items() if _is_entry(name, digests)}
    return None


def _checkpoint_entries(path: Path) -> Entries:
    with suppress(UserError):
        state = read_json(path)
        if state.pop("checksum", None) == digest(state):
            listed = {name: [content] for name, content in state["files"].items() if _is_entry(name, [content])}
            return listed | {path.name: [file_digest(path)]}
    return {}


def _is_entry(name: str, digests: object) -> bool:
    """A record that came with a folder must not reach out of it."""
    return isinstance(digests, list) and not Path(name).is_absolute() and ".." not in Path(name).parts

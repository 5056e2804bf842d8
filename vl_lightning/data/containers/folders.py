"""Media files as rows: alone, in folders named after classes, or beside a caption. Also inside a tar shard."""

import json
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

from vl_lightning.data import limits
from vl_lightning.data.containers.stored import StoredTable
from vl_lightning.data.containers.streams import Rows
from vl_lightning.data.containers.table import fingerprint_of
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.errors import RowError, UserError

_NO_ROW = re.compile(r"(?:readme|licen[sc]e|notice|citation)(?:\.\w+)?|thumbs\.db|desktop\.ini|.*\.md", re.IGNORECASE)
_TEXTS = {"txt": "caption", "text": "caption", "caption": "caption", "cls": "answer"}
_YOLO_LABEL = re.compile(r"\d+(?: [01]?\.\d+){4}")


def visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def open_media(files: list[Path], root: Path | None, name: str, cache: Path) -> StoredTable:
    """Where no file has a caption, the folders under `root` are classes."""
    files = sorted(file.absolute() for file in files if not _NO_ROW.fullmatch(file.name))
    texts = [file for file in files if _is_text(file.suffix[1:])]
    stems = defaultdict(list)
    for file in texts:
        stems[file.with_suffix("")].append(file)
    media = sorted(set(files) - set(texts))
    described = {stem for file in media for stem in (file, file.with_suffix(""))}  # a.txt, or a.jpg.txt

    def rows() -> Rows:
        for file in media:
            beside = stems.get(file.with_suffix(""), []) + stems.get(file, [])
            try:
                record = {"id": str(file.relative_to(root.absolute()) if root else file)}
                record |= {"video" if kind_of(file.name) == "video" else "image": str(file)}
                if root and file.parent != root.absolute() and not texts:
                    record["answer"] = file.parent.name
                for text in beside:
                    record |= _text_values(text.suffix[1:], text.read_bytes())
                yield str(file), json.dumps(record)
            except RowError as error:
                yield str(file), error
        for stem in sorted(stems.keys() - described):
            yield str(stems[stem][0]), RowError("no media", "no image or video has its name", "Add one, or move it.")

    return StoredTable(name, None, fingerprint_of(texts, media, root), cache, rows)


class TarTable(StoredTable):
    """A WebDataset shard. Files with one name up to the first dot are one row. They are read where they lie."""

    def __init__(self, path: Path, cache: Path) -> None:
        self._shard, self._stamp = path.absolute(), fingerprint_of([path])
        super().__init__(str(path), self._shard.parent, fingerprint_of([path], str(path)), cache, self._members)

    def record(self, index: int) -> dict[str, Any]:
        if fingerprint_of([self._shard]) != self._stamp:
            raise UserError(f"{self.name} changed while it was in use. Start again to read the new version.")
        members = super().record(index)
        record: dict[str, Any] = {"id": members.pop("")}
        limits.check_row_size(sum(size for _, size in members.values()))
        with self._shard.open("rb") as file:
            for ending, (offset, size) in members.items():
                content, kind = os.pread(file.fileno(), size, offset), kind_of(f"a.{ending}")
                if _is_text(ending):
                    record |= _text_values(ending, content)
                else:
                    record[kind if kind and kind not in record else ending] = {"bytes": content}
        return record

    def _members(self) -> Rows:
        samples: dict[str, dict[str, Any]] = {}
        try:
            with tarfile.open(self._shard, "r:") as shard:
                for member in _files(shard):
                    path = PurePath(member.name)
                    stem, _, ending = path.name.partition(".")
                    key = str(path.with_name(stem))
                    samples.setdefault(key, {"": key})[ending.lower() or "file"] = [member.offset_data, member.size]
        except tarfile.TarError as error:
            raise UserError(f"{self.name} is damaged, cut short or compressed ({error}). Give a plain .tar.") from None
        for key, members in samples.items():
            yield f"{self.name}:{key}", json.dumps(members)


def _files(shard: tarfile.TarFile) -> Iterable[tarfile.TarInfo]:
    names = ((member, PurePath(member.name).name) for member in shard if member.isfile())
    return (member for member, name in names if not name.startswith(".") and not _NO_ROW.fullmatch(name))


def _is_text(ending: str) -> bool:
    return ending.lower() in (*_TEXTS, "json")


def _text_values(ending: str, content: bytes) -> dict[str, Any]:
    try:
        text = content.decode(json.detect_encoding(content)).strip()
    except UnicodeError:
        raise RowError("wrong encoding", f"its .{ending} file is not UTF-8", "Save it as UTF-8.") from None
    if _YOLO_LABEL.match(text):
        raise RowError("labels as a caption", limits.brief(text), "For YOLO's labels, give the dataset's data.yaml.")
    if ending.lower() in _TEXTS:
        return {_TEXTS[ending.lower()]: text}
    values = limits.parse_json(text)
    return values if isinstance(values, dict) else {"json": values}

"""Media files as rows: alone, in folders named after classes, or with a caption. Also inside a tar shard."""

import json
import os
import tarfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from vl_lightning.data import limits
from vl_lightning.data.containers.decoding import text_of
from vl_lightning.data.containers.listing import IMAGE_FOLDER, Partners, is_media, is_no_data
from vl_lightning.data.containers.splits import Request
from vl_lightning.data.containers.stored import StoredTable
from vl_lightning.data.containers.streams import shapes_as_text
from vl_lightning.data.containers.table import Rows, fingerprint_of
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.errors import RowError, UserError, require

_TEXTS = {"txt": "caption", "text": "caption", "caption": "caption", "cls": "answer"}
_MAY_ANNOTATE = {".xml", ".mat", ".yaml", ".yml", ".npy", ".npz", ".pkl", ".h5", ".pts", ".geojson", ".lst", ".odgt"}
_READABLE = "Export them as COCO, Pascal VOC, YOLO, or as CVAT, Label Studio or LabelMe save them"


def open_media(files: list[Path], root: Path | None, name: str, request: Request) -> StoredTable:
    """Where no file has a caption, the folders under `root` are classes."""
    files = sorted(file for file in files if file.name.lower() != "classes.txt")
    texts = [file for file in files if _is_text(file.suffix[1:])]

    def rows() -> Rows:
        media = [file for file in files if is_media(file.name)]
        partners = Partners(media)
        described: dict[Path, list[Path]] = defaultdict(list)
        for text in texts:
            for file in partners.of(text):
                described[file].append(text)
        strays = sorted(set(files).difference(media, *described.values()))
        if request.predicting:
            strays = [file for file in strays if not _may_annotate(file, partners, bool(described))]
        for file in strays:
            require(
                not _may_annotate(file, partners, bool(described)),
                f"{name} has files beside its media that may be annotations, and are in no form that we know, such "
                f"as {file}. {_READABLE}. If they mean nothing, move them out of it.",
            )
        has_classes = root is not None and not described and _has_classes(media, root, request)
        for file in media:
            record = {"id": str(file.relative_to(root) if root else file), str(kind_of(file.name)): str(file)}
            if has_classes and file.parent != root:
                record["answer"] = file.parent.name
            try:
                contents = [(text, text.read_bytes()) for text in described.get(file, ())]
                yield str(file), json.dumps(_with_texts(record, contents, request))
            except RowError as error:
                yield str(file), error
        for file in strays:
            detail = "no image or video has its name" if _is_text(file.suffix[1:]) else "it is no image or video"
            yield str(file), RowError("no media", detail, "Add one with its name, or move it.")

    fingerprint = fingerprint_of(texts, files, root, request.settings)
    return StoredTable(name, None, fingerprint, request.cache, rows)


def _may_annotate(file: Path, partners: Partners, has_captions: bool) -> bool:
    if _is_text(file.suffix[1:]):
        return not has_captions
    return file.suffix.lower() in _MAY_ANNOTATE or bool(partners.of(file))


def _has_classes(media: list[Path], root: Path, request: Request) -> bool:
    folders = sorted({file.parent for file in media} - {root})
    image_folders = [folder for folder in folders if IMAGE_FOLDER.fullmatch(folder.name)]
    if len(image_folders) == len(folders):
        return False
    is_nested = len({folder.parent for folder in folders}) > 1
    if request.predicting:
        return not (image_folders or is_nested)
    for folder in image_folders:
        other = next(other for other in folders if other not in image_folders)
        raise UserError(
            f"{folder} and {other} are no classes: the second may hold masks or other annotations. {_READABLE}."
        )
    for folder in folders if is_nested else ():
        if len(folder.relative_to(root).parts) > 1:
            raise UserError(
                f"Cannot tell whether {folder.name!r} or {folder.parent.name!r} is the class of the files in {folder}. "
                "Give the folder that holds the classes' folders, and put each class's files directly in its own."
            )
    return True


class TarTable(StoredTable):
    """A WebDataset shard. Files with one name up to the first dot are one row. They are read where they lie."""

    def __init__(self, path: Path, request: Request) -> None:
        self._shard = path.absolute()
        self._stamp = fingerprint_of([path])
        self._request = request
        super().__init__(str(path), self._shard.parent, fingerprint_of([path], str(path)), request.cache, self._members)

    def record(self, index: int) -> dict[str, Any]:
        if fingerprint_of([self._shard]) != self._stamp:
            raise UserError(f"{self.name} changed while it was in use. Start again to read the new version.")
        members = super().record(index)
        record: dict[str, Any] = {"id": members.pop("")}
        limits.check_row_size(sum(size for _, size in members.values()))
        texts = []
        with self._shard.open("rb") as file:
            for ending, (offset, size) in members.items():
                content = os.pread(file.fileno(), size, offset)
                kind = kind_of(f"a.{ending}")
                if _is_text(ending):
                    texts.append((PurePath(f"{record['id']}.{ending}"), content))
                else:
                    record[kind if kind and kind not in record else ending] = {"bytes": content}
        return _with_texts(record, texts, self._request)

    def _members(self) -> Rows:
        samples: dict[str, dict[str, Any]] = {}
        try:
            with tarfile.open(self._shard, "r:") as shard:
                for member in shard:
                    path = PurePath(member.name)
                    if not member.isfile() or is_no_data(path.name):
                        continue
                    stem, _, ending = path.name.partition(".")
                    key = str(path.with_name(stem))
                    sample = samples.setdefault(key, {"": key})
                    ending = ending.lower() or "file"
                    require(
                        ending not in sample, f"{self.name} holds {path} twice. Give each row's files their own name."
                    )
                    sample[ending] = [member.offset_data, member.size]
        except tarfile.TarError as error:
            raise UserError(f"{self.name} is damaged, cut short or compressed ({error}). Give a plain .tar.") from None
        for key, members in samples.items():
            yield f"{self.name}:{key}", json.dumps(members)


def _is_text(ending: str) -> bool:
    return ending.lower() in (*_TEXTS, "json")


def _with_texts(record: dict[str, Any], files: Iterable[tuple[PurePath, bytes]], request: Request) -> dict[str, Any]:
    """A JSON file adds keys. It may give the id, but replaces neither the media nor another file's text."""
    added: dict[str, Any] = {}
    texts: dict[str, str] = {}
    for path, content in files:
        text = text_of(content, path).strip()
        key = _TEXTS.get(path.suffix[1:].lower())
        if key is None:
            values = limits.parse_json(text)
            added |= values if isinstance(values, dict) else {"json": values}
        elif fault := shapes_as_text(text, request):
            raise fault
        elif texts.setdefault(key, text) != text:
            raise RowError("two captions", f"{path} and another file of its name differ", "Move one out of the folder.")
    return added | record | texts | {"id": added.get("id", record["id"])}

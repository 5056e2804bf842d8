"""A file that is one JSON object: around a list of rows, with a row under each key, an annotation file, or one row."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vl_lightning.data.containers.annotations import coco, label_studio
from vl_lightning.data.containers.annotations.records import picture_rows
from vl_lightning.data.containers.splits import Request, part_to_read, require_no_parts
from vl_lightning.data.containers.stored import StoredTable
from vl_lightning.data.containers.table import Remarked, Rows
from vl_lightning.data.layouts import keys
from vl_lightning.data.limits import brief
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.errors import RowError, UserError, require

Object = dict[str, Any]

_OF_A_ROW = {*keys.CHAT, *keys.QUESTION, *keys.ANSWER, "image", "video", "texts", "detections", "answers", "chosen"}
_NO_ROWS = {"licenses", "categories"}


def unwrapped_rows(table: StoredTable, path: Path, request: Request) -> Rows:
    source = request.source
    try:
        text = table.text(0)
        content = _parsed(text, table.name, keep_outlines=False)
    except RowError as error:
        yield table.where(0), error
        return
    if not source.records and coco.is_coco(content):
        require_no_parts(table.name, request)
        yield from coco.rows(content, table.name, path, request)
        return
    if label_studio.is_task(content, table.name):
        require_no_parts(table.name, request)
        yield from picture_rows(label_studio.read(table), request)
        return
    if '"segmentation"' in text:  # here they are the user's data
        content = _parsed(text, table.name, keep_outlines=True)
    if _is_columns(content):
        require_no_parts(table.name, request)
        for place, cells in enumerate(zip(*content.values(), strict=True)):
            yield f"{table.name} row {place + 1}", json.dumps(dict(zip(content, cells, strict=True)))
        return
    parts = dict(_parts(content, request))
    if not source.records and (_is_row(content, request) or not parts):
        require_no_parts(table.name, request)
        yield table.where(0), text
        return
    names = [name for name in parts if name not in _NO_ROWS or name == source.records]
    name = part_to_read(names, request, table.name)
    if name is None:
        likely = (
            request.split if request.split in parts else max(parts, key=lambda key: len(parts[key]), default="data")
        )
        raise UserError(
            f"{table.name} has these lists of objects: {', '.join(parts) or 'none'}. Name the one with the rows in "
            f"the source, as in `records: {likely}`."
        )
    around = [key for key in content if name and key != name.partition(".")[0] and key not in parts]
    for key in around:
        require(
            keys.plain(key) not in keys.SYSTEM or source.system or request.ignores(key),
            f"{table.name} has `{key}` beside its rows. Give it as the source's `system`, or add `ignore: [{key}]`.",
        )
    notes = [f"these keys beside the rows are unused: {', '.join(around[:20])}"] if around else []
    for label, row in _placed(parts[name]):
        yield (
            f"{table.name}:{name}[{label}]",
            Remarked(row, notes).to_json() if isinstance(row, dict) else json.dumps(row),
        )


def _parsed(text: str, name: str, keep_outlines: bool) -> Object:
    def build(pairs: list[tuple[str, Any]]) -> Object:
        entry = dict(pairs)
        if len(entry) < len(pairs):
            [(key, count)] = Counter(key for key, _ in pairs).most_common(1)
            raise UserError(f"An object in {name} has the key {brief(key)} {count} times. Rename all but one.")
        return entry if keep_outlines else coco.without_outline(entry)

    try:
        return json.loads(text, strict=False, object_pairs_hook=build)
    except UserError:
        raise
    except (ValueError, RecursionError):  # reading it as a row gives the cause
        return {}


def _is_row(value: object, request: Request) -> bool:
    if not isinstance(value, dict):
        return False
    named = {name.partition(".")[0] for name in request.source.columns.values()}
    return any(key in named or keys.plain(key) in _OF_A_ROW for key in value)


def _is_columns(content: Object) -> bool:
    """As {"question": [...], "answer": [...]}."""
    if not all(isinstance(column, list) for column in content.values()):
        return False
    questions: list[Any] = next((content[key] for key in keys.QUESTION if key in content), [])
    lengths = set(map(len, content.values()))
    return len(lengths) == 1 and bool(questions) and all(isinstance(question, str) for question in questions)


def _parts(owner: Object, request: Request, path: tuple[str, ...] = ()) -> Iterator[tuple[str, list[Any] | Object]]:
    """By their dotted paths: the lists of objects, and the objects that have a row under each key."""
    if _is_keyed(owner, request):
        yield ".".join(path), owner
        return
    for key, value in owner.items():
        if _is_objects(value):
            yield ".".join((*path, key)), value
        elif isinstance(value, dict) and len(path) < 8:
            yield from _parts(value, request, (*path, key))


def _is_objects(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _is_keyed(owner: Object, request: Request) -> bool:
    if not owner or any(map(_is_objects, owner.values())):
        return False
    rows = sum(bool(kind_of(key)) or _is_row(value, request) or _names_media(value) for key, value in owner.items())
    return 2 * rows >= len(owner)


def _names_media(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(item, str) and kind_of(item) for item in value.values())


def _placed(part: list[Any] | Object) -> Iterator[tuple[int | str, Any]]:
    if isinstance(part, list):
        yield from enumerate(part)
        return
    for key, value in part.items():
        kind = kind_of(key)
        if kind and not isinstance(value, dict):
            value = {"caption": value}
        if isinstance(value, dict):
            has_media = _names_media(value)
            has_id = any(keys.plain(name) in keys.ID for name in value)
            value = ({} if has_id else {"id": key}) | ({kind: key} if kind and not has_media else {}) | value
        yield key, value

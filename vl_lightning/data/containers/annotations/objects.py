"""Hugging Face's `objects` column, in any table: a box and a class for each object of a row's image."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vl_lightning.data.containers.annotations.form import Picture, is_set, number, rectangle, size_of
from vl_lightning.data.containers.annotations.records import picture_record
from vl_lightning.data.containers.splits import Request
from vl_lightning.data.containers.table import Remarked, Table
from vl_lightning.data.layouts import RowReader, keys
from vl_lightning.data.layouts.values import as_dicts
from vl_lightning.data.limits import brief
from vl_lightning.data.media import probe_image
from vl_lightning.data.row import Image
from vl_lightning.errors import RowError, UserError, require

Entry = dict[str, Any]
Box = tuple[float, float, float, float]
"""x, y, width and height."""

_FORMATS = {"xywh": "x, y, width, height", "xyxy": "two corners", "cxcywh": "the centre, width and height"}
_LISTS = ("bbox", "bboxes", "box", "boxes")
_NAMED = {
    ("x", "y", "width", "height"): "xywh",
    ("x", "y", "w", "h"): "xywh",
    ("left", "top", "width", "height"): "xywh",
    ("xmin", "ymin", "xmax", "ymax"): "xyxy",
    ("x_min", "y_min", "x_max", "y_max"): "xyxy",
    ("x1", "y1", "x2", "y2"): "xyxy",
}
_LABELS = (
    "label",
    "labels",
    "category",
    "categories",
    "class",
    "classes",
    "name",
    "names",
    "category_name",
    "class_name",
    "category_id",
    "class_id",
)
_READ = {*_LISTS, *_LABELS, *(name for names in _NAMED for name in names), "area", "iscrowd"}
_ANSWERED = {*keys.CHAT, *keys.ANSWER, "answers", "texts", "detections", "chosen"}
_RECORDS_TESTED = 200


def with_objects_as_boxes(tables: list[Table], request: Request) -> list[Table]:
    key = request.source.columns.get("objects", "objects")
    if request.names_the_answer or request.ignores(key) or not _has_boxes(tables[0], key):
        require(
            not request.source.box_format,
            f"`box_format` is for `objects`, and {request.source.path} has none.",
        )
        return tables
    box_format, in_fractions = _convention(tables, key, request)
    return [ObjectsTable(table, key, request, box_format, in_fractions) for table in tables]


class ObjectsTable(Table):
    def __init__(self, table: Table, key: str, request: Request, box_format: str, in_fractions: bool) -> None:
        fingerprint = table.fingerprint and f"{table.fingerprint}-{box_format}-{in_fractions}"
        super().__init__(table.name, table.folder, fingerprint)
        self.table = table
        self._key = key
        self._request = request
        self._format = box_format
        self._in_fractions = in_fractions

    def __len__(self) -> int:
        return len(self.table)

    def where(self, index: int) -> str:
        return self.table.where(index)

    def record(self, index: int) -> Entry:
        record = self.table.record(index)
        if not _is_boxed(record, self._key):
            return record
        picture = Picture("", values=record | {self._key: []}, in_fractions=self._in_fractions)
        picture.id = None if record.keys() & keys.ID else picture.values.pop("image_id", None)
        picture.is_labelled = record[self._key] is not None
        with picture.reading(f"Give each of `{self._key}` a bbox of four numbers, and a category."):
            picture.size = size_of(record.get("width"), record.get("height"))
            for entry in _entries(record, self._key):
                self._add(picture, entry)
        result = picture_record(picture, self._request, has_boxes=True, fields=[])
        if isinstance(record, Remarked):
            result.notes += record.notes
            result.faults = record.faults
        return result

    def _add(self, picture: Picture, entry: Entry) -> None:
        if is_set(entry.get("iscrowd")):
            picture.left_out.add("crowd")
            return
        values, box_format = _values(entry)
        if box_format is None:
            picture.notes.add(f"`{self._key}.bbox` is read as {_FORMATS[self._format]}")
        if unused := entry.keys() - _READ:
            picture.notes.add(f"these keys of `{self._key}` are unused: {', '.join(sorted(unused))}")
        labels = [entry[key] for key in _LABELS if entry.get(key) is not None]
        label = next((label for label in labels if isinstance(label, str)), labels[0] if labels else None)
        if isinstance(label, int):
            picture.notes.add("the objects' classes have no names, so their numbers are learned")
        picture.add(label, rectangle(*_as_box(values, box_format or self._format)))


def _has_boxes(table: Table, key: str) -> bool:
    for record in table.readable(range(min(len(table), _RECORDS_TESTED))):
        if record.get(key) is not None or _is_answered(record) or key not in record:
            return _is_boxed(record, key)
    return False


def _is_answered(record: Entry) -> bool:
    return any(record.get(name) is not None for name in _ANSWERED)


def _is_boxed(record: Entry, key: str) -> bool:
    """As against ms-swift's `objects`, which fill the tags of a chat."""
    if key not in record or _is_answered(record):
        return False
    try:
        entries = _entries(record, key)
    except RowError:
        return isinstance(record[key], dict) and bool(record[key].keys() & _LISTS)
    return all(_has_box(entry) and "ref" not in entry for entry in entries[:1])


def _has_box(entry: Entry) -> bool:
    return bool(entry.keys() & _LISTS) or any(entry.keys() >= set(names) for names in _NAMED)


def _entries(record: Entry, key: str) -> list[Entry]:
    value = record[key]
    if isinstance(value, dict) and any(isinstance(column, list) for column in value.values()):
        columns = {name: column for name, column in value.items() if column is not None}
        return as_dicts(columns, key)
    return as_dicts(value, key)


def _values(entry: Entry) -> tuple[list[float], str | None]:
    """A box's four numbers, and their format where their keys tell it."""
    box = next((entry[key] for key in _LISTS if entry.get(key) is not None), entry)
    if isinstance(box, dict):
        for names, box_format in _NAMED.items():
            if all(box.get(name) is not None for name in names):
                return [number(box[name]) for name in names], box_format
        raise KeyError("bbox")
    if len(box) != 4:
        raise ValueError(f"a bbox is {brief(box)}")
    return list(map(number, box)), None


def _as_box(values: list[float], box_format: str) -> Box:
    x, y, third, fourth = values
    if box_format == "xyxy":
        return x, y, third - x, fourth - y
    if box_format == "cxcywh":
        return x - third / 2, y - fourth / 2, third, fourth
    return x, y, third, fourth


def _convention(tables: list[Table], key: str, request: Request) -> tuple[str, bool]:
    """The format that best fits the images' sizes and the objects' areas, and whether the numbers are fractions."""
    step = max(sum(map(len, tables)) // _RECORDS_TESTED, 1)
    tested = []
    largest = []
    for table in tables:
        for record in table.readable(range(0, len(table), step)):
            with suppress(ValueError, LookupError, TypeError):  # a bad row, which the index will list
                boxes = [(*_values(entry), entry.get("area")) for entry in _entries(record, key)]
                largest += [max(values) for values, _, _ in boxes]
                if unnamed := [(values, area) for values, box_format, area in boxes if box_format is None]:
                    tested.append((unnamed, _image_size(record, key, table, request)))
    in_fractions = bool(largest) and max(largest) <= 1.05
    if request.source.box_format or not tested:
        return request.source.box_format or "xywh", in_fractions
    candidates = list(_FORMATS) if in_fractions else ["xywh", "xyxy"]
    merits: Counter[str] = Counter()
    for unnamed, size in tested:
        for values, area in unnamed:
            for box_format in candidates:
                box = _as_box(values, box_format)
                merits[box_format] += _merit(box, (1, 1), None) if in_fractions else _merit(box, size, area)
    (best, merit), (second, second_merit) = merits.most_common(2)
    if merit == second_merit and not request.predicting:
        raise UserError(
            f"The boxes in `{key}` of {request.source.path}, such as {tested[0][0][0][0]}, fit their images both as "
            f"{_FORMATS[best]} and as {_FORMATS[second]}. Add `box_format: {best}` or "
            f"`box_format: {second}` to the source."
        )
    return best, in_fractions


def _merit(box: Box, size: tuple[float, float] | None, area: object) -> int:
    """-1 for a box that cannot be right, and 1 for one whose area is the stated one."""
    x, y, width, height = box
    if width <= 0 or height <= 0:
        return -1
    if size and (min(x / size[0], y / size[1]) < -0.02 or max((x + width) / size[0], (y + height) / size[1]) > 1.02):
        return -1
    if not isinstance(area, int | float) or area <= 0:
        return 0
    if area > (width + 1) * (height + 1) * 1.02:  # a smaller area may be that of an outline
        return -1
    return int(area >= (width - 1) * (height - 1) * 0.98)


def _image_size(record: Entry, key: str, table: Table, request: Request) -> tuple[float, float] | None:
    with suppress(ValueError):
        if size := size_of(record.get("width"), record.get("height")):
            return size
        read = RowReader(replace(request.source, prompt="?"), table.folder, predicting=True)
        images = [item for item in read(record | {key: []}).media if isinstance(item, Image)]
        return probe_image(images[0]) if images else None
    return None

"""Label Studio's JSON export, and its tasks before they are labelled."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vl_lightning.data.containers.annotations.finding import spellings_of
from vl_lightning.data.containers.annotations.form import Picture, Point, ellipse, number, points_of, rectangle, size_of
from vl_lightning.data.containers.listing import is_media
from vl_lightning.data.containers.table import Table
from vl_lightning.data.layouts import keys
from vl_lightning.errors import RowError, require

Entry = dict[str, Any]

_LISTS = ("annotations", "completions", "predictions")
_SHAPES = ("rectangle", "polygon", "ellipse")
_ANSWERS = ("choices", "textarea", "taxonomy", "number", "rating", "datetime")
_LEFT_OUT = {"keypoint": "point", "brush": "mask", "bitmask": "mask", "magicwand": "mask", "vector": "line"}


def is_task(record: Entry, name: str) -> bool:
    first_items = [value[0] for value in record.values() if isinstance(value, list) and value]
    require(
        "annotation_id" not in record or not any(isinstance(item, dict) and "x" in item for item in first_items),
        f"{name} is Label Studio's JSON-MIN, which does not tell its boxes' kinds. Export the project as JSON.",
    )
    if not isinstance(record.get("data"), dict) or record.keys() & {*keys.ALL} - {"id"}:
        return False
    if any(isinstance(record.get(key), list) for key in _LISTS):
        return True
    return record.keys() <= {"id", "data", "meta"} and any(map(_is_media, record["data"].values()))


def read(table: Table) -> Iterator[Picture]:
    for index in range(len(table)):
        picture = Picture(table.where(index), in_fractions=True)
        with picture.reading("Export the project again as JSON."):
            task = table.record(index)
            picture.id = task.get("id")
            picture.where += "" if picture.id is None else f" task {picture.id}"
            _read_task(picture, task)
        yield picture


def _is_media(value: object) -> bool:
    return isinstance(value, str) and bool(value) and (is_media(value) or is_media(spellings_of(value)[0]))


def _read_task(picture: Picture, task: Entry) -> None:
    data = task["data"]
    done = [entry for entry in task.get("annotations") or task.get("completions") or () if not _is_cancelled(entry)]
    # The one that a reviewer marked as right, else the newest.
    chosen: Entry = max(
        reversed(done), key=lambda entry: (bool(entry.get("ground_truth")), entry.get("updated_at") or ""), default={}
    )
    results = chosen.get("result") or []
    media = [key for key, value in data.items() if _is_media(value)] or [key for key in data if key == "image"]
    drawn_on = {result.get("to_name") for result in results if "original_width" in result}
    key = next((key for key in media if key in drawn_on), media[0] if media else None)
    picture.image = data.get(key)
    picture.values = {name: value for name, value in data.items() if name != key}
    picture.origin["task"] = data
    picture.is_labelled = bool(done)
    if len(done) > 1:
        picture.notes.add("of a task's several annotations, the ground truth or else the newest is learned")
    if len(drawn_on) > 1 or drawn_on and len(media) > 1 and key not in drawn_on:
        detail = f"the task has boxes, and the images {', '.join(media)}"
        raise RowError("several images", detail, "Keep only the labelled one under the task's `data`.")

    regions: dict[object, list[Entry]] = defaultdict(list)
    for place, result in enumerate(results):
        if result["type"] == "relation":
            picture.notes.add("relations between regions are left out")
        elif result["type"] not in _ANSWERS or result["value"].keys() & {"x", "points"}:
            regions[result.get("id", place)].append(result)
        else:
            picture.answers[result["from_name"]] = _answer(result)
            picture.origin["is_typed"] = result["type"] == "textarea"
    for parts in regions.values():
        _add_region(picture, parts)


def _is_cancelled(annotation: Entry) -> bool:
    return bool(annotation.get("was_cancelled") or annotation.get("skipped"))


def _answer(result: Entry) -> str:
    kind = result["type"]
    value = result["value"]["text" if kind == "textarea" else kind]
    if not isinstance(value, list):
        return str(value)
    items = [" > ".join(item) if isinstance(item, list) else item for item in value]  # a path of nested choices
    return ("\n" if kind == "textarea" else ", ").join(items)


def _add_region(picture: Picture, parts: list[Entry]) -> None:
    """A region's shape, labels and text may be results of their own, with one id."""
    shape = next((part for part in parts if part["type"].removesuffix("labels") in _SHAPES), parts[0])
    kind = shape["type"].removesuffix("labels")
    if not kind and "width" in shape["value"]:
        kind = "rectangle"
    if kind not in _SHAPES:
        picture.left_out.add(_LEFT_OUT.get(kind, kind or "span"))
        return
    picture.size = size_of(shape.get("original_width"), shape.get("original_height"))
    if shape["type"] == "rectanglelabels":
        picture.origin["control"] = [shape.get("from_name"), shape.get("to_name")]
    labels = [label for part in parts if part["type"].endswith("labels") for label in part["value"][part["type"]]]
    text = "\n".join(_answer(part) for part in parts if part["type"] in _ANSWERS)
    points = _outline(kind, shape["value"], picture.size)
    for label in labels or [text]:
        picture.add(label, points, text if labels else None)


def _outline(kind: str, value: Entry, size: tuple[float, float] | None) -> list[Point]:
    """As fractions. The file has percentages, but shapes turn in pixels."""
    if kind == "polygon":
        return [(x / 100, y / 100) for x, y in points_of(part for point in value["points"] for part in point)]
    degrees = number(value.get("rotation") or 0)
    if degrees and size is None:
        raise KeyError("original_width")
    width, height = size or (100, 100)

    def in_pixels(across: str, down: str) -> Point:
        return number(value[across]) * width / 100, number(value[down]) * height / 100

    anchor = in_pixels("x", "y")
    if kind == "rectangle":
        points = rectangle(*anchor, *in_pixels("width", "height"), degrees, pivot=anchor)
    else:
        points = ellipse(*anchor, *in_pixels("radiusX", "radiusY"), degrees)
    return [(x / width, y / height) for x, y in points]

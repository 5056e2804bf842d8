"""From annotated pictures to records."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from vl_lightning.data.containers.annotations.finding import ImageFinder, distinct_spellings
from vl_lightning.data.containers.annotations.form import Picture, Shape, Size
from vl_lightning.data.containers.splits import Request
from vl_lightning.data.containers.stored import StoredTable
from vl_lightning.data.containers.table import Remarked, Rows
from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.reader import DETECT
from vl_lightning.data.media import probe_image
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.data.row import Image
from vl_lightning.errors import RowError

_SLACK = 0.05  # tools overshoot the edge a little


def picture_rows(pictures: Iterable[Picture], request: Request) -> Rows:
    pictures = list(pictures)
    spellings = distinct_spellings(picture.image for picture in pictures)
    named = dict.fromkeys(name for picture in pictures for name in picture.answers)
    fields = [name for name in named if not request.ignores(name)]
    has_boxes = any(picture.shapes or picture.left_out for picture in pictures) or not fields
    for picture in pictures:
        try:
            record = picture_record(picture, request, has_boxes, fields)
        except RowError as error:
            yield picture.where, error
            continue
        record.origin["spellings"] = spellings.get(picture.image or "", [])
        yield picture.where, record.to_json()


def picture_record(picture: Picture, request: Request, has_boxes: bool, fields: list[str]) -> Remarked:
    """`has_boxes` and `fields` say what the whole set is labelled with."""
    record = Remarked(picture.values, sorted(picture.notes), origin=picture.origin | {"size": picture.size})
    if picture.id is not None:
        record.setdefault("id", picture.id)
    if picture.image is not None:
        kind = "video" if kind_of(picture.image) == "video" else "image"
        record.origin["key"] = request.source.columns.get(kind, kind)
        record[record.origin["key"]] = picture.image
    try:
        record |= _labels(picture, request, has_boxes, fields)
    except RowError:
        if not request.predicting or picture.fault and picture.image is None and not picture.values:
            raise
        asks = request.source.prompt or "question" in request.source.columns or record.keys() & keys.QUESTION
        if has_boxes and not asks:
            record["question"] = DETECT
    record.notes += tuple(f"{kind} annotations are left out, as they are no boxes" for kind in sorted(picture.left_out))
    return record


def _labels(picture: Picture, request: Request, has_boxes: bool, fields: list[str]) -> dict[str, Any]:
    if picture.fault:
        raise picture.fault
    unlabelled = "Label it, or set data.on_error to skip. For `predict`, no labels are needed."
    if not picture.is_labelled or not has_boxes and not picture.answers:
        raise RowError("not labelled", "the image has no annotation, which is not the same as no object", unlabelled)
    if request.names_the_answer:
        # A field may have the name of one of our keys by chance, as `choices` does.
        return {
            name: text for name, text in picture.answers.items() if name not in keys.ALL or _is_named(name, request)
        }
    asked = {name for name in fields if _is_named(name, request)}
    offered = [name for name in fields if name not in asked]
    if len(offered) > (0 if has_boxes else 1):
        boxes = f" To learn the boxes, add `ignore: [{', '.join(offered)}]`." if has_boxes else ""
        remedy = f"Name the one to learn, as in `columns: {{answer: {offered[0]}}}`.{boxes}"
        kinds = ["boxes", *offered] if has_boxes else offered
        raise RowError("several kinds of answer", f"the images are labelled with {', '.join(kinds)}", remedy)
    values = {name: answer for name, answer in picture.answers.items() if name in asked}
    if not has_boxes:
        has_question = asked or request.source.prompt or picture.values.keys() & keys.QUESTION
        key = "caption" if picture.origin.get("is_typed") and not has_question else "answer"
        return values | {key: picture.answers.get(offered[0])} if offered else values
    if picture.left_out and not picture.shapes and picture.left_out != {"crowd"}:
        detail = f"the image has only {' and '.join(sorted(picture.left_out))} annotations, and would count as empty"
        raise RowError("no boxes", detail, "Draw boxes or polygons, or set data.on_error to skip.")
    return values | {"detections": _detections(picture)}


def _is_named(name: str, request: Request) -> bool:
    """Whether a field has its use already: the question, or what the source gives it."""
    source = request.source
    columns = map(keys.plain, source.columns.values())
    return keys.plain(name) in ("question", "query", *columns) or f"{{{name}" in f"{source.prompt}{source.answer}"


def _detections(picture: Picture) -> list[dict[str, Any]]:
    largest = max((value for shape in picture.shapes for point in shape.points for value in point), default=0)
    if 0 < largest <= 1 and not picture.in_fractions:
        detail = f"no coordinate is above {largest:g}, so they look like fractions"
        raise RowError("bad box", detail, "Give this format's boxes in pixels.")
    return [_detection(shape, (1, 1) if picture.in_fractions else picture.size) for shape in picture.shapes]


def _detection(shape: Shape, size: Size | None) -> dict[str, Any]:
    """As fractions where the size is given, since the files are often scaled copies."""
    xs, ys = zip(*shape.points, strict=True)
    box = [min(xs), min(ys), max(xs), max(ys)]
    named = {"label": shape.label, "text": shape.text} if shape.text else {"label": shape.label}
    if size is None:
        return {"bbox": box, "bbox_type": "real", **named}
    fractions = [value / size[axis % 2] for axis, value in enumerate(box)]
    inside = [min(max(fraction, 0), 1) for fraction in fractions]
    overshoot = max(abs(fraction - clipped) for fraction, clipped in zip(fractions, inside, strict=True))
    # A round or turned shape may reach well past the edge. An upright box that does so is in other units.
    is_upright = len(set(xs)) <= 2 and len(set(ys)) <= 2
    if overshoot > _SLACK and (is_upright or _area(inside) <= _area(fractions) / 2):
        detail = f"{[round(value, 2) for value in box]} lies outside the image of {size[0]:g} x {size[1]:g}"
        raise RowError("bad box", detail, "Correct the box, or the image's size in the annotations.")
    return {"bbox": inside, "bbox_type": "norm1", **named}


def _area(box: list[float]) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


class AnnotatedTable(StoredTable):
    """Finds each image when its record is read, so that one which was missing can be supplied."""

    def __init__(self, name: str, folder: Path, fingerprint: str, request: Request, rows: Callable[[], Rows]) -> None:
        super().__init__(name, folder, fingerprint, request.cache, rows)
        self._finder = ImageFinder(folder, Path(name), request.source.media_root)

    def record(self, index: int) -> dict[str, Any]:
        record = super().record(index)
        if isinstance(record, Remarked) and "key" in record.origin:
            key = record.origin["key"]
            if path := self._finder.find(record.origin["spellings"]):
                record[key] = path
                if record.get("detections") and record.origin["size"]:
                    _require_upright(path, record.origin["size"])
        return record


def is_turned(size: Size, other: Size) -> bool:
    """Whether one has the other's shape, on its side."""
    is_square = math.isclose(*size, rel_tol=0.03)
    return not is_square and math.isclose(size[0] / size[1], other[1] / other[0], rel_tol=0.01)


def _require_upright(path: str, size: Size) -> None:
    width, height = probe_image(Image(path))
    if is_turned(size, (width, height)):
        raise RowError(
            "turned image",
            f"it was labelled at {size[0]:g} x {size[1]:g}, and {path} is {width} x {height} when upright",
            "If the tool showed it on its side, remove the image's EXIF orientation. Else correct the size.",
        )

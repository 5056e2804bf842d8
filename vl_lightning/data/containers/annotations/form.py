"""The form that every annotation tool's file is read into, and its way from there to records."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vl_lightning.data.containers.annotations.finding import ImageFinder, own_spellings
from vl_lightning.data.containers.splits import Request
from vl_lightning.data.containers.stored import StoredTable
from vl_lightning.data.containers.table import Remarked, Rows
from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.reader import DETECT
from vl_lightning.data.limits import brief
from vl_lightning.data.media import probe_image
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.data.row import Image
from vl_lightning.errors import RowError

Point = tuple[float, float]
Size = tuple[float, float]


@dataclass
class Picture:
    """One image, with what was drawn on it or said of it."""

    where: str
    image: str | None = None
    """As the file names it, which may be by a path on another computer."""
    id: str | int | None = None
    size: Size | None = None
    """The width and height that it had in the tool."""
    in_fractions: bool = False
    """The unit of its boxes; else pixels."""
    is_labelled: bool = True
    boxes: list[dict[str, Any]] = field(default_factory=list)
    answers: dict[str, str] = field(default_factory=dict)
    """What was chosen or typed for the whole image, by the name of its field."""
    values: dict[str, Any] = field(default_factory=dict)
    """Further keys of its record."""
    left_out: set[str] = field(default_factory=set)
    """The kinds of its shapes that enclose nothing, such as points."""
    notes: set[str] = field(default_factory=set)
    fault: RowError | None = None
    origin: dict[str, Any] = field(default_factory=dict)
    """What the way back into the tool needs."""

    def add(self, label: object, points: Iterable[Point], text: str | None = None) -> None:
        """Adds the box that encloses the points."""
        if not isinstance(label, str | int) or not str(label).strip():
            raise RowError("box without a label", f"its label is {brief(label)}", "Give each box and class a name.")
        xs, ys = zip(*points, strict=True)
        box = {"bbox": [min(xs), min(ys), max(xs), max(ys)], "label": str(label).strip()}
        self.boxes.append(box | {"text": text} if text else box)

    @contextmanager
    def reading(self, remedy: str) -> Iterator[None]:
        """What is missing or of a wrong type in the tool's file becomes this image's fault."""
        try:
            yield
        except RowError as error:
            self.fault = error
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
            self.fault = RowError("bad annotation", detail, remedy)


def number(value: Any) -> float:
    try:
        result = float(value)
    except (TypeError, ValueError):
        result = math.nan
    if not math.isfinite(result):
        raise ValueError(f"{brief(value)} stands where a number should")
    return result


def size_of(width: Any, height: Any) -> Size | None:
    """Some tools write nothing, or 0, for a size."""
    size = (number(width or 0), number(height or 0))
    return size if min(size) > 0 else None


def rectangle(
    x: float, y: float, width: float, height: float, degrees: float = 0, pivot: Point | None = None
) -> list[Point]:
    """Its corners, turned clockwise about the pivot, or else about its centre."""
    if width < 0 or height < 0:
        raise ValueError(f"a box is {width:g} wide and {height:g} high")
    corners = [(x, y), (x + width, y), (x, y + height), (x + width, y + height)]
    if not degrees:
        return corners
    centre = complex(*pivot) if pivot else complex(x + width / 2, y + height / 2)
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    turned = [centre + (complex(*corner) - centre) * turn for corner in corners]
    return [(point.real, point.imag) for point in turned]


def ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> list[Point]:
    """Two corners of the box around it."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return [(x - half_width, y - half_height), (x + half_width, y + half_height)]


def points_of(values: Iterable[Any]) -> list[Point]:
    """From x, y, x, y, ..."""
    numbers = list(map(number, values))
    if len(numbers) % 2 or not numbers:
        raise ValueError(f"an outline has {len(numbers)} coordinates")
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def is_set(flag: Any) -> bool:
    text = str(flag).strip().lower()
    if text not in ("none", "", "0", "0.0", "false", "no", "1", "1.0", "true", "yes"):
        raise ValueError(f"{brief(flag)} stands where 0 or 1 should")
    return text in ("1", "1.0", "true", "yes")


def picture_rows(pictures: Iterable[Picture], request: Request) -> Rows:
    pictures = list(pictures)
    spellings = own_spellings(picture.image for picture in pictures)
    fields = Counter(name for picture in pictures for name in picture.answers if not request.ignores(name))
    has_boxes = any(picture.boxes or picture.left_out for picture in pictures) or not fields
    for picture in pictures:
        if request.predicting and picture.fault and picture.image is None:
            continue
        try:
            record = picture_record(picture, request, has_boxes, list(fields))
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
        record.origin["id"] = picture.id
    if picture.image is not None:
        kind = "video" if kind_of(picture.image) == "video" else "image"
        record.origin["key"] = request.source.columns.get(kind, kind)
        record[record.origin["key"]] = picture.image
    try:
        record |= _labels(picture, request, has_boxes, fields)
    except RowError:
        if not request.predicting:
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
    if picture.left_out and not picture.boxes and picture.left_out != {"crowd"}:
        detail = f"the image has only {' and '.join(sorted(picture.left_out))} annotations, and would count as empty"
        raise RowError("no boxes", detail, "Draw boxes or polygons, or set data.on_error to skip.")
    return values | {"detections": _detections(picture)}


def _is_named(name: str, request: Request) -> bool:
    """Whether a field has its use already: the question, or what the source gives it."""
    source = request.source
    columns = map(keys.plain, source.columns.values())
    return keys.plain(name) in ("question", "query", *columns) or f"{{{name}" in f"{source.prompt}{source.answer}"


def _detections(picture: Picture) -> list[dict[str, Any]]:
    """As fractions where the size is given, since the files are often scaled copies."""
    values = [value for box in picture.boxes for value in box["bbox"]]
    if values and not picture.in_fractions and 0 < max(values) <= 1 and min(picture.size or (2, 2)) > 1:
        raise RowError("bad box", f"{brief(values[:4])} looks like fractions", "Give this tool's boxes in pixels.")
    size = (1, 1) if picture.in_fractions else picture.size
    if size is None:
        return [box | {"bbox_type": "real"} for box in picture.boxes]
    detections = []
    for box in picture.boxes:
        fractions = [value / size[axis % 2] for axis, value in enumerate(box["bbox"])]
        inside = [min(max(fraction, 0), 1) for fraction in fractions]
        area = (fractions[2] - fractions[0]) * (fractions[3] - fractions[1])
        area_inside = (inside[2] - inside[0]) * (inside[3] - inside[1])
        overshoot = max(abs(fraction - clipped) for fraction, clipped in zip(fractions, inside, strict=True))
        # The box around a turned shape may reach well past the edge. One that is mostly outside is in other units.
        if overshoot > 0.05 and area_inside <= area / 2:
            detail = f"{[round(value, 2) for value in box['bbox']]} lies outside the image of {size[0]:g} x {size[1]:g}"
            raise RowError("bad box", detail, "Correct the box, or the image's size in the annotations.")
        detections.append(box | {"bbox": inside, "bbox_type": "norm1"})
    return detections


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

"""The boxes in a file of predictions, in the form that an annotation tool imports."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from vl_lightning.data.containers import open_tables
from vl_lightning.data.containers.annotations import coco
from vl_lightning.data.containers.annotations.records import is_turned
from vl_lightning.data.containers.decoding import lines_of
from vl_lightning.data.containers.table import Remarked
from vl_lightning.data.dataset import Dataset
from vl_lightning.data.encoding import ChatSource
from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.reader import DETECT
from vl_lightning.data.media import probe_image
from vl_lightning.data.media.access import is_url
from vl_lightning.data.row import Image
from vl_lightning.errors import RowError, require
from vl_lightning.options import Source

Tool = Literal["coco", "label_studio"]
Entry = dict[str, Any]

_ASKS = {*keys.QUESTION, *keys.CHAT, "texts", "detections"}


@dataclass
class _Box:
    label: str
    fractions: tuple[float, float, float, float]
    """x, y, width and height."""
    score: float


@dataclass
class _Predicted:
    """One row's image, and the boxes that the model gave for it."""

    line: Entry
    image: str | bytes
    size: tuple[float, float]
    """As the annotations have it, or else the image."""
    origin: Entry
    boxes: list[_Box]


def asking_for_boxes(source: Source, cache: Path) -> Source:
    """A source of images with no question gets the one that detection rows are trained with."""
    if source.prompt is not None or source.columns.keys() & _ASKS:
        return source
    record = open_tables(source, "predict", cache)[0].first_record()
    return source if _ASKS.intersection(map(keys.plain, record)) else replace(source, prompt=DETECT)


def annotations_for(tool: Tool, predictions: Path, dataset: Dataset) -> tuple[list[Entry], str]:
    """The content of the tool's JSON file, and a sentence on what it holds and lacks."""
    left_out: Counter[str] = Counter()
    images = list(_predicted(predictions, dataset, left_out))
    if tool == "coco":
        content = _coco_results(images, left_out)
        count = len(content)
    else:
        content = _label_studio_tasks(images, left_out)
        count = sum(len(task["predictions"][0]["result"]) for task in content)
    summary = f"{count:,} box(es) on {len(images):,} image(s)."
    if left_out:
        summary += f" Left out: {', '.join(f'{number:,} {what}' for what, number in left_out.most_common(8))}."
    return content, summary


def _predicted(predictions: Path, dataset: Dataset, left_out: Counter[str]) -> Iterator[_Predicted]:
    places = [(file.source, place) for file in dataset.files for place in range(len(file.source))]
    for line in map(json.loads, lines_of(predictions)):
        source, place = places[line["row"]]
        if line.get("error") or not isinstance(source, ChatSource):
            left_out["bad row(s)"] += 1
            continue
        try:
            record = source.table.record(place)
            images = [item for item in source.reader(record).media if isinstance(item, Image)]
            size = probe_image(images[0]) if len(images) == 1 else None
        except RowError:  # since it was predicted
            left_out["bad row(s)"] += 1
            continue
        if size is None:
            left_out["row(s) with no image or several"] += 1
            continue
        if line.get("truncated"):
            left_out["end(s) of answers that were cut off"] += 1
        origin = record.origin if isinstance(record, Remarked) else {}
        boxes = list(_boxes(line, size, left_out))
        declared = origin.get("size") or size
        yield _Predicted(line, images[0].source, size if is_turned(declared, size) else declared, origin, boxes)


def _boxes(line: Entry, size: tuple[int, int], left_out: Counter[str]) -> Iterator[_Box]:
    for entry in line.get("boxes", ()):
        fractions = [min(max(value / size[axis % 2], 0), 1) for axis, value in enumerate(entry["box"])]
        xs = sorted(fractions[::2])
        ys = sorted(fractions[1::2])
        if xs[0] == xs[-1] or ys[0] == ys[-1]:
            left_out["point(s) or empty box(es)"] += 1
        elif not (entry["label"] or "").strip():
            left_out["box(es) without a label"] += 1
        else:
            extent = (xs[0], ys[0], xs[1] - xs[0], ys[1] - ys[0])
            yield _Box(entry["label"].strip(), extent, _score(entry, default=_score(line)))


def _score(entry: Entry, default: float = 1.0) -> float:
    confidence = entry.get("confidence")
    return default if confidence is None else confidence


def _coco_results(images: list[_Predicted], left_out: Counter[str]) -> list[Entry]:
    """With the ids of the source's COCO file. Without one, the labels are numbered from 1."""
    files = {image.origin.get("coco") for image in images}
    require(len(files) <= 1, "COCO results have the ids of one file, and data.predict has several. Predict each apart.")
    if file := next(iter(files), None):
        categories = coco.category_ids(Path(file))
        image_ids = [image.origin["image_id"] for image in images]
    else:
        labels = sorted({box.label for image in images for box in image.boxes})
        categories = {label: number for number, label in enumerate(labels, 1)}
        image_ids = _image_ids(images)
    by_lower_case = {name.lower(): name for name in categories}
    results = []
    for image, image_id in zip(images, image_ids, strict=True):
        for box in image.boxes:
            name = box.label if box.label in categories else by_lower_case.get(box.label.lower())
            if name is None:
                left_out[f"box(es) of the unknown category {box.label[:40]!r}"] += 1
                continue
            result = {
                "image_id": image_id,
                "category_id": categories[name],
                "bbox": [round(value * image.size[axis % 2], 2) for axis, value in enumerate(box.fractions)],
                "score": box.score,
                "category_name": name,
            }
            results.append(result | {"file_name": image.image} if isinstance(image.image, str) else result)
    return results


def _image_ids(images: list[_Predicted]) -> list[int]:
    """The predictions' ids if those are whole numbers, and else their rows."""
    key = "id" if all(isinstance(image.line["id"], int) for image in images) else "row"
    return [image.line[key] for image in images]


def _label_studio_tasks(images: list[_Predicted], left_out: Counter[str]) -> list[Entry]:
    """With the names that the source's project gives its tags, or else those of Label Studio's template."""
    control = next((image.origin["control"] for image in images if "control" in image.origin), ("label", "image"))
    tasks = []
    for image in images:
        if "task" not in image.origin and isinstance(image.image, bytes):
            left_out["row(s) whose image is no file"] += 1
            continue
        results = [_rectangle(box, f"box{place}", image.size, control) for place, box in enumerate(image.boxes)]
        prediction = {"model_version": "vl_lightning", "score": _score(image.line), "result": results}
        tasks.append(
            {"data": image.origin.get("task") or {"image": _address(image.image)}, "predictions": [prediction]}
        )
    return tasks


def _address(image: str | bytes) -> str:
    """As Label Studio serves local files, from the root of the file system."""
    return str(image) if is_url(image) else f"/data/local-files/?d={quote(image).lstrip('/')}"


def _rectangle(box: _Box, region_id: str, size: tuple[float, float], control: tuple[str, str]) -> Entry:
    percentages = [round(100 * fraction, 4) for fraction in box.fractions]
    value: Entry = dict(zip(("x", "y", "width", "height"), percentages, strict=True))
    return {
        "id": region_id,
        "type": "rectanglelabels",
        "from_name": control[0],
        "to_name": control[1],
        "original_width": round(size[0]),
        "original_height": round(size[1]),
        "image_rotation": 0,
        "score": box.score,
        "value": value | {"rotation": 0, "rectanglelabels": [box.label]},
    }

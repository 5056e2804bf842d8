"""COCO captions and instances."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vl_lightning.data.containers.annotations.form import Picture, is_set, number, points_of, rectangle, size_of
from vl_lightning.data.containers.annotations.records import picture_rows
from vl_lightning.data.containers.decoding import decoded
from vl_lightning.data.containers.splits import Request
from vl_lightning.data.containers.table import Rows
from vl_lightning.data.limits import brief
from vl_lightning.errors import RowError, UserError, require

Entry = dict[str, Any]

_REMEDY = "Give each image a file_name, and each annotation a bbox [x, y, width, height] and a listed category_id."


def without_outline(entry: Entry) -> Entry:
    """Outlines are most of a COCO file, and are needed only where there is no box."""
    if entry.get("bbox"):
        entry.pop("segmentation", None)
    return entry


def is_coco(content: Entry) -> bool:
    images = content.get("images")
    annotations = content.get("annotations", [] if "categories" in content else None)
    if not (isinstance(images, list) and isinstance(annotations, list) and images):
        return False
    has_ids = all(isinstance(entry, dict) and isinstance(entry.get("id"), int | float | str) for entry in images)
    return has_ids and all(isinstance(entry, dict) for entry in annotations)


def rows(content: Entry, name: str, path: Path, request: Request) -> Rows:
    images = {_key(image["id"]): image for image in content["images"]}
    require(len(images) == len(content["images"]), f"Several `images` in {name} have the same id. Give each its own.")
    annotations = content.get("annotations", [])
    by_image: dict[str, list[Entry]] = defaultdict(list)
    strays = []
    for place, annotation in enumerate(annotations):
        owner = annotation.get("image_id")
        by_image[_key(owner)].append(annotation)
        if _key(owner) not in images and not request.predicting:
            fault = RowError("unknown image", f"image_id is {brief(owner)}", "List that image under `images`.")
            strays.append(Picture(f"{name}:annotations[{place}]", fault=fault))
    if any("caption" in annotation for annotation in annotations):
        pictures = _captioned(images, annotations, name)
    else:
        pictures = _boxed(images, by_image, _class_names(content, name), name, path)
    yield from picture_rows([*strays, *pictures], request)


def category_ids(path: Path) -> dict[str, Any]:
    """By their names."""
    content = json.loads(decoded(path.read_bytes(), path), strict=False, object_hook=without_outline)
    return {str(entry["name"]).strip(): entry["id"] for entry in _categories(content) if "name" in entry}


def _key(value: object) -> str:
    """Ids are numbers or text, as whatever wrote each list saw fit: 1, 1.0 and "1" are the same."""
    return re.sub(r"^(\d+)\.0*$", r"\1", str(value).strip())


def _categories(content: Entry) -> list[Entry]:
    listed = content.get("categories")
    return [entry for entry in listed if isinstance(entry, dict) and "id" in entry] if isinstance(listed, list) else []


def _class_names(content: Entry, name: str) -> dict[str, Any]:
    names: dict[str, Any] = {}
    for entry in _categories(content):
        if names.setdefault(_key(entry["id"]), entry.get("name")) != entry.get("name"):
            raise UserError(f"Several `categories` in {name} have the id {entry['id']}. Give each its own.")
    return names


def _file_name(image: Entry) -> str:
    name = image.get("file_name") or image.get("coco_url")
    if not isinstance(name, str):
        raise KeyError("file_name")
    return name


def _captioned(images: dict[str, Entry], annotations: list[Entry], name: str) -> Iterator[Picture]:
    for place, annotation in enumerate(annotations):
        if image := images.get(_key(annotation.get("image_id"))):
            values = {key: value for key, value in annotation.items() if key != "image_id"}
            picture = Picture(f"{name}:annotations[{place}]", values=values, origin={"is_typed": True})
            with picture.reading("Give each image a file_name, and each annotation a caption."):
                picture.image = _file_name(image)
                picture.answers["caption"] = values.pop("caption")
            yield picture


def _boxed(
    images: dict[str, Entry], by_image: dict[str, list[Entry]], labels: Entry, name: str, path: Path
) -> Iterator[Picture]:
    is_labelled = bool(by_image)  # COCO lists empty images and unlabelled ones alike
    for place, (key, image) in enumerate(images.items()):
        picture = Picture(f"{name}:images[{place}]", id=image["id"], is_labelled=is_labelled)
        picture.origin = {"coco": str(path.absolute()), "image_id": image["id"]}
        with picture.reading(_REMEDY):
            picture.image = _file_name(image)
            picture.size = size_of(image.get("width"), image.get("height"))
            for annotation in by_image.get(key, ()):
                _add(picture, annotation, labels)
        yield picture


def _add(picture: Picture, annotation: Entry, labels: Entry) -> None:
    if is_set(annotation.get("iscrowd")):
        picture.left_out.add("crowd")
        return
    category = _key(annotation["category_id"])
    if labels.get(category) in (None, ""):
        raise RowError("class without a name", f"category_id is {category}", "Give it a `name` under `categories`.")
    outlines = annotation.get("segmentation")
    if outlines and isinstance(outlines, list):
        picture.add(labels[category], points_of(value for outline in outlines for value in outline))
    elif outlines:
        picture.left_out.add("mask")
    elif len(annotation["bbox"]) != 4:
        raise ValueError(f"a bbox is {brief(annotation['bbox'])}")
    else:
        x, y, width, height = map(number, annotation["bbox"])
        attributes = annotation.get("attributes")
        degrees = attributes.get("rotation", 0) if isinstance(attributes, dict) else 0  # as CVAT writes it
        picture.add(labels[category], rectangle(x, y, width, height, number(degrees)))

"""COCO captions and instances."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from vl_lightning.data.containers.streams import Rows
from vl_lightning.data.limits import brief
from vl_lightning.errors import RowError, UserError

Entry = dict[str, Any]


def without_outline(entry: Entry) -> Entry:
    """Outlines are most of a COCO file, and are not used."""
    entry.pop("segmentation", None)
    return entry


def is_coco(content: Entry) -> bool:
    images, annotations = content.get("images"), content.get("annotations")
    if not (isinstance(images, list) and isinstance(annotations, list) and images):
        return False
    has_ids = all(isinstance(entry, dict) and isinstance(entry.get("id"), int | str) for entry in images)
    return has_ids and all(isinstance(entry, dict) for entry in annotations)


def image_folder(path: Path) -> Path:
    """As published, annotations/instances_train2017.json goes with train2017/."""
    folder, split = path.absolute().parent, path.name.partition(".")[0].rpartition("_")[2]
    beside = (folder.parent / split, folder.parent / "images" / split) if folder.name == "annotations" and split else ()
    return next((candidate for candidate in beside if candidate.is_dir()), folder)


def coco_rows(content: Entry, name: str) -> Rows:
    images = {image["id"]: image for image in content["images"]}
    if len(images) < len(content["images"]):
        raise UserError(f"Several entries of `images` in {name} have the same id. Give each its own.")
    has_captions = any("caption" in annotation for annotation in content["annotations"])
    by_image = defaultdict(list)
    for place, annotation in enumerate(content["annotations"]):
        owner, where = annotation.get("image_id"), f"{name}:annotations[{place}]"
        if not isinstance(owner, int | str) or owner not in images:
            yield where, RowError("unknown image", f"image_id is {brief(owner)}", "List that image under `images`.")
        elif has_captions:
            own = {key: value for key, value in annotation.items() if key != "image_id"}
            yield where, json.dumps({"image": images[owner].get("file_name")} | own)
        else:
            by_image[owner].append(annotation)
    if has_captions:
        return
    labels = {str(entry.get("id")): entry.get("name") for entry in content.get("categories") or []}
    for place, image in enumerate(images.values()):
        where = f"{name}:images[{place}]"
        try:
            yield where, json.dumps(_detection_record(image, by_image[image["id"]], labels))
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            detail = (
                f"the image or one of its annotations has no usable {error}" if isinstance(error, KeyError) else error
            )
            remedy = "Give a file_name, and each annotation a bbox [x, y, width, height] and a listed category_id."
            yield where, RowError("bad annotation", str(detail), remedy)


def _detection_record(image: Entry, annotations: list[Entry], labels: Entry) -> Entry:
    # As fractions where the size is given, since the files are often scaled copies.
    has_size = image.get("width") and image.get("height")
    scale_x, scale_y = (float(image["width"]), float(image["height"])) if has_size else (1, 1)
    detections = []
    for annotation in annotations:
        if not annotation.get("iscrowd"):
            x, y, width, height = map(float, annotation["bbox"])
            box = [x / scale_x, y / scale_y, (x + width) / scale_x, (y + height) / scale_y]
            label = labels[str(annotation["category_id"])]
            detections.append({"bbox": box, "label": label, "bbox_type": "norm1" if has_size else "real"})
    record = {"id": image["id"], "image": image["file_name"], "detections": detections}
    return record | {"crowd_regions": len(annotations) - len(detections) or None}

"""A record's boxes: as the answer of a detection row, or where ms-swift's tags put them."""

import json
from typing import Any

from vl_lightning.data import limits
from vl_lightning.data.layouts.draft import Draft, Slot
from vl_lightning.data.layouts.tags import cut_at_tags, fill_slots
from vl_lightning.data.layouts.values import (
    Record,
    as_dict,
    as_list,
    as_number,
    as_text,
    first,
    is_blank,
    objects_at,
    wrong,
)
from vl_lightning.data.layouts.watched import watch
from vl_lightning.data.row import Box, Image, Part, Ref
from vl_lightning.errors import RowError

_BOX_KEYS = ("bbox", "bbox_2d", "box")
_LABEL_KEYS = ("label", "category", "class", "name", "category_name", "class_name")
_FRACTION_SLACK = 0.05


def detections_answer(record: Record) -> Draft:
    """[{"bbox_2d": [x1, y1, x2, y2], "label": "kite"}]. Bare boxes stay bare."""
    given = as_list(record["detections"], "detections")
    limits.check_count(len(given), limits.MAX_BOXES, "boxes")
    scale = record.get("bbox_type")
    if given and all(isinstance(value, int | float) for value in given):
        return Draft("assistant", [*_boxes([given], [scale], [0], images=1, in_json=True)])
    if given and all(isinstance(value, list) for value in given):
        bare = _boxes(given, [scale] * len(given), [0] * len(given), images=1, in_json=True)
        return _listed([[box] for box in bare])
    if isinstance(record["detections"], dict) and not _are_columns(record["detections"]):
        record["detections"] = given
    entries = objects_at(record, "detections", "detections")
    corners = [first(entry, _BOX_KEYS) for entry in entries]
    scales = [entry.get("bbox_type") or scale for entry in entries]
    boxes = _boxes(corners, scales, [0] * len(entries), images=1, in_json=True)
    return _listed(
        [['{"bbox_2d": ', box, _label(entry), _text(entry), "}"] for box, entry in zip(boxes, entries, strict=True)]
    )


def _are_columns(value: Record) -> bool:
    boxes: Any = next((cell for key, cell in value.items() if key in _BOX_KEYS), [])
    return not isinstance(boxes, list) or all(isinstance(box, list) for box in boxes)


def _label(entry: Record) -> str:
    label = first(entry, _LABEL_KEYS)
    if not is_blank(label):
        return f', "label": {json.dumps(label, ensure_ascii=False, default=str)}'
    if entry.keys() - {*_BOX_KEYS, "bbox_type", "text"}:
        raise RowError("box without a label", limits.brief(entry), "Give it the object's name as `label`.")
    return ""


def _text(entry: Record) -> str:
    """What is written in the box."""
    text = entry.get("text")
    return f', "text": {json.dumps(as_text(text, "text"), ensure_ascii=False)}' if text else ""


def _listed(items: list[list[Part]]) -> Draft:
    parts: list[Part | Slot] = []
    for item in items:
        parts += [", ", *item] if parts else item
    return Draft("assistant", ["[", *parts, "]"])


def place_objects(drafts: list[Draft], record: Record) -> None:
    """Fills <ref-object> and <bbox> from ms-swift's `objects`."""
    images = sum(isinstance(part, Image) for draft in drafts for part in draft.parts)
    if "objects" not in record:
        text = "".join(draft.text for draft in drafts)
        tag = next((tag for tag in ("bbox", "ref-object") if f"<{tag}>" in text and f"</{tag}>" not in text), None)
        if tag and images:
            remedy = 'Add "objects": {"ref": ["cat"], "bbox": [[x1, y1, x2, y2]]}, or name its key in `columns`.'
            raise RowError("tag without objects", f"the text has <{tag}>, and the row has no `objects`", remedy)
        return
    slots = cut_at_tags(drafts, {"ref-object": "ref-object", "bbox": "bbox"})
    if not slots:
        return
    record["objects"] = entries = watch(as_list(record["objects"], "objects"))
    objects = as_dict(entries[0] if entries else {}, "objects")
    if len(entries) > 1 or "caption" in objects:
        objects = _as_columns(entries)
    names = objects.get("ref")
    refs = [Ref(as_text(name, "a ref")) for name in ([names] if isinstance(names, str) else as_list(names, "ref"))]
    fill_slots(drafts, "ref-object", refs, slots.get("ref-object", 0))

    corners = as_list(objects.get("bbox"), "bbox")
    if corners and isinstance(corners[0], (int, float)):
        corners = [corners]
    limits.check_count(len(corners), limits.MAX_BOXES, "boxes")
    owners = as_list(objects.get("image_id"), "image_id") or [0] * len(corners)
    if len(owners) != len(corners):
        raise wrong("image_id", owners, f"one number for each of the {len(corners)} boxes")
    scales = [objects.get("bbox_type") or record.get("bbox_type")] * len(corners)
    fill_slots(drafts, "bbox", _boxes(corners, scales, owners, images), slots.get("bbox", 0))


def _as_columns(entries: list[Any]) -> Record:
    """Before version 3, ms-swift had an object for each box."""
    objects = [as_dict(entry, "an entry of objects") for entry in entries]
    scales = {str(entry.get("bbox_type") or "").replace("_", "") for entry in objects}
    return {
        "ref": [entry["caption"] for entry in objects if entry.get("caption") is not None],
        "bbox": [entry.get("bbox") for entry in objects],
        "bbox_type": " and ".join(sorted({scale or "real" for scale in scales})) if any(scales) else None,
        "image_id": [first(entry, ("image", "image_id")) or 0 for entry in objects],
    }


def _boxes(entries: list[Any], scales: list[Any], owners: list[Any], images: int, in_json: bool = False) -> list[Box]:
    corners = list(map(_corners, entries))
    implied = _implied_scale([values for values, scale in zip(corners, scales, strict=True) if not scale])
    boxes = []
    for values, given_scale, owner in zip(corners, scales, owners, strict=True):
        scale = given_scale or implied
        if scale not in ("real", "norm1"):
            raise wrong("bbox_type", scale, "real (pixels) or norm1 (fractions)")
        if scale == "norm1" and not _are_fractions(values):
            raise wrong("a norm1 box", list(values), "fractions from 0 to 1; pixels need bbox_type real")
        if (image := as_number(owner, "image_id")) not in range(images):
            raise wrong("a box's image_id", owner, f"the position, from 0, of one of the row's {images} images")
        boxes.append(Box(values, int(image), scale == "norm1", in_json))
    return boxes


def _corners(entry: Any) -> tuple[float, ...]:
    values = tuple(as_number(value, "a box's coordinate") for value in as_list(entry, "a box"))
    if len(values) not in (2, 4) or (len(values) == 4 and (values[0] > values[2] or values[1] > values[3])):
        raise wrong("a box", entry, "[x1, y1, x2, y2] with the top left corner first, or a point [x, y]")
    return values


def _implied_scale(corners: list[tuple[float, ...]]) -> str:
    """Nobody marks things within an image's first pixel, so such values are fractions."""
    small = list(filter(_are_fractions, corners))
    if len(small) == len(corners):
        return "norm1"
    for values in small:
        if not all(value.is_integer() for value in values):
            detail = f"{list(values)} looks like fractions, and the row's other boxes like pixels"
            raise RowError("boxes in two units", detail, "Use one unit, and give bbox_type: real or norm1.")
    return "real"


def _are_fractions(values: tuple[float, ...]) -> bool:
    return all(-_FRACTION_SLACK <= value <= 1 + _FRACTION_SLACK for value in values)

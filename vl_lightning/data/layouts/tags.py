"""Putting a record's media and boxes where the tags in its text say."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from vl_lightning.data.layouts.draft import Draft, Slot
from vl_lightning.data.layouts.locate import Locator
from vl_lightning.data.layouts.values import Record, as_dict, as_list, as_number, as_text, first, objects_at, wrong
from vl_lightning.data.layouts.watched import watch
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.data.row import Box, Image, Part, Ref, Turn, Video
from vl_lightning.errors import RowError

_TAG = re.compile("<(image|video|ref-object|bbox)>")
_NAMED_IMAGE = re.compile(r"<img>(?P<path>[^<>]+)</img>|<image[ _](?P<number>[0-9]{1,3})>")
_MEDIA = (Image, Video)
TAG_KEPT = "media tag without such media kept as text"


def place_media(drafts: list[Draft], media: dict[str, list[Any]], notes: list[str]) -> None:
    """`media` has the lists that the record has, under "image" and "video". Other tags are ordinary text."""
    inputs = [draft for draft in drafts if draft.role in ("user", "tool")]
    tags = {kind: kind for kind in media}
    written = _written_tags(inputs)
    if media.get("video") and not media.get("image") and "video" not in written:
        tags["image"] = "video"  # LLaVA's video sets mark a video with <image>.
    if written & {"image", "video"} - tags.keys():
        notes.append(TAG_KEPT)
    slots = _cut(inputs, tags) if written else _slots(inputs)
    inline = [part for draft in inputs for part in draft.parts if isinstance(part, _MEDIA)]
    untagged: list[Any] = []
    for kind, cls in (("image", Image), ("video", Video)):
        items = media.get(kind, [])
        if slots.get(kind):
            _fill(inputs, kind, items, slots[kind])
        elif items and [item.source for item in items] != [part.source for part in inline if isinstance(part, cls)]:
            untagged += items
    next(draft for draft in drafts if draft.role == "user").parts[:0] = untagged


def place_named_images(drafts: list[Draft], locator: Locator, numbered: dict[int, Image]) -> list[Image]:
    """Fills <img>path</img> and MMMU's <image 1>. Returns the numbered images that no tag names."""
    unnamed = dict(numbered)

    def image_of(tag: re.Match[str]) -> Image | None:
        if tag["path"]:
            return Image(locator.source(tag["path"])) if kind_of(tag["path"]) == "image" else None
        unnamed.pop(int(tag["number"]), None)
        return numbered.get(int(tag["number"]))

    _replace([draft for draft in drafts if draft.role == "user"], _NAMED_IMAGE, image_of)
    return list(unnamed.values())


def detections_answer(record: Record) -> Draft:
    """[{"bbox_2d": [x1, y1, x2, y2], "label": "kite"}], from boxes in pixels, or fractions with bbox_type norm1."""
    parts: list[Part | Slot] = ["["]
    for place, entry in enumerate(objects_at(record, "detections", "detections")):
        [box] = _boxes({"bbox": [entry.get("bbox")], "bbox_type": entry.get("bbox_type")}, images=1)
        label = json.dumps(entry.get("label"), ensure_ascii=False, default=str)
        parts += [", " * bool(place), '{"bbox_2d": ', dataclasses.replace(box, in_json=True), f', "label": {label}}}']
    return Draft("assistant", [*parts, "]"])


def place_objects(drafts: list[Draft], record: Record) -> None:
    """Fills <ref-object> and <bbox> from ms-swift's `objects`."""
    if "objects" not in record:
        text = "".join(draft.text for draft in drafts)
        tag = next((tag for tag in ("bbox", "ref-object") if f"<{tag}>" in text and f"</{tag}>" not in text), None)
        if tag and any(isinstance(part, Image) for draft in drafts for part in draft.parts):
            remedy = 'Add "objects": {"ref": ["cat"], "bbox": [[x1, y1, x2, y2]]}, or name its key in `columns`.'
            raise RowError("tag without objects", f"the text has <{tag}>, and the row has no `objects`", remedy)
        return
    slots = _cut(drafts, {"ref-object": "ref-object", "bbox": "bbox"})
    if not slots:
        return
    record["objects"] = entries = watch(as_list(record["objects"], "objects"))
    objects = as_dict(entries[0] if entries else {}, "objects")
    if len(entries) > 1 or "caption" in objects:
        objects = _as_columns(entries)
    images = sum(isinstance(part, Image) for draft in drafts for part in draft.parts)
    names = objects.get("ref")
    refs = [Ref(as_text(name, "a ref")) for name in ([names] if isinstance(names, str) else as_list(names, "ref"))]
    for kind, items in (("ref-object", refs), ("bbox", _boxes(objects, images))):
        _fill(drafts, kind, items, slots.get(kind, 0))


def _as_columns(entries: list[Any]) -> Record:
    """Before version 3, ms-swift had an object for each box."""
    objects = [as_dict(entry, "an entry of objects") for entry in entries]
    scales = {str(entry.get("bbox_type") or "real").replace("_", "") for entry in objects}
    return {
        "ref": [entry["caption"] for entry in objects if entry.get("caption") is not None],
        "bbox": [entry.get("bbox") for entry in objects],
        "bbox_type": " and ".join(sorted(scales)),
        "image_id": [first(entry, ("image", "image_id")) or 0 for entry in objects],
    }


def finish(draft: Draft) -> Turn:
    """Joins neighbouring texts, and drops the one newline that layouts put between a tag and its text."""
    joined: list[Any] = []
    for part in draft.parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        else:
            joined.append(part)
    for position, part in enumerate(joined):
        if isinstance(part, str):
            if position and isinstance(joined[position - 1], _MEDIA):
                part = part[2:] if part.startswith("\r\n") else part.removeprefix("\n")
            if position + 1 < len(joined) and isinstance(joined[position + 1], _MEDIA):
                part = part[:-2] if part.endswith("\r\n") else part.removesuffix("\n")
            joined[position] = part
    role: Any = draft.role
    return Turn(
        role, tuple(filter(None, joined)), tuple(draft.tool_calls), draft.reasoning, draft.weight, draft.openings
    )


def _written_tags(drafts: list[Draft]) -> set[str]:
    return {tag for draft in drafts for part in draft.parts if isinstance(part, str) for tag in _TAG.findall(part)}


def _slots(drafts: list[Draft]) -> dict[str, int]:
    kinds = [part.kind for draft in drafts for part in draft.parts if isinstance(part, Slot)]
    return Counter(kinds) if kinds else {}


def _cut(drafts: list[Draft], tags: dict[str, str]) -> dict[str, int]:
    """Turns these tags into slots of the given kinds, and counts all slots."""
    _replace(drafts, _TAG, lambda tag: Slot(tags[tag[1]]) if tag[1] in tags else None)
    return _slots(drafts)


def _replace(
    drafts: list[Draft], pattern: re.Pattern[str], part_of: Callable[[re.Match[str]], Part | Slot | None]
) -> None:
    for draft in drafts:
        parts: list[Part | Slot] = []
        for part in draft.parts:
            if not isinstance(part, str):
                parts.append(part)
                continue
            start = 0
            for match in pattern.finditer(part):
                if found := part_of(match):
                    parts += [part[start : match.start()], found]
                    start = match.end()
            parts.append(part[start:])
        draft.parts = parts


def _fill(drafts: list[Draft], kind: str, items: list[Any], slots: int) -> None:
    if slots != len(items):
        raise RowError(
            "tag count mismatch",
            f"the text has {slots} <{kind}> tag{'s' * (slots != 1)} but the row has {len(items)} "
            f"{kind}{'' if len(items) == 1 else 'es' if kind == 'bbox' else 's'}",
            "Give one tag or placeholder for each.",
        )
    remaining = iter(items)
    for draft in drafts:
        for position, part in enumerate(draft.parts):
            if isinstance(part, Slot) and part.kind == kind:
                item = next(remaining)
                draft.parts[position] = dataclasses.replace(item, **part.options) if part.options else item


def _boxes(objects: dict[str, Any], images: int) -> list[Box]:
    scale = objects.get("bbox_type") or "real"
    if scale not in ("real", "norm1"):
        raise wrong("bbox_type", scale, "real (pixels) or norm1 (fractions)")
    entries = as_list(objects.get("bbox"), "bbox")
    if entries and isinstance(entries[0], (int, float)):
        entries = [entries]
    owners = as_list(objects.get("image_id"), "image_id") or [0] * len(entries)
    if len(owners) != len(entries):
        raise wrong("image_id", owners, f"one number for each of the {len(entries)} boxes")
    boxes = []
    for entry, owner in zip(entries, owners, strict=True):
        values = tuple(as_number(value, "a box's coordinate") for value in as_list(entry, "a box"))
        if len(values) not in (2, 4) or (len(values) == 4 and (values[0] > values[2] or values[1] > values[3])):
            raise wrong("a box", entry, "[x1, y1, x2, y2] with the top left corner first, or a point [x, y]")
        if scale == "norm1" and not all(-0.05 <= value <= 1.05 for value in values):
            raise wrong("a norm1 box", entry, "fractions from 0 to 1; pixels need bbox_type real")
        if (image := as_number(owner, "image_id")) not in range(images):
            raise wrong("a box's image_id", owner, f"the position, from 0, of one of the row's {images} images")
        boxes.append(Box(values, int(image), scale == "norm1"))
    return boxes

"""Putting a record's media where the tags in its text say."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from vl_lightning.data.layouts.draft import Draft, Slot
from vl_lightning.data.layouts.locate import Locator
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.data.row import Image, Part, Turn, Video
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
    slots = cut_at_tags(inputs, tags) if written else _slots(inputs)
    inline = [part for draft in inputs for part in draft.parts if isinstance(part, _MEDIA)]
    untagged: list[Any] = []
    for kind, cls in (("image", Image), ("video", Video)):
        items = media.get(kind, [])
        if slots.get(kind):
            fill_slots(inputs, kind, items, slots[kind])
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


def cut_at_tags(drafts: list[Draft], tags: dict[str, str]) -> dict[str, int]:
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


def fill_slots(drafts: list[Draft], kind: str, items: list[Any], slots: int) -> None:
    if slots != len(items):
        tags = f"{slots} <{kind}> tag" if slots == 1 else f"{slots} <{kind}> tags"
        plural = "bboxes" if kind == "bbox" else f"{kind}s"
        detail = f"the text has {tags} but the row has {len(items)} {kind if len(items) == 1 else plural}"
        raise RowError("tag count mismatch", detail, "Give one tag or placeholder for each.")
    remaining = iter(items)
    for draft in drafts:
        for position, part in enumerate(draft.parts):
            if isinstance(part, Slot) and part.kind == kind:
                item = next(remaining)
                draft.parts[position] = dataclasses.replace(item, **part.options) if part.options else item

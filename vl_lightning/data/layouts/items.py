"""A query or a document, in any of its forms, as the turns that are embedded."""

import os
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from vl_lightning.data import limits
from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.draft import Draft
from vl_lightning.data.layouts.locate import Locator
from vl_lightning.data.layouts.messages import as_messages, read_messages
from vl_lightning.data.layouts.sizes import with_options
from vl_lightning.data.layouts.tags import finish, place_media
from vl_lightning.data.layouts.values import Record, as_text, first, is_blank, objects_at, present, structure_in, wrong
from vl_lightning.data.layouts.watched import Watched, peek, watch
from vl_lightning.data.media import with_pages
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.data.row import Image, Part, Turn, Video
from vl_lightning.errors import RowError

INSTRUCTION = "Represent the user's input."
"""Of an item that has none, as Qwen's embedding models were trained."""
PARTS = (*keys.CHAT, "text", *keys.IMAGES, *keys.VIDEOS)
NAME_AS_TEXT = "a text ends like the name of a file; there is no such file, so it is embedded as text"
_INSTRUCTIONS = ("instruction", *keys.SYSTEM)


@dataclass
class ItemReader:
    locator: Locator
    notes: list[str]

    def as_object(self, value: Any, name: str) -> Watched:
        """An object with some of `PARTS`. One that the record holds stays the same, so its keys stay watched."""
        if isinstance(value, str) and isinstance(parsed := structure_in(value), dict) and present(parsed, PARTS):
            value = watch(parsed)
        if messages := as_messages(value) if isinstance(value, list) else None:
            return Watched({"messages": messages})
        if isinstance(value, list):
            return self._joined(value, name)
        if kind := self.media_kind(value):
            return Watched({kind: [value]})
        if isinstance(value, dict):
            return _plainly_named(value)
        if is_blank(value):
            raise RowError("empty item", f"`{name}` is empty", "Give it a text, an image or a video.")
        if kind_of(value):
            self.notes.append(NAME_AS_TEXT)
        return Watched({"text": as_text(value, name)})

    def media_kind(self, value: Any) -> str | None:
        """A bare text is a file if it ends like one, and has no spaces or else exists."""
        kind = kind_of(value)
        if isinstance(value, dict) and value.keys() & {"path", "url"} and not present(value, PARTS):
            return kind or kind_of(peek(value, "path")) or kind_of(peek(value, "url"))
        if not (kind and isinstance(value, str) and len(value.split()) > 1):
            return kind
        return kind if self.exists(value) else None

    def exists(self, value: Any) -> bool:
        with suppress(RowError):
            source = self.locator.source(value)
            return isinstance(source, bytes) or os.path.isfile(source)
        return False

    def turns(self, item: Watched, name: str, instruction: str | None, record: Record) -> tuple[Turn, ...]:
        """A system turn comes first. The item's own instruction wins, and its own `pages` over those of `record`."""
        if audio := first(item, ("audio", "audios")):
            raise RowError("audio file", limits.brief(audio), "The model takes images and videos only; remove it.")
        media = self._media(item)
        chat = present(item, keys.CHAT)
        drafts = read_messages(objects_at(item, chat, name), self.locator) if chat else [Draft("user", _texts(item))]
        if not drafts or drafts[-1].role != "user":
            remedy = "End it with the user's turn. If the answer is the document to find, give that as `positive`."
            raise RowError("no user turn", f"`{name}` does not end with a user's turn", remedy)
        is_tagged = chat or "<image>" in drafts[0].text or "<video>" in drafts[0].text
        place_media(drafts, media, self.notes)
        if not is_tagged:
            drafts[0].parts.sort(key=lambda part: not isinstance(part, Video))  # videos, images, text
        if all(map(is_blank, drafts[-1].parts)):
            detail = f"`{name}` has no text, image or video; its keys are {', '.join(map(str, item)) or 'none'}"
            raise RowError("empty item", detail, "Write it as a text, or as an object with `text`, `image` or `video`.")
        limits.check_text(sum(len(draft.text) for draft in drafts))
        given = drafts.pop(0).text if drafts[0].role == "system" else first(item, _INSTRUCTIONS)
        system = Turn("system", (as_instruction(instruction if is_blank(given) else as_text(given, "instruction")),))
        drafts = [_sized(draft, item) for draft in drafts]
        turns = (system, *map(finish if is_tagged else _as_written, drafts))
        return with_pages(turns, {} if "pages" in item else record)

    def _media(self, item: Watched) -> dict[str, list[Any]]:
        media: dict[str, list[Any]] = {}
        if key := present(item, keys.IMAGES):
            media["image"] = self.locator.images(item[key])
        if key := present(item, keys.VIDEOS):
            is_frames = (
                key == "video" and isinstance(item[key], list) and kind_of(item[key][:1] and item[key][0]) == "image"
            )
            media["video"] = self.locator.videos([item[key]] if is_frames else item[key])
        return media

    def _joined(self, values: list[Any], name: str) -> Watched:
        """Several pictures, and perhaps a text, as one item."""
        item = Watched()
        for value in values:
            if kind := self.media_kind(value):
                item.setdefault(f"{kind}s", []).append(value)
            elif isinstance(value, str) and "text" not in item:
                item["text"] = value
            else:
                raise wrong(f"`{name}`", values, "one text, or an object with `text`, `image` or `video`")
        return item


def as_instruction(text: str | None) -> str:
    """With a final stop, as Qwen's own code adds one."""
    text = (text or "").strip() or INSTRUCTION
    return text if unicodedata.category(text[-1]).startswith("P") else f"{text}."


def _plainly_named(item: Record) -> Watched:
    item = watch(item)
    for key in list(item):
        if keys.plain(key) not in item:
            item[keys.plain(key)] = item.pop(key)
    return item


def _texts(item: Watched) -> list[Any]:
    """A title goes before its text, as in BEIR."""
    if isinstance(item.get("text"), list) and item["text"]:
        raise wrong("`text`", item["text"], "one text; give each text an item of its own")
    texts = [as_text(item[key], key) for key in ("title", "text") if not is_blank(item.get(key))]
    return [" ".join(texts)]


def _as_written(draft: Draft) -> Turn:
    """`finish` would drop a newline beside a picture, as a part of its tag."""
    return Turn("user", tuple(part for part in draft.parts if part and isinstance(part, str | Image | Video)))


def _sized(draft: Draft, item: Watched) -> Draft:
    def sized(part: Part) -> Part:
        return with_options(part, item) if isinstance(part, Image | Video) else part

    return replace(draft, parts=list(map(sized, draft.parts)))  # type: ignore[arg-type]

"""A message's content: text, a list of parts, or JSON data."""

from contextlib import suppress
from typing import Any

from vl_lightning.data.layouts.draft import Draft, Slot
from vl_lightning.data.layouts.locate import Locator
from vl_lightning.data.layouts.sizes import media_options
from vl_lightning.data.layouts.values import Record, as_dict, as_json, as_list, as_text, first, present, wrong
from vl_lightning.data.layouts.watched import peek, watch
from vl_lightning.data.limits import brief, parse_json
from vl_lightning.data.row import Image, Part, Video
from vl_lightning.errors import RowError

_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}
_ANSWER_KINDS = {"reasoning": "reasoning", "thinking": "reasoning", "tool_call": "call", "tool_use": "call"}
# An answer's objects with other keys than these are its data, however much they look like parts.
_PART_KEYS = {*_KINDS, *_ANSWER_KINDS, "type", "value", "url", "id", "index", "name", "input", "arguments"}
_PART_KEYS |= {"function", "signature", "annotations", "logprobs", "cache_control"}


def read_content(content: Any, role: str, locator: Locator) -> Draft:
    if isinstance(content, str) or content is None:
        return Draft(role, [] if content is None else [content])
    items = [item for item in content if item is not None] if isinstance(content, list | tuple) else [content]
    if role in ("assistant", "tool") and not are_parts(items, strictly=role == "assistant"):
        return Draft(role, [as_text(content, "a message's content")])
    draft = Draft(role, [])
    for item in items:
        if not isinstance(item, dict):
            draft.parts.append(as_text(item, "a part"))
        elif role == "assistant" and _ANSWER_KINDS.get(_type(item)) == "call":
            draft.tool_calls += read_calls(item[key] if (key := present(item, ("value", "tool_call"))) else item)
        elif role == "assistant" and _type(item) in _ANSWER_KINDS:
            thought = as_text(first(item, (_type(item), "text", "value")) or "", "the reasoning")
            draft.reasoning = (draft.reasoning or "") + thought
        else:
            draft.parts.append(_part(item, locator))
    if role in ("assistant", "system") and not all(isinstance(part, str) for part in draft.parts):
        raise RowError("misplaced media", f"a turn of the {role} holds an image or video", "Move it to a user turn.")
    return draft


def parts_in(text: Any) -> list[Any] | None:
    """The parts, if this is a list of them written as JSON."""
    if isinstance(text, str) and text.lstrip().startswith("[") and '"type"' in text:
        with suppress(RowError):
            items = parse_json(text)
            if all(isinstance(item, dict) and "type" in item and _type(item) in _KINDS for item in items):
                return watch(items)
    return None


def read_calls(value: Any) -> list[Record]:
    calls = []
    for entry in as_list(value, "a tool call"):
        call = as_dict(entry, "a tool call")
        for label in ("id", "type"):  # no chat template shows them
            call.get(label)
        call = as_dict(call.get("function") or call, "a tool call")
        if not isinstance(call.get("name"), str):
            raise wrong("a tool call", call, "an object with a name and arguments")
        arguments = first(call, ("arguments", "parameters", "input"))
        if arguments is None and type(call) is dict and call.keys() - {"id", "type", "name"}:  # from JSON text
            raise wrong("a tool call", call, "an object with a name and arguments")
        arguments = as_dict(arguments or {}, "a tool call's arguments")
        calls.append({"name": call["name"], "arguments": as_json(arguments, "a tool call's arguments")})
    return calls


def _type(part: Record) -> str:
    name = part.get("type") or present(part, _KINDS)
    return name if isinstance(name, str) else ""


def are_parts(items: list[Any], strictly: bool) -> bool:
    objects = [item for item in items if isinstance(item, dict)]
    key_sets = [{key for key, value in item.items() if value is not None} for item in objects]
    if strictly and not all(keys <= _PART_KEYS for keys in key_sets):
        return False
    names = [
        peek(item, "type") if len(keys) != 1 or "type" in keys else min(keys)
        for item, keys in zip(objects, key_sets, strict=True)
    ]
    return any(isinstance(name, str) and (name in _KINDS or strictly and name in _ANSWER_KINDS) for name in names)


def _part(part: Record, locator: Locator) -> Part | Slot:
    kind = _KINDS.get(_type(part))
    if kind is None:
        raise wrong("a content part", part, "of type text, image, image_url or video")
    if kind == "audio":
        raise RowError("audio file", brief(part), "The model takes images and videos only; remove it.")
    if kind == "text":
        if (text := first(part, ("text", "value"))) is None:
            raise wrong("a text part", part, "an object with `text`")
        return as_text(text, "a text part")
    cell = first(part, (kind, f"{kind}_url", "url", "path", "value", "source"))
    options = media_options(kind, part)
    if cell is None and present(part, ("base64", "data", "bytes")):
        cell = part
    if cell is None or cell == "":
        return Slot(kind, options)
    return Image(locator.source(cell), **options) if kind == "image" else Video(locator.video_source(cell), **options)

"""Chat messages, in any of their spellings, as draft turns."""

from dataclasses import dataclass, field
from typing import Any

from vl_lightning.data.layouts.locate import Locator, media_options
from vl_lightning.data.layouts.values import (
    Record,
    as_dict,
    as_dicts,
    as_json,
    as_list,
    as_number,
    as_text,
    first,
    wrong,
)
from vl_lightning.data.limits import brief
from vl_lightning.data.row import Image, Part, Video
from vl_lightning.errors import RowError

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "tool_response", "function"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}


@dataclass
class Slot:
    """A place that the next entry of one of the record's lists fills."""

    kind: str
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Draft:
    """A turn whose tags and slots are not yet filled."""

    role: str
    parts: list[Part | Slot]
    tool_calls: list[Record] = field(default_factory=list)
    reasoning: str | None = None
    weight: float = 1.0


def read_messages(messages: Any, locator: Locator) -> list[Draft]:
    drafts: list[Draft] = []
    for message in as_dicts(messages, "the messages"):
        name = first(message, ("role", "from"))
        role = _ROLES.get(name.strip().lower()) if isinstance(name, str) else None
        if role is None:
            detail = f"{brief(name)} in {brief(message)}"
            raise RowError("unknown role", detail, "Set `role` or `from` to system, user, assistant or tool.")
        content = first(message, ("content", "value"))
        if role == "call":
            calls, weight = _tool_calls(content), _weight(message)
            if drafts and drafts[-1].role == "assistant":  # Some layouts give each call a message of its own.
                drafts[-1].tool_calls += calls
            else:
                drafts.append(Draft("assistant", [], calls, weight=weight))
            continue
        draft = Draft(role, _parts(content, role, locator))
        if role == "assistant":
            draft.tool_calls = _tool_calls(first(message, ("tool_calls", "function_call")))
            if reasoning := first(message, ("reasoning_content", "reasoning", "thinking")):
                draft.reasoning = as_text(reasoning, "the reasoning")
            draft.weight = _weight(message)
        if content is None and not draft.tool_calls and not draft.reasoning:
            raise RowError("message without content", brief(message), "Give it `content` or `value`, or remove it.")
        drafts.append(draft)
    return drafts


def read_tools(value: Any) -> tuple[Record, ...]:
    """Tool descriptions in OpenAI's form, which the chat templates expect."""
    tools = [as_dict(tool, "a tool") for tool in as_list(_plain_json(value, "tools"), "tools")]
    return tuple(tool if "function" in tool else {"type": "function", "function": tool} for tool in tools)


def _plain_json(value: Any, what: str) -> Any:
    """JSON text is left as it is: a null in there was written on purpose."""
    return value if value is None or isinstance(value, str) else as_json(value, what)


def _tool_calls(value: Any) -> list[Record]:
    calls = []
    for entry in as_list(_plain_json(value, "a tool call"), "a tool call"):
        call = as_dict(entry, "a tool call")
        call = as_dict(call.get("function") or call, "a tool call")
        if not isinstance(call.get("name"), str):
            raise wrong("a tool call", call, "an object with a name and arguments")
        arguments = as_dict(first(call, ("arguments", "parameters")) or {}, "a tool call's arguments")
        calls.append({"name": call["name"], "arguments": arguments})
    return calls


def _weight(message: Record) -> float:
    weight = 1.0
    for key in ("loss", "loss_weight", "weight"):
        if message.get(key) is not None:
            weight *= as_number(message[key], key, minimum=0)
    return weight


def _parts(content: Any, role: str, locator: Locator) -> list[Part | Slot]:
    if isinstance(content, str):
        return [content]
    if content is None:
        return []
    items = [item for item in content if item is not None] if isinstance(content, (list, tuple)) else [content]
    # An answer or a tool's result may be JSON data, which is not a list of parts.
    if role in ("assistant", "tool") and items and not any(map(_is_part, items)):
        return [as_text(content, "a message's content")]
    parts = [_part(item, locator) if isinstance(item, dict) else as_text(item, "a part") for item in items]
    if role in ("assistant", "system") and not all(isinstance(part, str) for part in parts):
        raise RowError("misplaced media", f"a turn of the {role} holds an image or video", "Move it to a user turn.")
    return parts


def _is_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    kind = item.get("type")
    present = [key for key, value in item.items() if value is not None]
    return kind in _PART_KINDS if isinstance(kind, str) else len(present) == 1 and present[0] in _PART_KINDS


def _part(part: Record, locator: Locator) -> Part | Slot:
    name = part.get("type") or next((key for key in _PART_KINDS if part.get(key) is not None), None)
    kind = _PART_KINDS.get(name) if isinstance(name, str) else None
    if kind is None:
        raise wrong("a content part", part, "of type text, image, image_url or video")
    if kind == "audio":
        raise RowError("audio file", brief(part), "The model takes images and videos only; remove it.")
    if kind == "text":
        if (text := first(part, ("text", "value"))) is None:
            raise wrong("a text part", part, "an object with `text`")
        return as_text(text, "a text part")
    cell, options = first(part, (kind, f"{kind}_url", "url", "path", "value")), media_options(kind, part)
    if cell is None or cell == "":
        return Slot(kind, options)
    return Image(locator.source(cell), **options) if kind == "image" else Video(locator.video_source(cell), **options)

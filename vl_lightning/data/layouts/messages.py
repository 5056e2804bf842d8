"""Chat messages, in any of their spellings, as draft turns."""

from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.content import parts_in, read_calls, read_content
from vl_lightning.data.layouts.draft import Draft
from vl_lightning.data.layouts.locate import Locator
from vl_lightning.data.layouts.values import (
    Record,
    as_dict,
    as_json,
    as_list,
    as_number,
    as_text,
    first,
    present,
    structure_in,
    wrong,
)
from vl_lightning.data.layouts.watched import peek, watch
from vl_lightning.data.limits import MAX_TURNS, brief, check_count
from vl_lightning.errors import RowError

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "tool_response", "function"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_CONTENT_KEYS = ("content", "value", "tool_calls", "function_call", "arguments")


def read_messages(messages: list[Record], locator: Locator) -> list[Draft]:
    drafts: list[Draft] = []
    parts_are_json = False
    check_count(len(messages), MAX_TURNS, "turns")
    is_scaled = any(present(message, ["loss_scale"]) for message in messages)
    for message in messages:
        if not present(message, ("role", "from")) and present(message, ("human", "user")):
            drafts += read_pair(message)
            continue
        name = first(message, ("role", "from"))
        role = _ROLES.get(name.strip().lower()) if isinstance(name, str) else None
        if role is None:
            detail = f"{brief(name)} in {brief(message)}"
            raise RowError("unknown role", detail, "Set `role` or `from` to system, user, assistant or tool.")
        key = present(message, ("content", "value")) or "content"
        if (role == "user" or parts_are_json) and (parts := parts_in(message.get(key))):
            message[key] = parts
            parts_are_json = True
        previous = drafts[-1] if drafts and drafts[-1].role == "assistant" else None
        if role == "call":
            calls = read_calls(message.get(key) or message)
            weight = _weight(message)
            if previous:  # Some layouts give each call a message of its own.
                previous.tool_calls += calls
            else:
                drafts.append(Draft("assistant", [], calls, weight=weight))
            continue
        draft = _read_turn(message, key, role, locator)
        if previous and role == "assistant" and is_scaled:
            # ms-swift splits one turn in order to weigh its pieces.
            last = previous.text[sum(len(text) for text, _ in previous.openings) :]
            previous.openings += ((last, previous.weight),)
            previous.parts += draft.parts
            previous.weight = draft.weight
            previous.tool_calls += draft.tool_calls
            previous.reasoning = (previous.reasoning or "") + (draft.reasoning or "") or None
        else:
            drafts.append(draft)
    return drafts


def as_messages(value: Any) -> list[Record] | None:
    """The messages that a question or an answer holds, also as JSON text. None for other data, whatever its keys."""
    if isinstance(value, str):
        mentions_roles = value.lstrip().startswith(("[", "{")) and ("role" in value or "from" in value)
        value = watch(structure_in(value)) if mentions_roles else None
    if isinstance(value, dict) and len(value) == 1 and (key := present(value, keys.CHAT)):
        value = value[key]
    entries = [entry for entry in (value if isinstance(value, list) else [value]) if entry is not None]
    return entries if any(map(role_of, entries)) and all(isinstance(entry, dict) for entry in entries) else None


def role_of(message: Any) -> str | None:
    """None for what is no message."""
    if not isinstance(message, dict) or not present(message, _CONTENT_KEYS):
        return None
    name = peek(message, "role") or peek(message, "from")
    return _ROLES.get(name.strip().lower()) if isinstance(name, str) else None


def read_pair(pair: Record) -> list[Draft]:
    """As The Cauldron and early ms-swift write an exchange."""
    if (question := first(pair, ("user", "human"))) is None:
        raise wrong("a pair", pair, "an object with `user` and `assistant`")
    return exchange(question, first(pair, ("assistant", "gpt")))


def exchange(question: Any, answer: Any) -> list[Draft]:
    user = Draft("user", [as_text(question, "the question")])
    return [user] if answer is None else [user, Draft("assistant", [as_text(answer, "the answer")])]


def read_tools(value: Any) -> tuple[Record, ...]:
    """Tool descriptions in OpenAI's form, which the chat templates expect."""
    listed = as_list(value if isinstance(value, str) else as_json(value, "tools"), "tools")
    tools = [as_dict(tool, "a tool") for tool in listed]
    return tuple(tool if "function" in tool else {"type": "function", "function": tool} for tool in tools)


def _read_turn(message: Record, key: str, role: str, locator: Locator) -> Draft:
    draft = read_content(message.get(key), role, locator)
    if role == "assistant":
        draft.tool_calls += read_calls(first(message, ("tool_calls", "function_call")))
        if not draft.reasoning and (reasoning := first(message, ("reasoning_content", "reasoning", "thinking"))):
            draft.reasoning = as_text(reasoning, "the reasoning")
        draft.weight = _weight(message)
    if peek(message, key) is None and not draft.tool_calls and not draft.reasoning:
        raise RowError("message without content", brief(message), "Give it `content` or `value`, or remove it.")
    return draft


def _weight(message: Record) -> float:
    weight = 1.0
    for key in ("loss", "loss_weight", "loss_scale", "weight"):
        if key in message and message[key] is not None:
            weight *= as_number(message[key], key, minimum=0)
    return weight

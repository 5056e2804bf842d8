"""How a model is told of tools, writes its calls, and gets their results. Its chat template decides."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from vl_lightning.data.row import Part, Turn

Schema = dict[str, Any]
"""A tool, as {"type": "function", "function": {"name", "description", "parameters"}}."""

_CALL = re.compile(r"<tool_call>(.*?)(</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\n]*)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the templates write them
_JSON_FORM = '<tool_call>\n{"name": NAME, "arguments": {ARGUMENT: VALUE}}\n</tool_call>'
_TAGGED_FORM = "<tool_call>\n<function=NAME>\n<parameter=ARGUMENT>\nVALUE\n</parameter>\n</function>\n</tool_call>"


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    fault: str = ""
    """Why it could not be read, in words for the model."""


class CallFormat:
    """A template without tools would drop them. For such a one the JSON form is written into the turns themselves."""

    def __init__(self, template: str) -> None:
        self._is_native = "tool_call" in template
        self._is_tagged = "<function=" in template

    def offering(self, turns: Sequence[Turn], tools: Sequence[Schema]) -> tuple[tuple[Turn, ...], tuple[Schema, ...]]:
        """The turns and the tools to give the template."""
        if self._is_native or not tools:
            return tuple(turns), tuple(tools)
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        offer = f"# Tools\n\nYou can call these:\n<tools>\n{listed}\n</tools>\n\nWrite each call as:\n{_JSON_FORM}"
        first, *others = turns
        if first.role == "system":
            return (replace(first, parts=joined([*first.parts, f"\n\n{offer}"])), *others), ()
        return (Turn("system", (offer,)), *turns), ()

    def answering(self, turns: Sequence[Turn]) -> list[Turn]:
        """What to give the template for a user's turn, or for the results of one turn's calls."""
        if self._is_native or turns[0].role != "tool":
            return list(turns)
        parts: list[Part] = []
        for turn in turns:
            parts += ["\n<tool_response>\n" if parts else "<tool_response>\n", *turn.parts, "\n</tool_response>"]
        return [Turn("user", joined(parts))]

    def written(self, name: str, arguments: Mapping[str, Any]) -> str:
        body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        if self._is_tagged:
            texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
            tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
            body = f"<function={name}>\n{tags}</function>"
        return f"<tool_call>\n{body}\n</tool_call>"

    def calls_in(self, text: str, tools: Mapping[str, Schema]) -> list[ToolCall]:
        calls = []
        for body, closing in _CALL.findall(text):
            try:
                if not closing:
                    raise ValueError("it has no end tag")
                calls.append(_tagged_call(body, tools) if self._is_tagged else _json_call(body))
            except (ValueError, RecursionError) as error:
                form = _TAGGED_FORM if self._is_tagged else _JSON_FORM
                inner = form.removeprefix("<tool_call>").removesuffix("</tool_call>").replace("\n", "")
                calls.append(ToolCall(fault=f"The call cannot be read: {error}. Write {inner} between its tags."))
        return calls


def joined(parts: Sequence[Part]) -> tuple[Part, ...]:
    """As a turn holds them: no empty text, and no two texts in a row."""
    found: list[Part] = []
    for part in parts:
        if isinstance(part, str) and found and isinstance(found[-1], str):
            found[-1] += part
        elif part != "":
            found.append(part)
    return tuple(found)


def _json_call(body: str) -> ToolCall:
    match json.loads(body, strict=False):
        case {"name": str(name), "arguments": dict(arguments)}:
            return ToolCall(name, arguments)
        case {"name": str(name), **others} if not others:
            return ToolCall(name)
    raise ValueError("it needs a name, and an object of arguments")


def _tagged_call(body: str, tools: Mapping[str, Schema]) -> ToolCall:
    found = _FUNCTION.fullmatch(body)
    if not found or _PARAMETER.sub("", found[2]).strip():
        raise ValueError("its tags do not match")
    name = found[1].strip()
    known = tools[name]["function"]["parameters"]["properties"] if name in tools else {}
    given = _PARAMETER.findall(found[2])
    return ToolCall(name, {key.strip(): _typed(text, known.get(key.strip(), {})) for key, text in given})


def _typed(text: str, parameter: Mapping[str, Any]) -> Any:
    """The tagged form has only texts. One that is not of its parameter's type stays a text, for the tool to refuse."""
    if parameter.get("type") == "string":
        return None if parameter.get("nullable") and text in ("None", "null") else text
    with suppress(ValueError):
        return json.loads(_PYTHON_WORDS.get(text.strip(), text))
    return text

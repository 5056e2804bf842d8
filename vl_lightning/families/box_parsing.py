"""Finding boxes in generated text, in the convention of any family.

The text may be cut off anywhere. So nothing here raises, and every repeat is bounded or possessive.
"""

import json
import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TextBox:
    values: tuple[float, ...]
    """(x1, y1, x2, y2), or (x, y) for a point, in the units of the text."""
    label: str | None = None
    written_at: tuple[tuple[int, int], ...] = field(default=(), compare=False, repr=False)
    """The ranges of the text that hold it and its label."""


_Label = tuple[str | None, tuple[tuple[int, int], ...]]
"""A label, and where it is written."""

_NO_LABEL: _Label = (None, ())


_NUMBER = r"-?\d{1,9}+(?:\.\d++)?+"
_PAIR = rf"\s*+{_NUMBER}\s*+,\s*+{_NUMBER}\s*+"
_BOX_TOKEN = re.compile(
    rf"""
      <\|object_ref_start\|> (?P<ref> (?:(?!<\|).)*+ ) <\|object_ref_end\|>
    | "label" \s*+ : \s*+ (?P<label> "(?:[^"\\]|\\.)*+" )
    | (?P<box>
          (?:<\|box_start\|>\s*+)? \({_PAIR}\) \s*+,\s*+ \({_PAIR}\) (?:\s*+<\|box_end\|>)?
        | <\|box_start\|>\s*+ \({_PAIR}\) \s*+<\|box_end\|>
        | \[{_PAIR} (?:,{_PAIR})? \]
      )
    | (?P<open> \{{ ) | (?P<close> \}} )
    """,
    re.VERBOSE | re.DOTALL,
)


def parse_boxes(text: str) -> list[TextBox]:
    """The boxes and points between box tokens, as bare lists, or in JSON objects."""
    found: list[tuple[re.Match[str], _Label, dict[str, _Label]]] = []
    # A JSON label may follow its box, so a box keeps its enclosing object and reads the label at the end.
    objects: list[dict[str, _Label]] = [{}]
    ref = _NO_LABEL
    previous_end = 0
    for token in _BOX_TOKEN.finditer(text):
        if text[previous_end : token.start()].strip(" \n,:"):
            ref = _NO_LABEL  # A name covers only the boxes that follow it directly.
        previous_end = token.end()
        match token.lastgroup:
            case "ref":
                ref = (token["ref"].strip() or None, (token.span(),))
            case "box":
                found.append((token, ref, objects[-1]))
            case "open":
                objects.append({})
            case "close" if len(objects) > 1:
                objects.pop()
            case "label" if len(objects) > 1:
                objects[-1]["label"] = (_unquote(token["label"]), (token.span("label"),))
    boxes = []
    for token, name, owner in found:
        label, label_at = owner.get("label", name)
        values = tuple(map(float, re.findall(_NUMBER, token["box"])))
        boxes.append(TextBox(values, label, (token.span(), *label_at)))
    return boxes


def _unquote(literal: str) -> str:
    try:
        # An escape may name half of a surrogate pair, which no file could be written with.
        return json.loads(literal, strict=False).encode(errors="replace").decode()
    except ValueError:
        return literal[1:-1]

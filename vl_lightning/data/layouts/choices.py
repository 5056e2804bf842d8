"""Multiple choice: the options appear as lettered lines, and the answer's letter is learned."""

import re
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.draft import Draft
from vl_lightning.data.layouts.values import Record, as_text, present, structure_in, wrong
from vl_lightning.data.layouts.watched import whole
from vl_lightning.data.limits import brief
from vl_lightning.errors import RowError

BY_PLACE = "the answer is a number, and is read as a place among the options, counted from 0"
NO_OPTION = "the answer is none of the options, and is learned as written"
_COLUMNS = [list(ascii_lowercase)] + [
    [stem + mark for mark in marks]
    for stem in ("option_", "option", "choice_", "choice")
    for marks in (ascii_lowercase, "0123456789", "123456789")
]


def read_options(record: Record) -> list[str]:
    if key := present(record, keys.OPTIONS):
        return as_options(record[key], key)
    for names in _COLUMNS:  # one for each option
        if names[0] in record and names[1] in record:
            return [as_text(record[name], "an option") for name in takewhile(record.__contains__, names)]
    return []


def as_options(value: Any, key: str) -> list[str]:
    value = whole(structure_in(value) if isinstance(value, str) else value)
    if isinstance(value, dict) and "".join(map(str, value)).upper() == ascii_uppercase[: len(value)]:
        value = list(value.values())
    elif isinstance(value, dict) and value.keys() == {"text", "label"}:  # ARC's form
        value = value["text"]
    if not isinstance(value, list) or len(value) > 26 or any(isinstance(item, dict | list | None) for item in value):
        remedy = f"Give a list of up to 26 texts, or `ignore: [{key}]`."
        raise RowError("wrong value", f"{key} is {brief(value)}", remedy)
    options = [as_text(item, "an option") for item in value]
    bare = [re.sub(rf"^\(?{letter}[.):]\s*", "", text) for letter, text in zip(ascii_uppercase, options, strict=False)]
    return bare if all(map(str.__ne__, bare, options)) else options


def lettered(options: list[str]) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, options, strict=False))


def place_options(drafts: list[Draft], options: list[str], is_number: bool, notes: list[str]) -> dict[str, str]:
    """Returns the letters by their options' texts, if letters are learned. `is_number`: the answer was no text."""
    question = next(draft for draft in reversed(drafts) if draft.role == "user")
    answer = drafts[-1] if drafts[-1].role == "assistant" else None
    given = answer.text.strip() if answer else ""
    letters = dict(zip(reversed(options), reversed(ascii_uppercase[: len(options)]), strict=True))
    is_lettered = all(re.search(rf"\b{letters[text]}\W+{re.escape(text)}", question.text) for text in options)
    is_shown = is_lettered or all(text in question.text for text in options)
    if is_shown and given in options and not is_number:  # the row makes sense as it is
        return {}
    if not is_lettered:
        question.parts.append("\n" * bool(question.text) + lettered(options))
    is_text = answer and all(isinstance(part, str) for part in answer.parts)
    if answer and is_text and (letter := _letter(given, options, is_number, notes)):
        answer.parts = [letter]
    return letters


def _letter(given: str, options: list[str], is_number: bool, notes: list[str]) -> str | None:
    letters = ascii_uppercase[: len(options)]
    if len(given) == 1 and given in letters:
        return given
    number = re.fullmatch(r"([0-9]{1,9})(?:\.0)?", given)  # pandas gives a column with gaps as floats
    place = int(number[1]) if number else None
    if given in options and (place is None or place >= len(options) or options[place] == given):
        return letters[options.index(given)]
    if (mark := re.fullmatch(r"\(?([A-Z])[.)]?", given.upper())) and mark[1] in letters:
        return mark[1]
    if place is None:
        notes.append(NO_OPTION)  # such as an explanation
        return None
    if place >= len(options) or given in options and not is_number:
        raise wrong("the answer", given, f"one of the letters {', '.join(letters)}, as it may count from 0 or from 1")
    notes.append(BY_PLACE)
    return letters[place]

"""Multiple choice: the options appear as lettered lines, and the answer's letter is learned."""

import re
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.draft import Draft
from vl_lightning.data.layouts.values import Record, as_text, is_blank, present, structure_in
from vl_lightning.data.layouts.watched import whole
from vl_lightning.data.limits import brief
from vl_lightning.errors import RowError

BY_PLACE = "the answer is a number, and is read as a place among the options, counted from {first}"
NO_OPTION = "the answer is none of the options, and is learned as written"
_STEMS = ("", "option", "choice", "opt", "op", "a", "ans", "answer_option", "answer_choice", "alternative", "ending")
_LONGEST_GAP = 2  # a key further on, such as `w` after `a` and `b`, is no option
_MARK = re.compile(r"\(?(?:([A-Za-z])|([0-9]{1,9})(?:\.0)?)[.)]?")  # pandas gives a column with gaps as floats
_BETWEEN_MARKS = re.compile(r"(?:[\s,;&]|\band\b)+")


@dataclass
class Options:
    texts: dict[str, str]
    """By letter. An empty option leaves a gap, so that the others keep their letters."""
    first: int = 0
    """The number that stands for A."""
    are_numbers: bool = False
    """They were stored as numbers, so an answer's type does not tell a place from a value."""

    @property
    def lines(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in self.texts.items())


def read_options(record: Record) -> Options | None:
    if key := present(record, keys.OPTIONS):
        options = as_options(record[key], key)
        return options if options.texts else None
    series = keys.series(record)
    for stem in _STEMS:
        if columns := option_columns(series.get(stem, {})):
            options = as_options({mark: record[name] for mark, name in columns.items()}, f"{stem}*")
            return options if options.texts else None
    return None


def option_columns(names: dict[str, str]) -> dict[str, str]:
    """Of a series of keys by their marks, those that count up from about A, 0 or 1."""
    for is_kind in (str.isalpha, str.isdigit):
        columns: dict[str, str] = {}
        last = 0
        for mark in sorted(filter(is_kind, names), key=_rank):
            if _rank(mark) > last + _LONGEST_GAP + bool(columns):
                break
            columns[mark] = names[mark]
            last = _rank(mark)
        if len(columns) > 1:
            return columns
    return {}


def as_options(given: Any, key: str) -> Options:
    by_mark = _by_mark(whole(structure_in(given) if isinstance(given, str) else given))
    first = int(all(mark.isdigit() and int(mark) > 0 for mark in by_mark or ()))
    cells = {_rank(mark) - first: cell for mark, cell in (by_mark or {}).items() if not is_blank(cell)}
    if by_mark is None or any(place >= 26 or isinstance(cell, dict | list) for place, cell in cells.items()):
        remedy = f"Give a list of up to 26 texts, or `ignore: [{key}]`."
        raise RowError("wrong value", f"{key} is {brief(given)}", remedy)
    texts = {ascii_uppercase[place]: as_text(cells[place], "an option") for place in sorted(cells)}
    bare = {letter: re.sub(rf"^\(?{letter}[.):]\s*", "", text) for letter, text in texts.items()}
    are_lettered = all(bare[letter] not in ("", text) for letter, text in texts.items())
    return Options(bare if are_lettered else texts, first, not any(isinstance(cell, str) for cell in cells.values()))


def _by_mark(value: Any) -> dict[str, Any] | None:
    """The options by their letters or numbers. None if the value holds no options."""
    if isinstance(value, dict) and value.keys() == {"text", "label"}:  # ARC's form
        if not all(isinstance(column, list) and len(column) == len(value["text"]) for column in value.values()):
            return None
        pairs = list(zip(value["label"], value["text"], strict=True))
    elif isinstance(value, dict):
        pairs = list(value.items())
    elif not isinstance(value, list):
        return None
    elif all(isinstance(item, dict) and item.keys() == {"text", "label"} for item in value):
        pairs = [(item["label"], item["text"]) for item in value]
    else:
        pairs = list(enumerate(value))
    by_mark = {str(mark).strip("(). ").lower(): cell for mark, cell in pairs}
    is_marked = any(all(re.fullmatch(form, mark) for mark in by_mark) for form in ("[a-z]", "[0-9]{1,2}"))
    return by_mark if is_marked and len(by_mark) == len(pairs) else None


def _rank(mark: str) -> int:
    return int(mark) if mark.isdigit() else ord(mark) - ord("a")


def place_options(drafts: list[Draft], options: Options, answer: Any) -> bool:
    """Adds them where the last question lacks them. Returns whether the answer is to be a letter."""
    question = next(draft for draft in reversed(drafts) if draft.role == "user")
    text = question.text
    is_lettered = all(_shows(text, letter, option) for letter, option in options.texts.items())
    is_shown = is_lettered or all(option in text for option in options.texts.values())
    if is_shown and isinstance(answer, str) and answer.strip() in options.texts.values():
        return False  # the row makes sense as it is
    if not is_lettered:
        question.parts.append(f"\n{options.lines}" if text else options.lines)
    return True


def _shows(question: str, letter: str, option: str) -> bool:
    return option in question and bool(re.search(rf"\b{letter}\W{{1,9}}{re.escape(option[:80])}", question))


def letters_of(answer: Any, options: Options, notes: list[str]) -> str | None:
    """Such as "B", or "A, C" for several. None for a text that stays as written, such as an explanation."""
    entries = answer if isinstance(answer, list) else [answer]
    if isinstance(answer, str):
        if letter := _letter(answer, options, notes):
            return letter
        entries = _marks_in(answer, options)
    letters = [_letter(entry, options, notes) for entry in _places(entries, options)]
    if letters and None not in letters:
        is_in_letters = isinstance(answer, str) and not re.search(r"[\d\[]", answer)
        return None if is_in_letters else ", ".join(sorted(set(filter(None, letters))))
    if not isinstance(answer, str):
        raise _no_option(answer, options)
    notes.append(NO_OPTION)
    return None


def _marks_in(answer: str, options: Options) -> list[Any]:
    """A text that lists several options: "A, C", "AC", "0, 2" or a list as JSON."""
    if isinstance(listed := structure_in(answer), list):
        return listed
    pieces = _BETWEEN_MARKS.split(answer.strip(), 26)
    if len(pieces) == 1 and pieces[0] == "".join(letter for letter in options.texts if letter in pieces[0]):
        return list(pieces[0])
    return pieces if all(len(piece.strip("().")) == 1 and _MARK.fullmatch(piece) for piece in pieces) else []


def _no_option(answer: Any, options: Options) -> RowError:
    remedy = f"It should be one of the letters {', '.join(options.texts)}; a number counts from {options.first}."
    return RowError("answer is no option", f"the answer is {brief(answer)}", remedy)


def _places(answer: list[Any], options: Options) -> list[Any]:
    """A 0 or 1 for each option becomes the letters of those with a 1."""
    flags = [str(entry).lower().removesuffix(".0") for entry in answer]
    if len(flags) < 2 or len(flags) != len(options.texts) or not set(flags) <= {"0", "1", "false", "true"}:
        return answer
    if sorted(flags) == ["0", "1"]:
        detail = f"the answer {brief(answer)} may name both options, or hold a 0 or 1 for each"
        raise RowError("answer names two options", detail, "Write the right letters in its place.")
    return [f"({letter})" for letter, flag in zip(options.texts, flags, strict=True) if flag in ("1", "true")]


def _letter(answer: Any, options: Options, notes: list[str]) -> str | None:
    given = as_text(answer, "the answer").strip()
    by_text = _with_text(given, options)
    if not (mark := _MARK.fullmatch(given)):
        return by_text
    place = _rank(mark[1].lower()) if mark[1] else int(mark[2]) - options.first
    by_mark = ascii_uppercase[place] if 0 <= place < 26 else ""
    if by_mark not in options.texts:
        if by_text:
            return by_text
        raise _no_option(answer, options)
    is_place = not isinstance(answer, str) and not options.are_numbers
    if by_text not in (None, by_mark) and not is_place:
        detail = f"the answer {brief(answer)} may stand for option {by_mark}, or be the text of option {by_text}"
        remedy = (
            f"Write one of the letters {', '.join(options.texts)} in brackets, such as (A). "
            'Where no answer is an option\'s text, `answer: "({answer})"` adds the brackets.'
        )
        raise RowError("answer names two options", detail, remedy)
    if mark[2] and by_text != by_mark:
        notes.append(BY_PLACE.format(first=options.first))
    return by_mark


def _with_text(given: str, options: Options) -> str | None:
    """The option that has this text, in any case unless the case tells two apart."""
    exact = [letter for letter, text in options.texts.items() if text.strip() == given]
    loose = [letter for letter, text in options.texts.items() if text.strip().casefold() == given.casefold()]
    if exact:
        return exact[0]
    return loose[0] if len(loose) == 1 and len(given) > 1 else None

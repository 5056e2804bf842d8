"""Which of a record's spare keys is likely its question or answer, for the line that a remedy offers."""

import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.values import is_blank
from vl_lightning.data.media.kinds import kind_of

# The likeliest come first.
_WORDS = {
    "question": "question problem query prompt instruction ques q task input prefix request user human sentence",
    "answer": "answer ans gt truth solution target response reply output completion a label reference caption "
    "transcript transcription description suffix result assistant gpt ocr text category class value",
    "chosen": "chosen preferred accepted better best good win winner positive pos correct right",
    "rejected": "rejected dispreferred worse worst bad lose loser negative neg incorrect wrong",
}
_ABOUT_THE_ROW = (
    "id ids idx index uid uuid type kind licence license copyright source src origin url link split subset dataset "
    "version width height size length count date time timestamp created author annotator language lang format hash "
    "score confidence difficulty level meta metadata path file filename"
)


def naming_remedy(record: Mapping[str, Any], spare: Iterable[str], wanted: Sequence[str]) -> str:
    """Proposes one of the `spare` keys for each of ours that is `wanted`."""
    names = set(map(keys.plain, spare))
    cells = dict(_cells({key: value for key, value in record.items() if keys.plain(key) in names}))
    chosen: dict[str, str] = {}
    for ours in wanted:
        if name := _by_name(cells, ours):
            chosen[ours] = name
            del cells[name]
    # Where no name tells: the longest texts, of which the last is the answer.
    missing = [ours for ours in wanted if ours not in chosen]
    longest = sorted(cells, key=lambda name: -len(str(cells[name])))[: len(missing)]
    chosen |= dict(zip(reversed(missing), reversed([name for name in cells if name in longest]), strict=False))

    lines = []
    if chosen:
        lines.append(columns_line({ours: chosen[ours] for ours in wanted if ours in chosen}))
    if "question" in wanted and "question" not in chosen:
        lines.append('`prompt: "..."`')
    lacking = [ours for ours in wanted if ours not in chosen and ours != "question"]
    remedy = f"Add {' and '.join(lines)} to the source, if that is what you mean." if lines else ""
    if lacking:
        remedy += f" Give the row {' and '.join(f'`{ours}`' for ours in lacking)}, or remove it."
    return remedy.strip()


def is_about_the_row(key: str) -> bool:
    """Such as an id, a source or a date."""
    return keys.words(key).split("_")[-1] in _ABOUT_THE_ROW.split()


def columns_line(columns: Mapping[str, str]) -> str:
    return f"`columns: {{{', '.join(f'{ours}: {_quoted(theirs)}' for ours, theirs in columns.items())}}}`"


def ignore_line(*names: str) -> str:
    return f"`ignore: [{', '.join(map(_quoted, names))}]`"


def template_line(setting: str, *names: str) -> str:
    template = "\n".join(f"{{{name}}}" for name in names)
    return f"`{setting}: {json.dumps(template, ensure_ascii=False)}`"


@functools.lru_cache(maxsize=1024)
def _quoted(name: str) -> str:
    """As YAML needs it, to read it as text."""
    is_plain = re.fullmatch(r"[^\W\d][\w. -]*\*?", name) and not name.endswith(" ")
    is_word = name.lower() in ("yes", "no", "on", "off", "true", "false", "null")
    return name if is_plain and not is_word else json.dumps(name, ensure_ascii=False)


def _cells(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values that could be text for the model, by their dotted names."""
    for key, value in record.items():
        name = f"{prefix}{key}"
        if is_blank(value) or kind_of(value) or is_about_the_row(str(key)):
            continue
        inner = dict(_cells(value, f"{name}.")) if isinstance(value, dict) and not prefix else {}
        if any(_by_name(inner, ours) for ours in _WORDS):
            yield from inner.items()
        else:
            yield name, value


def _by_name(cells: Mapping[str, Any], ours: str) -> str | None:
    for word in _WORDS[ours].split():
        for name in cells:
            if {word, f"{word}s"} & set(keys.words(name.rpartition(".")[2]).split("_")):
                return name
    return None

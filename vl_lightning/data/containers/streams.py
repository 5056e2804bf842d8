"""Cutting JSON and line-based text into records."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from vl_lightning.data import limits
from vl_lightning.errors import RowError, UserError

Rows = Iterator[tuple[int | str, str | RowError]]
"""Each record's line number or other place, with its JSON text or the reason why it has none."""

CHARADES_LINE = re.compile(r"\s*(\S+)\s+(-?\d+(?:\.\d*)?)\s+(-?\d+(?:\.\d*)?)\s*##(.*)")
_NOT_BETWEEN = re.compile(r"[^\s,]")


def line_rows(file: TextIO) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in enumerate(file, 1) if line.strip())


def charades_rows(file: TextIO) -> Rows:
    for number, line in line_rows(file):
        if match := CHARADES_LINE.match(line):
            record = {"vid": match[1], "query": match[4].strip(), "spans": [[float(match[2]), float(match[3])]]}
            yield number, json.dumps(record, ensure_ascii=False)
        else:
            yield number, RowError("invalid line", limits.brief(line), "Write it as `VID START END##sentence`.")


def json_rows(file: TextIO, name: str) -> Rows:
    """The items of an array, or objects that follow one another."""
    # Only where each one ends is needed, so nothing is built.
    decode = json.JSONDecoder(strict=False, parse_int=str, object_pairs_hook=len).raw_decode
    text, line, counted, in_array = file.read(), 1, 0, False
    item = _NOT_BETWEEN.search(text)
    while item:
        start, end = item.span()
        line, counted = line + text.count("\n", counted, start), start
        if item[0] == ("]" if in_array else "["):
            in_array = not in_array
        else:
            try:
                end = decode(text, start)[1]
            except RecursionError:
                raise UserError(f"{name}:{line}: {limits.too_deep()}") from None
            except json.JSONDecodeError as error:
                near = text[max(error.pos - 30, start) : error.pos + 30].encode(errors="replace").decode()
                message = f"{name}:{error.lineno}: invalid JSON: {error.msg}, near {near!r}. Correct the file."
                raise UserError(message) from None
            yield line, text[start:end]
        item = _NOT_BETWEEN.search(text, end)
    if in_array:
        line += text.count("\n", counted)
        raise UserError(f"{name}:{line}: invalid JSON: the array never closes. Is the file cut short?")

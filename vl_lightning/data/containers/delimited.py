"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TextIO

from vl_lightning.data import limits
from vl_lightning.data.containers.streams import Rows
from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.values import structure_in
from vl_lightning.errors import RowError, UserError, require

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 30  # Lines; a title may stand above the header.


def csv_rows(file: TextIO, name: str, columns: Mapping[str, str]) -> Rows:
    theirs = {ours: keys.plain(column) for ours, column in columns.items()}
    top = list(itertools.islice(file, _HEADER_WITHIN))
    if not "".join(top).strip():
        return
    # An answer that looks like JSON must reach the model exactly as it was written.
    verbatim = {*keys.TEXT} - {*theirs.values()} | {column for ours, column in theirs.items() if ours in keys.TEXT}
    previous_limit = csv.field_size_limit(limits.MAX_ROW_BYTES)
    try:
        skipped, separator, header = _find_header(top, name, {*keys.ALL, *theirs.values()})
        lines = itertools.chain(top[skipped:], file)
        for line, cells in _split(lines, separator, skipped, name):
            if isinstance(cells, RowError):
                yield line, cells
            elif any(cell.strip() for cell in cells) and not _repeats(cells, header):
                yield line, _record(cells, header, verbatim, separator)
    finally:
        csv.field_size_limit(previous_limit)


def _find_header(top: list[str], name: str, known: set[str]) -> tuple[int, str, list[str]]:
    """The header's line number, separator and names: the first line that names a known column, else the first."""
    candidates = []
    for number, line in enumerate(top, 1):
        splits = {
            mark: [keys.plain(cell) for cell in next(csv.reader([line[:65536]], delimiter=mark, skipinitialspace=True))]
            for mark in _SEPARATORS
        }
        separator, header = max(splits.items(), key=lambda item: (len(known.intersection(item[1])), len(item[1])))
        if any(header):
            candidates.append((number, separator, header))
    require(candidates, f"{name} has no header. Put the columns' names on its first line.")
    chosen = next((item for item in candidates if known.intersection(item[2])), candidates[0])
    first_width, chosen_width = (sum(map(bool, item[2])) for item in (candidates[0], chosen))
    if first_width >= chosen_width > 1 and len(known.intersection(chosen[2])) == 1:
        chosen = candidates[0]  # Too full for a title: the later line is data that happens to hold a known word.
    number, separator, header = chosen
    for column, count in Counter(filter(None, header)).items():
        require(count == 1, f"{name}:{number}: the header has {count} columns named {column!r}. Rename all but one.")
    return number, separator, header


def _split(lines: Iterator[str], separator: str, skipped: int, name: str) -> Iterator[tuple[int, list[str] | RowError]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    remedy = 'Put the whole cell in quotes, and write each quote inside it as "".'
    while True:
        line = skipped + reader.line_num + 1
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if skipped + reader.line_num > line:  # The rows that the open quote swallowed cannot be counted.
                raise UserError(f"{name}:{line}: a quote is not closed properly ({error}). {remedy}") from None
            yield line, RowError("invalid CSV", str(error), remedy)


def _repeats(cells: list[str], header: list[str]) -> bool:
    """Files that were joined end to end repeat their header."""
    return len(header) == len(cells) > 1 and all(
        len(cell) < 200 and keys.plain(cell.lstrip("\ufeff")) == name for cell, name in zip(cells, header, strict=True)
    )


def _record(cells: list[str], header: list[str], verbatim: set[str], separator: str) -> str | RowError:
    width = max(position for position, name in enumerate(header, 1) if name)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        detail = f"the row has {len(cells)} cells and the header names {width}"
        return RowError(
            "wrong cell count", detail, f"Give every cell, and put those that hold {separator!r} in quotes."
        )
    record = {
        name: None if not cell.strip() else cell if name in verbatim else structure_in(cell)
        for name, cell in zip(header, cells, strict=False)
        if name
    }
    return json.dumps(record, ensure_ascii=False)

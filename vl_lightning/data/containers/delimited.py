"""Rows of cells under a header: CSV and TSV as spreadsheets and scripts write them, and a workbook's sheet."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from vl_lightning.data import limits
from vl_lightning.data.containers.splits import Request
from vl_lightning.data.containers.table import Remarked, Rows
from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.values import structure_in
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.errors import RowError, UserError, require

HEADER_WITHIN = 30  # Lines; a title may stand above the header.
_SEPARATORS = ",\t;|"
_FORMULA_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"}

Line = tuple[int, list[str]]
"""A line's number and its cells."""


class FaultyCell(str):
    """A cell that must not be learned."""

    fault: RowError

    @classmethod
    def of(cls, text: str, fault: RowError) -> Self:
        cell = cls(text)
        cell.fault = fault
        return cell


class Header(NamedTuple):
    line: int
    """0 where the rows start without one."""
    names: list[str]


def csv_rows(lines: Iterator[str], name: str, request: Request) -> Rows:
    top = list(itertools.islice(lines, HEADER_WITHIN))
    if not "".join(top).strip():
        return
    known = known_columns(request)
    previous_limit = csv.field_size_limit(limits.MAX_ROW_BYTES)
    try:
        separators = [_separator(line, known) for line in top]
        header = find_header(list(enumerate(map(_cells, top, separators), 1)), name, known)
        separator = separators[header.line - 1] if header.line else _separator("".join(top).lstrip(), known)
        rest = _split(itertools.chain(top[header.line :], lines), separator, header.line, name)
        yield from cell_rows(rest, header, request, f"put those that hold {separator!r} in quotes")
    finally:
        csv.field_size_limit(previous_limit)


def known_columns(request: Request) -> set[str]:
    return {*keys.ALL, *keys.OF_MATCHES, *map(keys.plain, request.source.columns.values())}


def find_header(top: list[Line], name: str, known: set[str]) -> Header:
    """The first line that names a known column, else the first."""
    filled = [(number, cells) for number, cells in top if any(cell.strip() for cell in cells)]
    require(filled, f"{name} has no header. Put the columns' names on its first line.")
    first = filled[0][1]
    number, cells = next((line for line in filled if known.intersection(map(keys.plain, line[1]))), filled[0])
    if _width(first) >= _width(cells) > 1 and len(known.intersection(map(keys.plain, cells))) == 1:
        number, cells = filled[0]  # Too full for a title: the later line is data that happens to hold a known word.
    if any(map(kind_of, cells)) and not known.issuperset(keys.plain(cell) for cell in cells if cell.strip()):
        is_pair = len(first) == 2 and kind_of(first[0]) in ("image", "video")
        require(is_pair, f"{name}:{number} is a row, and no header. Put the columns' names on the first line.")
        return Header(0, [str(kind_of(first[0])), "caption"])
    for cell in cells:
        if isinstance(cell, FaultyCell):
            raise UserError(f"{name}:{number}: in the header, {cell.fault.detail}. Give each column a name of its own.")
    names = list(map(keys.plain, cells))
    for column, count in Counter(filter(None, names)).items():
        require(count == 1, f"{name}:{number}: the header has {count} columns named {column!r}. Rename all but one.")
    while not names[-1]:
        names.pop()
    return Header(number, names)


def cell_rows(
    lines: Iterable[tuple[int, list[str] | RowError]],
    header: Header,
    request: Request,
    if_too_many: str,
    notes: Iterable[str] = (),
) -> Rows:
    """The records of the lines below a header."""
    theirs = {ours: keys.plain(column) for ours, column in request.source.columns.items()}
    # An answer that looks like JSON must reach the model exactly as it was written.
    verbatim = {*keys.TEXT} - {*theirs.values()} | {column for ours, column in theirs.items() if ours in keys.TEXT}
    width = len(header.names)
    for number, cells in lines:
        if isinstance(cells, RowError):
            yield number, cells
        elif not any(cell.strip() or isinstance(cell, FaultyCell) for cell in cells) or _repeats(cells, header.names):
            continue
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            detail = f"the row has {len(cells)} cells and the header names {width}"
            yield number, RowError("wrong cell count", detail, f"Give every cell, and {if_too_many}.")
        else:
            yield number, _record(cells, header.names, verbatim, request, notes).to_json()


def formula_error(text: str, cell_name: str) -> FaultyCell:
    remedy = "Correct its formula. If that is the text to learn, give the row as JSON Lines."
    return FaultyCell.of(text, RowError("error in a cell", f"{cell_name} shows {text}", remedy))


def _record(cells: list[str], names: list[str], verbatim: set[str], request: Request, notes: Iterable[str]) -> Remarked:
    record = Remarked(notes=notes)
    for place, (name, cell) in enumerate(zip(names, cells, strict=False)):
        if not name and (place == 0 and cell.isdigit() or not cell.strip()):  # pandas leaves its index unnamed
            continue
        name = name or f"column_{place + 1}"
        if cell in _FORMULA_ERRORS and not isinstance(cell, FaultyCell):
            cell = formula_error(cell, f"the cell under `{name}`")
        if isinstance(cell, FaultyCell) and not request.ignores(name):
            record.faults[name] = cell.fault.args
            record[name] = cell.strip() or "?"
        elif not cell.strip():
            record[name] = None
        else:
            record[name] = cell if name in verbatim else structure_in(cell)
    return record


def _separator(line: str, known: set[str]) -> str:
    def merit(separator: str) -> tuple[int, bool, int]:
        cells = _cells(line.partition("\n")[0], separator)
        return len(known.intersection(map(keys.plain, cells))), len(cells) > 1 and bool(kind_of(cells[0])), len(cells)

    return max(_SEPARATORS, key=merit)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True))


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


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


def _repeats(cells: list[str], names: list[str]) -> bool:
    """Files that were joined end to end repeat their header."""
    pairs = zip(cells, names, strict=False)
    return len(cells) >= len(names) > 1 and all(len(cell) < 200 and keys.plain(cell) == name for cell, name in pairs)

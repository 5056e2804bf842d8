"""A workbook's table, as its cells show it."""

import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element

import openpyxl
from defusedxml import ElementTree
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._read_only import ReadOnlyWorksheet
from openpyxl.worksheet.cell_range import CellRange

from vl_lightning.data import limits
from vl_lightning.data.containers import delimited
from vl_lightning.data.containers.cell_text import shown
from vl_lightning.data.containers.delimited import FaultyCell, Line
from vl_lightning.data.containers.splits import Request, part_to_read
from vl_lightning.data.containers.table import Rows
from vl_lightning.data.layouts import keys
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.errors import RowError, UserError, require

_AS_CSV = 'Save the sheet as "CSV UTF-8"'
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, IndexError, SyntaxError, TypeError, ValueError)


def workbook_rows(path: Path, request: Request) -> Rows:
    try:
        with zipfile.ZipFile(path) as archive:  # a member yields no more than it declares
            limits.check_unpacked(sum(item.file_size for item in archive.infolist()), path.stat().st_size, str(path))
            has_pictures = any(name.startswith("xl/media/") for name in archive.namelist())
        quiet = warnings.catch_warnings(action="ignore")  # about features that openpyxl could not save again
        with quiet, closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            yield from _rows({sheet.title: sheet for sheet in workbook.worksheets}, path, request, has_pictures)
    except UserError:
        raise
    except _DAMAGE as error:
        raise UserError(f"{path} is no whole workbook ({error}). Save it again, or as CSV.") from None


def _rows(sheets: dict[str, ReadOnlyWorksheet], path: Path, request: Request, has_pictures: bool) -> Rows:
    known = delimited.known_columns(request)
    tops = {name: _top(sheet) for name, sheet in sheets.items()}
    filled = [name for name in sheets if tops[name]]
    if not filled:
        return
    tables = [name for name in filled if _is_table(tops[name], known)] or filled
    chosen = part_to_read(filled if request.source.records else tables, request, path)
    if chosen is None:
        raise UserError(
            f"{path} has the sheets {', '.join(map(repr, tables))}. Name the one with the rows in the source, as in "
            f"`records: {tables[0]!r}`. To read several, list the source once for each."
        )
    marks = _marks(sheets[chosen])
    names_media = any(kind_of(cell) for _, cells in tops[chosen] for cell in cells)
    require(
        names_media or not (has_pictures and marks.has_drawing),
        f"{path} has pictures on the sheet {chosen!r}, which are not read. Save them as files, and name those in a "
        f"column `image`. If they mean nothing: {_AS_CSV}.",
    )
    lines = (line for line in _merged(_lines(sheets[chosen], marks.uncomputed), marks.merged) if line[1])
    top = list(itertools.islice(lines, delimited.HEADER_WITHIN))
    header = delimited.find_header(top, str(path), known)
    below = (line for line in itertools.chain(top, lines) if line[0] > header.line)
    padded = ((number, cells + [""] * (len(header.names) - len(cells))) for number, cells in below)
    notes = [f"the sheet {name!r} holds no table, and is not read" for name in filled if name not in tables]
    written = 0
    for number, row in delimited.cell_rows(padded, header, request, "name each column in the header", notes):
        written += len(str(row))  # one shared text can fill any number of cells
        limits.check_unpacked(written // 10, path.stat().st_size, str(path))
        yield number, row


def _top(sheet: ReadOnlyWorksheet) -> list[Line]:
    return list(itertools.islice((line for line in _lines(sheet, {}) if any(line[1])), delimited.HEADER_WITHIN))


def _is_table(top: list[Line], known: set[str]) -> bool:
    """As against a title or a column of remarks."""
    has_columns = any(sum(map(bool, cells)) > 1 or known.intersection(map(keys.plain, cells)) for _, cells in top)
    return len(top) > 1 and has_columns


@dataclass
class _Marks:
    """What openpyxl does not tell of a sheet that it streams."""

    merged: list[CellRange] = field(default_factory=list)
    uncomputed: dict[int, set[int]] = field(default_factory=dict)
    """By row, the columns of the formulas that were saved without a value."""
    has_drawing: bool = False


def _marks(sheet: ReadOnlyWorksheet) -> _Marks:
    marks = _Marks()
    with sheet._get_source() as file:
        for _, element in ElementTree.iterparse(file):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                marks.merged.append(CellRange(element.get("ref")))
            elif tag == "drawing":
                marks.has_drawing = True
            elif tag == "row":
                element.clear()
            elif tag == "c" and _is_uncomputed(element):
                cell = CellRange(element.get("r"))
                marks.uncomputed.setdefault(cell.min_row, set()).add(cell.min_col)
    return marks


def _is_uncomputed(cell: Element) -> bool:
    has_value = cell.findtext("{*}v") or cell.get("t") == "str"  # a formula may give an empty text
    return not has_value and cell.find("{*}f") is not None


def _lines(sheet: ReadOnlyWorksheet, uncomputed: dict[int, set[int]]) -> Iterator[Line]:
    sheet.reset_dimensions()  # some programs declare wrong ones
    remedy = "Open the workbook in a spreadsheet program, and save it again."
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = list(map(_text, row))
        for column in uncomputed.get(number, ()):
            detail = f"cell {get_column_letter(column)}{number} was saved without its value"
            cells[column - 1] = FaultyCell.of("", RowError("formula not computed", detail, remedy))
        yield number, cells


def _text(cell: ReadOnlyCell) -> str:
    if cell.value is None:
        return ""
    if cell.data_type == "e":
        return delimited.formula_error(cell.value, f"cell {cell.coordinate}")
    text = shown(cell.value, cell.number_format or "General")
    if text is None:
        detail = (
            f"cell {cell.coordinate} holds {cell.value}, and its format {cell.number_format!r} may show it otherwise"
        )
        return FaultyCell.of(
            str(cell.value), RowError("formatted cell", detail, f"{_AS_CSV}, which has what it shows.")
        )
    return re.sub("\r\n?", "\n", unescape(text))


def _merged(lines: Iterator[Line], ranges: list[CellRange]) -> Iterator[Line]:
    """A cell that spans rows shows its text in each. One that spans columns belongs to none of them."""
    waiting = sorted(ranges, key=lambda area: -area.min_row)
    current: list[tuple[CellRange, str]] = []
    for number, cells in lines:
        while waiting and waiting[-1].min_row <= number:
            area = waiting.pop()
            current.append((area, cells[area.min_col - 1] if area.min_col <= len(cells) else ""))
        current = [(area, text) for area, text in current if area.max_row >= number and text]
        # Where all of a line is merged into the one above, the two are one row.
        is_row = any(cells)
        for area, text in current if is_row else ():
            cells += [""] * (area.max_col - len(cells))
            if area.min_col == area.max_col:
                cells[area.min_col - 1] = text
                continue
            fault = RowError("merged cells", f"the cells {area.coord} are merged", "Unmerge them, and fill in each.")
            for column in range(area.min_col, area.max_col + 1):
                cells[column - 1] = FaultyCell.of(text if column == area.min_col else "", fault)
        yield number, cells

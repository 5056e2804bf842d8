"""Gzip files and workbooks, unpacked once into the cache."""

import csv
import gzip
import zipfile
import zlib
from contextlib import closing
from datetime import datetime
from pathlib import Path

from vl_lightning.data import limits
from vl_lightning.data.containers.table import fingerprint_of
from vl_lightning.errors import UserError
from vl_lightning.files import atomic_file


def unpacked(path: Path, cache: Path) -> Path:
    """The plain file: a gzip's content, a workbook's first sheet as CSV, or else `path` itself."""
    if path.suffix.lower() == ".gz":
        unpack, ending = _gunzip, Path(path.stem).suffix
    elif path.suffix.lower() == ".xlsx":
        unpack, ending = _write_first_sheet, ".csv"
    else:
        return path
    plain = cache.absolute() / "tables" / f"{fingerprint_of([path])}-plain{ending}"
    if not plain.exists():
        with atomic_file(plain) as draft:
            unpack(path, draft)
    return plain


def _gunzip(path: Path, plain: Path) -> None:
    try:
        with path.open("rb") as packed, gzip.open(packed) as file, plain.open("wb") as out:
            while block := file.read(1 << 20):
                out.write(block)
                limits.check_unpacked(out.tell(), packed.tell(), str(path))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Write or download it again.") from None


def _write_first_sheet(path: Path, plain: Path) -> None:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:  # a member yields no more than it declares
            limits.check_unpacked(sum(item.file_size for item in archive.infolist()), path.stat().st_size, str(path))
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(workbook), plain.open("w", encoding="utf-8", newline="") as out:
            sheet, writer, width = workbook.worksheets[0], csv.writer(out), 0
            sheet.reset_dimensions()  # some programs declare wrong ones
            for cells in sheet.iter_rows(values_only=True):
                width = max(width, len(cells))  # a row ends at its last filled cell
                writer.writerow([*map(_shown, cells), *[""] * (width - len(cells))])
                limits.check_unpacked(out.tell(), path.stat().st_size, str(path))
    except (zipfile.BadZipFile, zlib.error, KeyError, IndexError, SyntaxError, TypeError) as error:
        raise UserError(f"{path} is no whole workbook ({error}). Save it again, or as CSV.") from None


def _shown(cell: object) -> object:
    """A date is stored with a time of midnight."""
    return cell.date() if isinstance(cell, datetime) and cell.time() == datetime.min.time() else cell

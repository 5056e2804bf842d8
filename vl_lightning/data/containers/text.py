"""Text files and workbooks as tables."""

import gzip
import zlib
from functools import partial
from pathlib import Path

from vl_lightning.data import limits
from vl_lightning.data.containers import sniff, streams
from vl_lightning.data.containers.annotations import label_studio
from vl_lightning.data.containers.annotations.records import AnnotatedTable, picture_rows
from vl_lightning.data.containers.decoding import lines_of, text_of
from vl_lightning.data.containers.delimited import csv_rows
from vl_lightning.data.containers.splits import Request, require_no_parts
from vl_lightning.data.containers.stored import StoredTable
from vl_lightning.data.containers.table import Rows, Table, fingerprint_of
from vl_lightning.data.containers.wrapped import unwrapped_rows
from vl_lightning.errors import UserError
from vl_lightning.files import atomic_file


def open_text(original: Path, request: Request) -> Table:
    name = str(original)
    folder = original.absolute().parent
    path = _unpacked(original, request.cache)
    head = sniff.read_head(path, name)
    form = sniff.text_form(path, name, head)
    for_request = fingerprint_of([path], name, request.settings)
    is_json = form in ("json", "jsonl")
    fingerprint = fingerprint_of([path], form) if is_json else for_request
    in_place = form == "jsonl" and (b"\n" in head or b"\r" not in head)
    rows = partial(_rows, path, name, form, request)
    table = StoredTable(name, folder, fingerprint, request.cache, path if in_place else rows)
    if is_json and len(table) == 1 and head.lstrip().startswith(b"{"):
        return AnnotatedTable(name, folder, for_request, request, partial(unwrapped_rows, table, path, request))
    require_no_parts(original, request)
    if is_json and label_studio.is_task(table.first_record(), name):
        tasks = partial(picture_rows, label_studio.read(table), request)
        return AnnotatedTable(name, folder, for_request, request, tasks)
    return table


def open_workbook(path: Path, request: Request) -> Table:
    from vl_lightning.data.containers.workbook import workbook_rows

    fingerprint = fingerprint_of([path], request.settings)
    rows = partial(workbook_rows, path, request)
    return StoredTable(str(path), path.absolute().parent, fingerprint, request.cache, rows)


def _rows(path: Path, name: str, form: sniff.Form, request: Request) -> Rows:
    match form:
        case "json":
            return streams.json_rows(text_of(path.read_bytes(), name), name)
        case "jsonl":
            return streams.line_rows(lines_of(path, name))
        case "csv":
            return csv_rows(lines_of(path, name), name, request)
        case "charades":
            return streams.charades_rows(lines_of(path, name))
        case "texts" | "list":
            return streams.text_rows(lines_of(path, name), request)


def _unpacked(path: Path, cache: Path) -> Path:
    """A gzip file's content, written once into the cache. Any other file is itself."""
    if path.suffix.lower() != ".gz":
        return path
    plain = cache.absolute() / "tables" / f"{fingerprint_of([path])}-plain{Path(path.stem).suffix}"
    if plain.exists():
        return plain
    try:
        with atomic_file(plain) as draft, path.open("rb") as packed, gzip.open(packed) as file, draft.open("wb") as out:
            while block := file.read(1 << 20):
                out.write(block)
                limits.check_unpacked(out.tell(), packed.tell(), str(path))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Write or download it again.") from None
    return plain

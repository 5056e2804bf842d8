"""Text files as tables."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from vl_lightning.data.containers import sniff
from vl_lightning.data.containers.coco import image_folder
from vl_lightning.data.containers.delimited import csv_rows
from vl_lightning.data.containers.packed import unpacked
from vl_lightning.data.containers.stored import StoredTable
from vl_lightning.data.containers.streams import Rows, charades_rows, json_rows, line_rows
from vl_lightning.data.containers.table import fingerprint_of
from vl_lightning.data.containers.wrapped import unwrapped_rows
from vl_lightning.errors import UserError, require
from vl_lightning.options import Source


def open_text(original: Path, source: Source, cache: Path) -> StoredTable:
    path, name, folder = unpacked(original, cache), str(original), original.absolute().parent
    encoding, head = sniff.read_head(path, name)
    form = sniff.text_form(path, name, head)
    fingerprint = fingerprint_of([path], form, source.columns if form == "csv" else None)
    in_place = form == "jsonl" and encoding.startswith("utf-8") and ("\n" in head or "\r" not in head)
    rows = partial(_rows, path, name, encoding, form, source.columns)
    table = StoredTable(name, folder, fingerprint, cache, path if in_place else rows)
    is_one_object = len(table) == 1 and form in ("json", "jsonl") and head.lstrip().startswith("{")
    if not is_one_object:
        require(not source.records, f"`records` is for a JSON object around a list, and {name} is none. Remove it.")
        return table
    fingerprint = fingerprint_of([path], name, "unwrapped", source.records, source.columns)
    return StoredTable(name, image_folder(original), fingerprint, cache, partial(unwrapped_rows, table, source))


def _rows(path: Path, name: str, encoding: str, form: str, columns: Mapping[str, str]) -> Rows:
    # Bytes that are not UTF-8 pass through, so that only their rows are refused.
    with path.open(encoding=encoding, errors="surrogateescape" if encoding.startswith("utf-8") else "strict") as file:
        try:
            if form == "csv":
                yield from csv_rows(file, name, columns)
            elif form == "json":
                yield from json_rows(file, name)
            else:
                yield from line_rows(file) if form == "jsonl" else charades_rows(file)
        except UnicodeError as error:
            raise UserError(f"{name} starts as {encoding} but is not ({error}). Save it as UTF-8.") from None

"""Telling a file's encoding and form from its first bytes, since names often mislead."""

import json
import re
from pathlib import Path

from vl_lightning.data.containers.streams import CHARADES_LINE
from vl_lightning.errors import UserError

_HEAD_BYTES = 1 << 16
_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9", b"\xd0\xcf\x11\xe0")
_FORMS = "Use JSON, JSON Lines, CSV, TSV, .xlsx, Parquet or Arrow"


def is_arrow_or_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6).startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"))


def read_head(path: Path, name: object) -> tuple[str, str]:
    """The encoding, and the start of the text."""
    with path.open("rb") as file:
        raw = file.read(_HEAD_BYTES)
    if raw.startswith(_PACKED):
        raise UserError(f"{name} is compressed, and neither .gz nor .xlsx. Unpack it, or save the sheet as CSV.")
    if raw.startswith(b"version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer. Fetch the real file with `git lfs pull`.")
    encoding = json.detect_encoding(raw)
    return encoding, raw.decode(encoding, errors="replace")


def is_charades(head: str) -> bool:
    return any(CHARADES_LINE.match(line) for line in head.splitlines()[:20])


def text_form(path: Path, name: str, head: str) -> str:
    """One of json, jsonl, csv and charades."""
    start, ending = head.lstrip(), path.suffix.lower()
    if ending in (".csv", ".tsv") and not re.match(r'(\[\s*)?\{\s*"', start):
        return "csv"
    if start.startswith("["):
        return "json"
    if start.startswith("{"):
        lines = [line.rstrip() for line in re.split("[\r\n]+", start)]
        whole = len(lines) == 1 or any(line.startswith("{") and line.endswith("}") for line in lines)
        indented = "{" in lines and "}" in lines
        return "jsonl" if not indented and (whole or lines[0].endswith("}")) else "json"
    if not start or ending in _JSON_ENDINGS:
        return "jsonl"
    if is_charades(head):
        return "charades"
    if ending == ".txt" and "\t" in start.partition("\n")[0]:  # A spreadsheet's "Unicode text".
        return "csv"
    raise UserError(f"{name} is not a data file that we know. {_FORMS}, or Charades-STA's `VID START END##sentence`.")

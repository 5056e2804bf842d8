"""Telling a file's form from its first bytes, since names often mislead."""

import re
from pathlib import Path
from typing import Literal

from vl_lightning.data.containers.decoding import decoded, not_utf8
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.errors import UserError

Form = Literal["json", "jsonl", "csv", "charades", "texts", "list"]

_HEAD_BYTES = 1 << 16
_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9", b"\xd0\xcf\x11\xe0")
_FORMS = "Use JSON, JSON Lines, CSV, TSV, .xlsx, Parquet or Arrow"
_CHARADES = re.compile(rb"\s*\S+\s+-?[\d.]+\s+-?[\d.]+\s*##")
_FILE_THEN = re.compile(rb"(?:[^\t,;]{0,1000}?(?=\.\w+(?:[\t,;]|$))|[^\s,;]{0,1000})(\.\w{2,4})([\t ,;]|$)(.*)")
_A_FILE = re.compile(rb"\S+\.(?:xml|txt|json|png)", re.IGNORECASE)


def is_arrow_or_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6).startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"))


def read_head(path: Path, name: object) -> bytes:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(_PACKED):
        raise UserError(f"{name} is compressed, and neither .gz nor .xlsx. Unpack it, or save the sheet as CSV.")
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer. Fetch the real file with `git lfs pull`.")
    if b"\0" in head[:8]:
        raise not_utf8(name, 1)
    return head.removeprefix(b"\xef\xbb\xbf")


def text_form(path: Path, name: str, head: bytes) -> Form:
    start = head.lstrip()
    ending = path.suffix.lower()
    if ending in (".csv", ".tsv") and not re.match(rb'(\[\s*)?\{\s*"', start):
        return "texts" if ending == ".tsv" and plain_form(head) == "texts" else "csv"
    if not start or ending in _JSON_ENDINGS or start.startswith((b"[", b"{")):
        return _json_form(start, ending)
    if form := plain_form(head):
        return form
    if ending == ".txt" and b"\t" in start.splitlines()[0]:
        return "csv"
    raise UserError(f"{name} is not a data file that we know. {_FORMS}, or lines of `image.png<TAB>text`.")


def plain_form(head: bytes) -> Form | None:
    """The form of a .txt file that holds rows, or that only lists images."""
    lines = [line.strip() for line in head.splitlines() if line.strip()][:20]
    if any(map(_CHARADES.match, lines)):
        return "charades"
    for number, line in enumerate(lines[:8]):
        match = _FILE_THEN.match(line)
        if not match or kind_of(decoded(b"a" + match[1], "")) not in ("image", "video"):
            continue
        if not match[2]:
            return "list"
        if _A_FILE.fullmatch(match[3].strip()):
            return None
        has_header = number > 0 and match[2] != b" " and match[2] in lines[number - 1]
        return "csv" if has_header or match[2] in b",;" else "texts"
    return None


def _json_form(start: bytes, ending: str) -> Form:
    """By its first lines of JSON. A comment above them is then one fault, and not one for each line."""
    first = re.search(rb"(?:\A|[\r\n]|\*/)[ \t]*([\[{])", start)
    if first is None:
        return "jsonl"
    lines = [line.rstrip() for line in re.split(b"[\r\n]+", start[first.start(1) :])]
    is_below_a_comment = first.start(1) > 0 and ending == ".json"
    if first[1] == b"[" or is_below_a_comment:
        return "json"
    has_whole_line = len(lines) == 1 or any(line.startswith(b"{") and line.endswith(b"}") for line in lines)
    is_indented = b"{" in lines and b"}" in lines
    return "jsonl" if not is_indented and (has_whole_line or lines[0].endswith(b"}")) else "json"

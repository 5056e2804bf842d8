"""Bytes become text here and nowhere else: as UTF-8."""

from collections.abc import Iterator
from pathlib import Path

from vl_lightning.errors import RowError


def decoded(content: bytes, name: object, first_line: int = 1) -> str:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8(name, first_line + content.count(b"\n", 0, error.start)) from None
    if "\0" in text:
        raise not_utf8(name, first_line)
    return text


def not_utf8(name: object, line: int) -> RowError:
    remedy = 'Save the file as UTF-8; in Excel that is "CSV UTF-8".'
    return RowError("wrong encoding", f"{name}:{line} is not UTF-8 text", remedy)


def lines_of(path: Path, name: object = None) -> Iterator[str]:
    """Each line ends in \\n, whatever the file has."""
    with path.open("rb") as file:
        lines = (line for block in file for line in block.splitlines())
        for number, line in enumerate(lines, 1):
            yield decoded(line, name or path, number) + "\n"


def text_of(content: bytes, name: object) -> str:
    """All of a file, with \\n for its line ends."""
    return decoded(content, name).replace("\r\n", "\n").replace("\r", "\n")

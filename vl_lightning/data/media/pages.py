"""A page of a document, and telling a document by its first bytes."""

import re
from dataclasses import dataclass
from typing import Literal

from vl_lightning.data.media.access import name_of
from vl_lightning.data.row import Image
from vl_lightning.errors import RowError

MAX_PAGES_IN_A_FILE = 10_000
HEAD_BYTES = 1024
_PDF = re.compile(rb"(?:\xef\xbb\xbf)?[\s -~]*?%PDF-")  # some writers put a line of text first
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

Form = Literal["PDF", "TIFF"]


@dataclass(frozen=True)
class Page(Image):
    number: int = 1
    """From 1."""


@dataclass(frozen=True)
class PageInfo:
    place: int
    """Among the file's pictures, from 0. A TIFF's thumbnails have places too."""
    size: tuple[int, int]
    """The upright width and height."""


def form_of(head: bytes) -> Form | None:
    if head.startswith(_TIFF):
        return "TIFF"
    return "PDF" if _PDF.match(head) else None


def check_page_count(count: int, source: str | bytes) -> None:
    if count > MAX_PAGES_IN_A_FILE:
        detail = f"{name_of(source)} is over the limit of {MAX_PAGES_IN_A_FILE:,} pages"
        raise RowError("too many pages", detail, "Split the file.")


def no_such_page(number: int, count: int, source: str | bytes) -> RowError:
    detail = f"`pages` names page {number}, and {name_of(source)} has {count}"
    return RowError("no such page", detail, "Correct `pages`; they count from 1.")

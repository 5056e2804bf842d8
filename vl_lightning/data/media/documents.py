"""A PDF or a TIFF under an image key stands for its pages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from vl_lightning.data.limits import brief
from vl_lightning.data.media.access import fetched, name_of
from vl_lightning.data.media.images import document_form, list_pages
from vl_lightning.data.media.pages import Form, Page, no_such_page
from vl_lightning.data.row import Box, Image, Part, Turn
from vl_lightning.data.urls import is_url, public_url
from vl_lightning.errors import RowError

MAX_PAGES_IN_A_ROW = 1000
_RANGE = re.compile(r"(\d{1,9})(?:\.0)?(?:(-)(\d{1,9})?)?")


@dataclass
class _Document:
    image: Image
    form: Form


def with_pages(turns: tuple[Turn, ...], record: Mapping[str, Any]) -> tuple[Turn, ...]:
    """Each document becomes an image for each page. The record's `pages` is read only if there is a document."""
    images = [part for turn in turns for part in turn.parts if isinstance(part, Image)]
    documents = [_document(image, "pages" in record) for image in images]
    count = len(documents) - documents.count(None)
    if not count:
        return turns
    pages = record.get("pages")
    if count > 1 and not _takes_all(pages):
        remedy = 'Give each its own, as in {"type": "image", "image": "a.pdf", "pages": [1]}.'
        raise RowError("pages of several documents", f"the row has `pages` and {count} documents", remedy)
    shown: list[list[Image]] = []
    for image, document in zip(images, documents, strict=True):
        room = MAX_PAGES_IN_A_ROW - sum(map(len, shown))
        shown.append(_pages(document, image.pages or pages, room) if document else [image])
    remaining = iter(shown)

    def parts_for(part: Part) -> list[Any]:
        if isinstance(part, Image):
            return next(remaining)
        return [_moved(part, documents, shown)] if isinstance(part, Box) else [part]

    return tuple(replace(turn, parts=tuple(new for part in turn.parts for new in parts_for(part))) for turn in turns)


def _document(image: Image, has_pages: bool) -> _Document | None:
    source = image.source
    if isinstance(source, str) and is_url(source):
        if not (has_pages or image.pages or public_url(source).lower().endswith((".pdf", ".tif", ".tiff"))):
            return None  # a download just to look would double the traffic; the probe refuses one of several pages
        source = fetched(source)
    try:
        form = document_form(source)
    except RowError:
        if has_pages:  # or the missing file would show as an unread key
            raise
        return None
    if image.pages and not form:
        raise RowError("pages of a picture", f"{name_of(source)} is no PDF or TIFF", "Remove its `pages`.")
    return _Document(replace(image, source=source), form) if form else None


def _pages(document: _Document, pages: Any, room: int) -> list[Image]:
    image = document.image
    count = len(list_pages(image.source, document.form))
    ranges = [range(1, count + 1)] if _takes_all(pages) else _ranges(pages, count, image.source)
    taken = sum(map(len, ranges))
    if taken > room:
        detail = f"the row takes {taken:,} pages of {name_of(image.source)}, and its limit is {MAX_PAGES_IN_A_ROW:,}"
        raise RowError("too many pages", detail, 'Pick some, as in "pages": "1-4".')
    if count == 1 and document.form == "TIFF":
        return [image]
    settings = {field.name: getattr(image, field.name) for field in fields(Image)}
    return [Page(**settings, number=number) for numbers in ranges for number in numbers]


def _takes_all(pages: Any) -> bool:
    return pages is None or isinstance(pages, str) and pages.strip().lower() in ("", "all")


def _ranges(pages: Any, count: int, source: str | bytes) -> list[range]:
    """From 2, [1, 3], "1, 3", "2-4" or "2-"."""
    text = ",".join(map(str, pages)) if isinstance(pages, list | tuple) else str(pages)
    text = "-".join(piece.strip() for piece in re.split("[-\N{EN DASH}]", text))
    matches = [_RANGE.fullmatch(entry) for entry in re.findall(r"""[^\s,;\[\]()"']+""", text)]
    ranges = []
    for match in filter(None, matches):
        first = int(match[1])
        last = int(match[3] or max(count, first)) if match[2] else first
        for number in (first, last):
            if not 1 <= number <= count:
                raise no_such_page(number, count, source)
        ranges.append(range(first, last + 1))
    if not (matches and all(matches) and all(ranges)):
        raise RowError("bad pages", f"`pages` is {brief(pages)}", 'Give numbers from 1, as in [1, 3] or "2-4".')
    return ranges


def _moved(box: Box, documents: list[_Document | None], shown: list[list[Image]]) -> Box:
    """A box names an entry of the row's images, and those before it may have become several."""
    if not 0 <= box.image < len(shown):
        return replace(box, image=box.image - len(shown) + sum(map(len, shown)))
    if document := documents[box.image]:
        name = name_of(document.image.source)
        if len(shown[box.image]) > 1:
            detail = f"it lies on {name}, of which the row shows {len(shown[box.image])} pages"
            raise RowError("box on several pages", detail, "Pick the box's page with `pages`.")
        if document.form == "PDF" and not box.relative:
            remedy = "Give fractions of the page, from its top left corner, with bbox_type norm1."
            raise RowError("box in pixels on a PDF", f"{name} has no pixels of its own", remedy)
    return replace(box, image=sum(map(len, shown[: box.image])))

"""Reading an image, or a page of a document, as upright 8-bit RGB."""

import functools

import numpy as np
import PIL.Image
import PIL.ImageOps
from PIL.ExifTags import Base

from vl_lightning.data.media import tiff
from vl_lightning.data.media.access import fetched, name_of, open_source
from vl_lightning.data.media.image_files import open_image
from vl_lightning.data.media.pages import HEAD_BYTES, Form, Page, PageInfo, form_of, no_such_page
from vl_lightning.data.media.tones import to_rgb
from vl_lightning.data.row import Image
from vl_lightning.errors import RowError
from vl_lightning.files import file_stamp

_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "GIF": b"\x00;"}


def probe_image(image: Image) -> tuple[int, int]:
    """The upright (width, height). Decodes only a file whose end does not show that it is whole."""
    source = fetched(image.source)
    if form := document_form(source):
        return _page(image, source, form).size
    with open_image(source) as file:
        picture = file.picture
        # Opening a WebP file has already checked its length.
        if picture.format != "WEBP" and not file.tail.endswith(_END_MARKERS.get(picture.format or "", ())):
            picture.load()
        sideways = _orientation(picture, file.tail) in (5, 6, 7, 8)
        return (picture.height, picture.width) if sideways else picture.size


def load_image(image: Image, size: tuple[int, int] | None = None) -> np.ndarray:
    """The upright pixels, (height, width, 3) uint8, with transparency on white.

    `size` is the (width, height) that the caller will resize it to. A PDF's page is rendered at that.
    """
    source = fetched(image.source)
    form = document_form(source)
    page = _page(image, source, form) if form else None
    if page and form == "PDF":
        from vl_lightning.data.media import pdf

        return pdf.render(source, page.place, size or page.size)
    with open_image(source, page.place if page else 0) as file:
        orientation = _orientation(file.picture, file.tail)
        rgb = to_rgb(file).copy()
        rgb.info = {}  # Pillow would write the other tags anew, and fail on damaged ones
        rgb.getexif()[Base.Orientation] = orientation
        upright = PIL.ImageOps.exif_transpose(rgb)
        return np.array(upright.resize(page.size) if page else upright)


def document_form(source: str | bytes) -> Form | None:
    file, _ = open_source(source)
    with file:
        return form_of(file.read(HEAD_BYTES))


def list_pages(source: str | bytes, form: Form) -> list[PageInfo]:
    return _listed_once(source, form, file_stamp(source) if isinstance(source, str) else "")


@functools.lru_cache(maxsize=2)  # each page of a row asks
def _listed_once(source: str | bytes, form: Form, stamp: str) -> list[PageInfo]:
    if form == "TIFF":
        return tiff.list_pages(source)
    from vl_lightning.data.media import pdf

    return pdf.list_pages(source)


def _page(image: Image, source: str | bytes, form: Form) -> PageInfo:
    pages = list_pages(source, form)
    if isinstance(image, Page):
        if image.number > len(pages):
            raise no_such_page(image.number, len(pages), source)
        return pages[image.number - 1]
    if len(pages) > 1:
        detail = f"{name_of(source)} has {len(pages)} pages, and stands for one picture here"
        raise RowError("several pages", detail, 'Give it under an image key, with "pages": "all".')
    return pages[0]


def _orientation(picture: PIL.Image.Image, tail: bytes) -> int:
    if picture.format == "TIFF":  # Pillow turns these itself.
        return 1
    if picture.format == "PNG" and b"eXIf" in tail:  # The chunk may follow the pixels.
        picture.load()
    try:
        # PNG's own method would decode every picture, to look for a chunk there.
        return PIL.Image.Image.getexif(picture).get(Base.Orientation, 1)
    except Exception:  # Viewers show a picture with damaged metadata as it is stored.
        return 1

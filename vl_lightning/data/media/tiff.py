"""A TIFF's pages, from its directories alone."""

from itertools import count
from typing import cast

from PIL.ExifTags import Base
from PIL.TiffImagePlugin import TiffImageFile

from vl_lightning.data import limits
from vl_lightning.data.media.access import name_of, truncated
from vl_lightning.data.media.image_files import open_image
from vl_lightning.data.media.pages import PageInfo, check_page_count

_REDUCED = 1
_MASK = 4


def list_pages(source: str | bytes) -> list[PageInfo]:
    pages: list[PageInfo] = []
    with open_image(source) as file:
        picture = cast(TiffImageFile, file.picture)
        first = PageInfo(0, _shown_size(picture))
        for place in count():
            try:
                picture.seek(place)
            except EOFError:
                break
            except (SyntaxError, TypeError):  # Pillow has read the directory, and knows no such picture
                if not picture.tag_v2:
                    raise truncated(source) from None
                if _is_page(picture):
                    raise
            check_page_count(place + 1, source)
            if _end_of_pixels(picture) > file.size:
                raise truncated(source)
            if _is_page(picture):
                pages.append(PageInfo(place, _shown_size(picture)))
                limits.check_pixels(*pages[-1].size, name_of(source))
    return pages or [first]


def _is_page(picture: TiffImageFile) -> bool:
    """Thumbnails, the smaller levels of a pyramid and masks are not."""
    tags = picture.tag_v2
    return not tags.get(Base.NewSubfileType, 0) & (_REDUCED | _MASK) and tags.get(Base.SubfileType) != 2


def _end_of_pixels(picture: TiffImageFile) -> int:
    tags = picture.tag_v2
    offsets = tags.get(Base.StripOffsets) or tags.get(Base.TileOffsets) or ()
    lengths = tags.get(Base.StripByteCounts) or tags.get(Base.TileByteCounts) or ()
    return max((offset + length for offset, length in zip(offsets, lengths, strict=False)), default=0)


def _shown_size(picture: TiffImageFile) -> tuple[int, int]:
    """A fax has half as many lines to the inch as dots, and viewers stretch it."""
    width, height = picture.size
    across = float(picture.tag_v2.get(Base.XResolution, 1))
    down = float(picture.tag_v2.get(Base.YResolution, 1))
    if picture.mode != "1" or not 0 < 1.5 * down < across < 3 * down:
        return width, height
    if picture.tag_v2.get(Base.Orientation) in (5, 6, 7, 8):
        return round(width * across / down), height
    return width, round(height * across / down)

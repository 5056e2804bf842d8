"""Reading images as upright 8-bit RGB."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import PIL.Image
import PIL.ImageOps
from PIL.ExifTags import Base

from vl_lightning.data import limits
from vl_lightning.data.media.access import is_heic, name_of, open_source, truncated, unknown_format
from vl_lightning.data.row import Image
from vl_lightning.errors import RowError

# A fixed list, since Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "JPEG2000", "AVIF")
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "GIF": b"\x00;"}
_TAIL_BYTES = 4096


def probe_image(image: Image) -> tuple[int, int]:
    """The upright (width, height). Decodes only a file whose end does not show that it is whole."""
    with _opened(image.source) as (picture, tail):
        # Opening a WebP file has already checked its length.
        if picture.format != "WEBP" and not tail.endswith(_END_MARKERS.get(picture.format or "", ())):
            picture.load()
        sideways = _orientation(picture, tail) in (5, 6, 7, 8)
        return (picture.height, picture.width) if sideways else picture.size


def load_image(image: Image) -> np.ndarray:
    """The upright pixels, (height, width, 3) uint8, with transparency on white."""
    with _opened(image.source) as (picture, tail):
        orientation, rgb = _orientation(picture, tail), _to_rgb(picture).copy()
        rgb.info = {}  # Pillow would write the other tags anew, and fail on damaged ones
        rgb.getexif()[Base.Orientation] = orientation
        return np.array(PIL.ImageOps.exif_transpose(rgb))


@contextmanager
def _opened(source: str | bytes) -> Iterator[tuple[PIL.Image.Image, bytes]]:
    """The picture, not yet decoded, and the file's last bytes."""
    file, size = open_source(source)
    with file, warnings.catch_warnings(action="ignore"):  # Pillow warns of odd metadata and of large pictures.
        try:
            head = file.read(32)
            file.seek(max(size - _TAIL_BYTES, 0))
            tail = file.read()
            picture = PIL.Image.open(file, formats=_with_heic() if is_heic(head) else _FORMATS)
            limits.check_pixels(*picture.size, name_of(source))
            yield picture, tail
        except RowError:
            raise
        except PIL.Image.DecompressionBombError:
            detail = f"{name_of(source)} is over the limit of {limits.MAX_PIXELS:,} pixels"
            raise RowError("too many pixels", detail, "Scale it down.") from None
        except PIL.UnidentifiedImageError:
            raise unknown_format(source, head, "image", "JPEG, PNG, WebP, BMP, GIF or TIFF") from None
        except Exception as error:  # Pillow's decoders raise many types for damaged files.
            if "truncated" in str(error).lower():
                raise truncated(source) from None
            raise RowError("unreadable image", f"{name_of(source)} ({error})", "Replace the damaged file.") from None


def _with_heic() -> tuple[str, ...]:
    if find_spec("pillow_heif") is None:
        return _FORMATS
    import_module("pillow_heif").register_heif_opener()
    return (*_FORMATS, "HEIF")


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


def _to_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    picture.load()
    if picture.mode.startswith(("I", "F")):
        picture = _to_8_bits(picture)
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _to_8_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Integers span 16 bits and floats 0 to 1, unless the values reach further."""
    values = np.nan_to_num(np.asarray(picture), posinf=0, neginf=0)
    low, high = min(float(values.min()), 0), max(float(values.max()), 1 if picture.mode == "F" else 65535)
    grey = np.rint((values - low) * (255 / (high - low))).astype(np.uint8)
    if "transparency" in picture.info:
        grey[values == picture.info["transparency"]] = 255
    return PIL.Image.fromarray(grey)

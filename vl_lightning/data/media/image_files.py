"""Opening an image file with Pillow, within the limits, and with a cause for each failure."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import PIL.Image
from PIL import PngImagePlugin, TiffImagePlugin
from PIL.ImageFile import ImageFile

from vl_lightning.data import limits
from vl_lightning.data.media.access import is_heic, name_of, open_source, truncated, unknown_format
from vl_lightning.errors import RowError

MAX_IMAGE_BYTES = 2 << 30
MAX_METADATA_BYTES = 128 << 20
# A fixed list, since Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "JPEG2000", "AVIF")
_EDGE_BYTES = 4096
_WIDER_SETTINGS = [
    (PngImagePlugin, "MAX_TEXT_CHUNK", MAX_METADATA_BYTES),
    (PngImagePlugin, "MAX_TEXT_MEMORY", MAX_METADATA_BYTES),
    # Pillow knows 16-bit min-is-white in one byte order only.
    (TiffImagePlugin, "OPEN_INFO", TiffImagePlugin.OPEN_INFO | {(b"MM", 0, (1,), 1, (16,), ()): ("I;16B", "I;16B")}),
]
_settings = threading.RLock()


@dataclass
class OpenImage:
    picture: ImageFile
    """Not yet decoded."""
    source: str | bytes
    size: int
    head: bytes
    tail: bytes
    """The file's length, and its first and last bytes."""


@contextmanager
def open_image(source: str | bytes, place: int = 0) -> Iterator[OpenImage]:
    """At that `place` among the file's pictures. Failures inside the block become a RowError too."""
    file, size = open_source(source)
    with file, _wider_settings(), warnings.catch_warnings(action="ignore"):  # Pillow warns of odd metadata.
        if size > MAX_IMAGE_BYTES:
            detail = f"{name_of(source)} has {size:,} bytes and the limit is {MAX_IMAGE_BYTES:,}"
            raise RowError("image file too large", detail, "Scale it down, or split its pages.")
        try:
            head = file.read(_EDGE_BYTES)
            file.seek(max(size - _EDGE_BYTES, 0))
            tail = file.read()
            picture = PIL.Image.open(file, formats=_with_heic() if is_heic(head) else _FORMATS)
            if place:
                picture.seek(place)
            limits.check_pixels(*picture.size, name_of(source))
            yield OpenImage(picture, source, size, head, tail)
        except RowError:
            raise
        except PIL.UnidentifiedImageError:
            raise unknown_format(source, head, "image", "JPEG, PNG, WebP, BMP, GIF, TIFF or PDF") from None
        except Exception as error:  # Pillow's decoders raise many types for damaged files.
            raise _refusal(source, error) from None


def _refusal(source: str | bytes, error: Exception) -> RowError:
    if isinstance(error, PIL.Image.DecompressionBombError):
        detail = f"{name_of(source)} is over the limit of {limits.MAX_PIXELS:,} pixels"
        return RowError("too many pixels", detail, "Scale it down.")
    if "MAX_TEXT" in str(error):
        detail = f"the text or colour profile in {name_of(source)} is over the limit of {MAX_METADATA_BYTES:,} bytes"
        return RowError("too much metadata", detail, "Remove it, as with `exiftool -all=`.")
    if "truncated" in str(error).lower():
        return truncated(source)
    return RowError("unreadable image", f"{name_of(source)} ({error})", "Replace the damaged file.")


@contextmanager
def _wider_settings() -> Iterator[None]:
    """Pillow's settings are global, and the user's other code keeps its own."""
    with _settings:
        before = [(module, name, getattr(module, name)) for module, name, _ in _WIDER_SETTINGS]
        for setting in _WIDER_SETTINGS:
            setattr(*setting)
        try:
            yield
        finally:
            for setting in before:
                setattr(*setting)


def _with_heic() -> tuple[str, ...]:
    if find_spec("pillow_heif") is None:
        return _FORMATS
    import_module("pillow_heif").register_heif_opener()
    return (*_FORMATS, "HEIF")

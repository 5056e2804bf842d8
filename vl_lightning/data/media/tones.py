"""From an image file's values to the 8-bit sRGB that a viewer shows."""

import functools
import io
import sys

import numpy as np
import PIL.Image
from PIL import ImageCms
from PIL.ExifTags import Base
from PIL.ImageFile import ImageFile

from vl_lightning.data.media.image_files import OpenImage, open_image

_USUAL_DEPTHS = (8, 10, 12, 14, 16)
_MIN_IS_WHITE = 0
_SIGNED = (2,)
_CT_PADDING = -(1 << 15)
_FOREIGN_ORDER = "B" if sys.byteorder == "little" else "L"
_OTHER_BYTE = {"B": "L", "L": "B", "N": _FOREIGN_ORDER}
_IN_NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


def to_rgb(file: OpenImage) -> PIL.Image.Image:
    picture = _in_8_bits(file)
    alpha = None
    if picture.has_transparency_data:
        picture = picture.convert("LA" if picture.mode in ("L", "LA") else "RGBA")
        alpha = picture.getchannel("A")
        picture = picture.convert(picture.mode[:-1])
    rgb = _in_srgb(picture, file.picture.info.get("icc_profile"))
    return PIL.Image.composite(rgb, PIL.Image.new("RGB", rgb.size, "white"), alpha) if alpha else rgb


def _in_srgb(picture: PIL.Image.Image, profile: object) -> PIL.Image.Image:
    if picture.mode not in ("RGB", "L", "CMYK"):
        picture = picture.convert("RGB")
    if isinstance(profile, bytes) and (transform := _transform(profile, picture.mode)):
        return transform.apply(picture)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


@functools.lru_cache(maxsize=4)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if there is nothing to convert. Viewers pass over a profile that is damaged or made for another mode."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (source.profile.profile_description or "").startswith("sRGB"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None


def _in_8_bits(file: OpenImage) -> PIL.Image.Image:
    picture = file.picture
    tags = dict(getattr(picture, "tag_v2", {}))
    layouts = {_layout(tile.args) for tile in picture.tile}
    is_rescaled = picture.format == "PPM" and any(tile.codec_name != "raw" for tile in picture.tile)
    if any(tile.codec_name == "libtiff" for tile in picture.tile):  # it swaps the bytes, and Pillow would again
        _read_as(picture, _IN_NATIVE_ORDER)
    picture.load()
    is_signed = tags.get(Base.SampleFormat) == _SIGNED
    if not picture.mode.startswith(("I", "F")) and not is_signed:
        return _deep_colour(file, layouts, tags) or picture
    values = np.nan_to_num(np.asarray(picture), posinf=0, neginf=0)
    if picture.mode == "L":
        values = values.view(np.int8)
    elif picture.mode == "I" and not is_signed:
        values = values.view(np.uint32)
    grey = _scaled(values, *((0, 65535) if is_rescaled else _window(values, _declared_depth(file, tags))))
    if tags.get(Base.PhotometricInterpretation) == _MIN_IS_WHITE:  # Pillow inverts only up to 8 bits
        grey = 255 - grey
    if "transparency" in picture.info:
        grey[values == picture.info["transparency"]] = 255
    return PIL.Image.fromarray(grey)


def _deep_colour(file: OpenImage, layouts: set[str], tags: dict[int, object]) -> PIL.Image.Image | None:
    """Of 16-bit colour Pillow keeps the high bytes, which are nearly empty if the values have 14 bits or fewer."""
    low_bytes = {name: name[:-1] + _OTHER_BYTE[name[-1]] for name in layouts if name[:-1] in ("RGB;16", "RGBA;16")}
    if "LA;16B" in layouts:
        low_bytes["LA;16B"] = "RGBA"  # high and low grey, then high and low alpha
    if not low_bytes:
        return None
    pixels = np.array(file.picture)
    if pixels[..., :3].max() >= 64:
        return None
    with open_image(file.source, file.picture.tell()) as again:
        _read_as(again.picture, low_bytes)
        low = np.asarray(again.picture)
    values = pixels[..., :3].astype(np.uint16) << 8 | (low[..., 1:2] if "LA;16B" in layouts else low[..., :3])
    pixels[..., :3] = _scaled(values, *_window(values, _declared_depth(file, tags)))
    return PIL.Image.fromarray(pixels)


def _window(values: np.ndarray, declared_depth: int | None) -> tuple[float, float]:
    """The values that are shown as black and as white."""
    least = float(values.min())
    most = float(values.max())
    if values.dtype.kind == "f":
        return min(least, 0), max(most, 1)
    if least < 0:
        inside = values[values != _CT_PADDING]
        least = float(inside.min()) if inside.size else least
        return least, max(most, least + 1)
    if declared_depth and declared_depth < 16:
        return 0, max(most, 2**declared_depth - 1 if most < 2**declared_depth else 65535)
    if not (values % np.uint16(257)).any():  # 8 bits that were widened to 16
        return 0, max(most, 65535)
    return 0, next((2**depth - 1 for depth in _USUAL_DEPTHS if most < 2**depth), most)


def _declared_depth(file: OpenImage, tags: dict[int, object]) -> int | None:
    if file.picture.format == "PNG":
        place = file.head.partition(b"IDAT")[0].find(b"sBIT")
        return file.head[place + 4] if 0 < place < len(file.head) - 4 else None
    most = tags.get(Base.MaxSampleValue)
    if isinstance(most, tuple) and most[0] in (1023, 4095, 16383):
        return most[0].bit_length()
    return 12 if tags.get(Base.BitsPerSample) == (12,) else None


def _scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    shifted = values.astype(np.float32) - black
    return np.rint(shifted * (255 / (white - black))).clip(0, 255).astype(np.uint8)


def _layout(arguments: object) -> str:
    """What Pillow calls a decoder's raw mode."""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _read_as(picture: ImageFile, layouts: dict[str, str]) -> None:
    for place, tile in enumerate(picture.tile):
        if layout := layouts.get(_layout(tile.args)):
            picture.tile[place] = tile._replace(
                args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout
            )

"""Telling from its look that a value is an image, a video or a sound."""

import re
from typing import Any

_ENDINGS = {
    "image": "jpg jpeg jfif png webp avif bmp gif tif tiff ppm pgm jp2 heic heif pdf",
    "video": "mp4 m4v mov mkv webm avi mpg mpeg flv wmv ogv mts m2ts 3gp",
    "audio": "wav mp3 flac m4a ogg",
}
_KINDS = {ending: kind for kind, endings in _ENDINGS.items() for ending in endings.split()}
# How JPEG, PNG, GIF, WebP, TIFF and PDF begin.
BASE64_IMAGE = re.compile(r"(?:/9j/|iVBORw0K|R0lGOD|UklGR|SUkqA|TU0AK|JVBERi0)[\w+/=\s-]{60,}")


def kind_of(value: Any) -> str | None:
    """image, video or audio. Bytes and documents count as images."""
    if isinstance(value, dict) and "bytes" in value:
        return kind_of(dict.get(value, "path")) or kind_of(dict.get(value, "bytes"))
    if isinstance(value, bytes):
        return "image"
    if not isinstance(value, str):
        return None
    if embedded := re.match("data:(image|video|audio)/", value):
        return embedded[1]
    if BASE64_IMAGE.fullmatch(value) or value.startswith("data:application/pdf"):
        return "image"
    name = value.partition("?")[0] if "://" in value else value
    return _KINDS.get(name.strip().rpartition(".")[2].lower()) if "." in name and "\n" not in name else None

"""From a record's mention of a media file to an `Image` or a `Video`."""

import base64
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from vl_lightning.data import limits
from vl_lightning.data.layouts.values import Record, as_list, as_number, first, present, wrong
from vl_lightning.data.layouts.watched import peek
from vl_lightning.data.media.kinds import BASE64_IMAGE, kind_of
from vl_lightning.data.row import Image, Video
from vl_lightning.errors import RowError

_VIDEO_ENDINGS = (".mp4", ".mkv", ".webm", ".avi", ".mov", "")
_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://")


class Locator:
    def __init__(self, media_root: str | None, folder: Path | None, allow_urls: bool) -> None:
        bases = [os.path.abspath(base) for base in (folder, ".") if base is not None]
        roots = [os.path.expanduser(media_root)] if media_root else []
        if roots and not os.path.isdir(roots[0]) and os.path.isdir(beside := os.path.join(bases[0], roots[0])):
            roots = [beside]
        self.roots = list(dict.fromkeys([*map(os.path.abspath, roots), *bases, os.path.join(bases[0], "images")]))
        self.allow_urls = allow_urls
        self.tried: list[str] = []
        """The paths that were no file, since the reader last emptied this."""

    def images(self, cell: Any) -> list[Image]:
        return [Image(self.source(item)) for item in _entries(cell, "images")]

    def videos(self, cell: Any) -> list[Video]:
        entries = _entries(cell, "videos")
        if len(entries) > 1 and all(kind_of(item) == "image" and _is_still(item) for item in entries):
            detail = f"{limits.brief(entries)} would be {len(entries)} videos"
            raise RowError("frames listed as videos", detail, "Nest the frames of one video in a list: [[...]].")
        return [Video(self.video_source(item)) for item in entries]

    def video_named(self, name: str) -> Video:
        """Benchmarks give ids, which may hold dots, without the file's ending."""
        return Video(self._path(name.strip(), _VIDEO_ENDINGS))

    def video_source(self, cell: Any) -> str | bytes | tuple[Image, ...]:
        if not isinstance(cell, (list, tuple)):
            return self.source(cell)
        if not cell:
            raise wrong("a video's list of frames", cell, "at least one image")
        limits.check_frames(len(cell), limits.MAX_LISTED_FRAMES, "the list of frames")
        return tuple(Image(self.source(frame)) for frame in cell)

    def source(self, cell: Any) -> str | bytes:
        value = cell
        if isinstance(cell, dict):
            value = first(cell, ("bytes", "base64", "data", "path", "url"))
            for label in ("path", "type", "media_type"):  # beside the bytes, these only describe them
                cell.get(label)
            if isinstance(value, str) and present(cell, ("bytes", "base64", "data")) and not value.startswith("data:"):
                return _from_base64(value)
        if isinstance(value, bytes):
            return value
        if not isinstance(value, str) or not (value := value.strip()):
            raise wrong("a media entry", cell, "a path, a data: URI or {bytes, path}")
        if value.startswith("data:"):
            return _from_base64(value.partition(",")[2])
        if BASE64_IMAGE.fullmatch(value):
            return _from_base64(value)
        if not (match := _SCHEME.match(value)):
            return self._path(value)
        scheme, rest = match[1].lower(), value[match.end() :]
        if scheme == "file":  # Qwen's own examples put the plain path after file://, others percent-encode it.
            path = self._path(rest := re.sub("^localhost/", "/", rest))
            return path if os.path.exists(path) else self._path(unquote(rest))
        if scheme not in ("http", "https"):
            raise RowError("unsupported URL", limits.brief(value), "Download the file and give its path.")
        if not self.allow_urls:
            raise RowError("URL not allowed", limits.brief(value), "Set data.allow_urls to true, or give a local path.")
        return value

    def _path(self, name: str, endings: tuple[str, ...] = ("",)) -> str:
        """The first candidate that exists, else the very first, which the probe then reports as missing."""
        if name.startswith("~/"):
            name = os.path.expanduser(name)
        spellings = (name, name.replace("\\", "/")) if "\\" in name else (name,)
        for root in self.roots:
            for spelling in spellings:
                for ending in endings:
                    if os.path.isfile(path := os.path.join(root, spelling + ending)):
                        return _tidy(path)
                    self.tried.append(path)
        return _tidy(os.path.join(self.roots[0], name + endings[0]))


def media_options(kind: str, part: Record) -> dict[str, Any]:
    """The settings on a content part, as arguments of `Image` or `Video`."""
    options: dict[str, Any] = {}
    counts = {"max_pixels": "max_pixels"} | ({"min_pixels": "min_pixels"} if kind == "image" else {"frames": "nframes"})
    for name, key in counts.items():
        if part.get(key) is not None:
            options[name] = int(as_number(part[key], key, minimum=1))
    sides = ("resized_width", "resized_height")
    if kind == "image" and all(present(part, [side]) for side in sides):
        options["size"] = tuple(int(as_number(part[side], side, minimum=1)) for side in sides)
    if kind == "video":
        rate = present(part, ["sample_fps"]) if isinstance(peek(part, "video"), list) else None
        for name, key, minimum in (("fps", rate or "fps", 1e-6), ("start", "video_start", 0), ("end", "video_end", 0)):
            if part.get(key) is not None:
                options[name] = as_number(part[key], key, minimum)
        if "end" in options and options["end"] <= options.get("start", 0):
            raise wrong("video_end", part["video_end"], "later than video_start")
    return options


def _entries(cell: Any, what: str) -> list[Any]:
    if isinstance(cell, str) and not cell.rstrip().endswith(("]", "}")):  # A file's name may start with a bracket.
        return [cell] if cell.strip() else []
    return [item for item in as_list(cell, what) if item is not None and item != {"bytes": None, "path": None}]


def _is_still(cell: Any) -> bool:
    return isinstance(cell, str) and not cell.lower().endswith(".gif")


def _tidy(path: str) -> str:
    # Folding ".." would change where a path through a symbolic link leads.
    return path if ".." in path else os.path.normpath(path)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(unquote(text).split()) + "==")
    except ValueError:
        raise wrong("an embedded file", text, "base64, as in data:image/png;base64,...") from None

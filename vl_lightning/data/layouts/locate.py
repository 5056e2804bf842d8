"""From a record's mention of a media file to an `Image` or a `Video`."""

import base64
import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from vl_lightning.data import limits
from vl_lightning.data.layouts.sizes import media_options
from vl_lightning.data.layouts.values import as_list, first, present, wrong
from vl_lightning.data.media.kinds import BASE64_IMAGE, kind_of
from vl_lightning.data.row import Image, Video
from vl_lightning.data.urls import public_url
from vl_lightning.errors import RowError

_VIDEO_ENDINGS = (".mp4", ".mkv", ".webm", ".avi", ".mov", "")
_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://")


class Locator:
    """A relative path starts from `media_root`, the data file's folder or its images/, but never takes a stray file."""

    def __init__(self, media_root: str | None, folder: Path | None, allow_urls: bool) -> None:
        self._folder = os.path.abspath(folder or ".")
        self._working = os.getcwd()
        self._roots: list[str] = []
        self._beside = [self._folder, os.path.join(self._folder, "images")]
        if media_root:  # itself relative to the working folder, or to the data file's
            places = [os.path.join(base, os.path.expanduser(media_root)) for base in (self._working, self._folder)]
            places = list(dict.fromkeys(map(os.path.abspath, places)))
            self._roots = [place for place in places if os.path.isdir(place)] or places[:1]
            if self._folder == self._working:
                self._beside = []
        self.allow_urls = allow_urls
        self.tried: list[str] = []
        """The paths that were no file, since the reader last emptied this."""

    def images(self, cell: Any) -> list[Image]:
        entries = _entries(cell, "images")
        return [Image(self.source(_file_in(entry, "image")), **_options(entry, "image")) for entry in entries]

    def videos(self, cell: Any) -> list[Video]:
        entries = _entries(cell, "videos")
        if len(entries) > 1 and all(kind_of(item) == "image" and _is_still(item) for item in entries):
            detail = f"{limits.brief(entries)} would be {len(entries)} videos"
            raise RowError("frames listed as videos", detail, "Nest the frames of one video in a list: [[...]].")
        return [Video(self.video_source(_file_in(entry, "video")), **_options(entry, "video")) for entry in entries]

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
        scheme = match[1].lower()
        if scheme == "file":  # Qwen's own examples put the plain path after file://, others percent-encode it.
            rest = re.sub("^localhost/", "/", value[match.end() :])
            path = self._path(rest)
            return path if os.path.exists(path) else self._path(unquote(rest))
        shown = limits.brief(public_url(value))
        if scheme not in ("http", "https"):
            raise RowError("unsupported URL", shown, "Download the file and give its path.")
        if not self.allow_urls:
            raise RowError("URL not allowed", shown, "Set data.allow_urls to true, or give a local path.")
        return value

    def _path(self, name: str, endings: tuple[str, ...] = ("",)) -> str:
        """The first candidate that exists, else the very first, which the probe then reports as missing."""
        if name.startswith("~/"):
            name = os.path.expanduser(name)
        spellings = (name, name.replace("\\", "/")) if "\\" in name else (name,)
        names = [spelling + ending for spelling in spellings for ending in endings]
        if found := self._under_root(names):
            return found
        for folder in self._beside:
            if found := self._file(folder, names):
                return found
        expected = _tidy(os.path.join([*self._roots, *self._beside][0], names[0]))
        if not (found := self._file(self._working, names)):
            return expected
        # Some sets write data/images/1.jpg in data/train.json. A file elsewhere in the working folder may be a stray.
        if self._beside and Path(os.path.abspath(found)).is_relative_to(self._folder):
            return found
        remedy = f"The working folder has a file of that name. If the row means it, set {_root_line(self._working)}."
        raise RowError("missing file", expected, remedy)

    def _under_root(self, names: list[str]) -> str | None:
        found = [path for root in self._roots if (path := self._file(root, names))]
        if len(found) > 1 and not os.path.samefile(*found):
            remedy = f"Give the whole path, as in {_root_line(self._roots[1])} or {_root_line(self._roots[0])}."
            raise RowError("two files of that name", " and ".join(found), remedy)
        return found[0] if found else None

    def _file(self, root: str, names: list[str]) -> str | None:
        for name in names:
            if os.path.isfile(path := os.path.join(root, name)):
                return _tidy(path)
            self.tried.append(path)
        return None


def _root_line(folder: str) -> str:
    return f"`media_root: {json.dumps(folder, ensure_ascii=False)}`"


def _file_in(entry: Any, kind: str) -> Any:
    """verl's lists hold content parts."""
    if not isinstance(entry, dict) or present(entry, ["bytes"]) or not (key := present(entry, (kind, f"{kind}_url"))):
        return entry
    entry.get("type")
    return entry[key]


def _options(entry: Any, kind: str) -> dict[str, Any]:
    return media_options(kind, entry) if isinstance(entry, dict) else {}


def _entries(cell: Any, what: str) -> list[Any]:
    if isinstance(cell, str) and not cell.rstrip().endswith(("]", "}")):  # A file's name may start with a bracket.
        return [cell] if cell.strip() else []
    entries = as_list(cell, what)
    limits.check_count(len(entries), limits.MAX_MEDIA, what)
    return [item for item in entries if item is not None and item != {"bytes": None, "path": None}]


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

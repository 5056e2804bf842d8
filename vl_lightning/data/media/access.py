"""Getting at the bytes of a media source: a path, a URL or the file's content."""

import io
import os
import stat
from typing import BinaryIO

from vl_lightning.data.media.download import Download, download
from vl_lightning.data.urls import is_url, public_url
from vl_lightning.errors import RowError


def name_of(source: str | bytes) -> str:
    """For messages and reports: a URL loses its signature."""
    if isinstance(source, Download):
        source = source.url
    if isinstance(source, bytes):
        return f"the embedded file of {len(source):,} bytes"
    name = public_url(source) if is_url(source) else source
    return name if len(name) <= 500 else name[:200] + "..."


def fetched(source: str | bytes) -> str | bytes:
    """A URL's bytes in its place, so that all who read them read the same."""
    return download(source) if isinstance(source, str) and is_url(source) else source


def open_source(source: str | bytes) -> tuple[BinaryIO, int]:
    """The open file and its size, which is above 0."""
    source = fetched(source)
    if isinstance(source, bytes):
        if not source:
            raise _empty(source)
        return io.BytesIO(source), len(source)
    try:
        status = os.stat(source)
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
            raise RowError("not a file", name_of(source), "Give the path of a file; list a video's frames one by one.")
        if not status.st_size:
            raise _empty(source)
        return open(source, "rb", buffering=4096), status.st_size
    except (OSError, ValueError) as error:
        raise unreadable(source, error) from None


def unreadable(path: str, error: Exception) -> RowError:
    if isinstance(error, RowError):
        return error
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return RowError("missing file", name_of(path), "Correct the path, or set the source's media_root.")
    cause = getattr(error, "strerror", error)
    return RowError("unreadable file", f"{name_of(path)} ({cause})", "Check its path and permissions.")


def truncated(source: str | bytes) -> RowError:
    return RowError("truncated file", name_of(source), "Copy or download it again.")


def unknown_format(source: str | bytes, head: bytes, kind: str, formats: str) -> RowError:
    if head.startswith((b"ID3", b"fLaC", b"\xff\xfb", b"\xff\xf3", b"\xff\xf1")) or head[8:12] in (b"WAVE", b"M4A "):
        return audio(source)
    if head.startswith(b"version https://git-lfs"):
        return RowError("Git LFS pointer", name_of(source), "Fetch the real file with `git lfs pull`.")
    if head.startswith(b"%PDF"):
        return RowError("PDF file", name_of(source), "Give it under an image key, where it stands for its pages.")
    if head[128:132] == b"DICM":
        return RowError("DICOM file", name_of(source), "Save it as PNG with the window you want, as with `dcmj2pnm`.")
    if is_heic(head):
        return RowError("HEIC image", name_of(source), "Run `pip install pillow-heif`, or save it as JPEG.")
    return RowError(f"unreadable {kind}", name_of(source), f"Replace it with a whole {formats} file.")


def is_heic(head: bytes) -> bool:
    return head[4:12] in (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")


def audio(source: str | bytes) -> RowError:
    return RowError("audio file", name_of(source), "The model takes images and videos only; remove it.")


def _empty(source: str | bytes) -> RowError:
    return RowError("empty file", name_of(source), "Copy or download it again.")

"""Getting at the bytes of a media source: a path, a URL or the file's content."""

import functools
import io
import os
import stat
import time
from typing import BinaryIO

import httpx

from vl_lightning.data import limits
from vl_lightning.errors import RowError


def is_url(source: str | bytes) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def name_of(source: str | bytes) -> str:
    if isinstance(source, bytes):
        return f"the embedded file of {len(source):,} bytes"
    return source if len(source) <= 500 else source[:200] + "..."


def open_source(source: str | bytes) -> tuple[BinaryIO, int]:
    """The open file and its size, which is above 0."""
    if isinstance(source, bytes) or is_url(source):
        content = source if isinstance(source, bytes) else _download(source)
        if not content:
            raise _empty(source)
        return io.BytesIO(content), len(content)
    try:
        status = os.stat(source)
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
            raise RowError("not a file", name_of(source), "Give the path of a file; list a video's frames one by one.")
        if not status.st_size:
            raise _empty(source)
        return open(source, "rb", buffering=4096), status.st_size
    except RowError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise RowError("missing file", name_of(source), "Correct the path, or set the source's media_root.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise RowError("unreadable file", f"{name_of(source)} ({cause})", "Check its path and permissions.") from None


def truncated(source: str | bytes) -> RowError:
    return RowError("truncated file", name_of(source), "Copy or download it again.")


def unknown_format(source: str | bytes, head: bytes, kind: str, formats: str) -> RowError:
    if head.startswith((b"ID3", b"fLaC", b"\xff\xfb", b"\xff\xf3", b"\xff\xf1")) or head[8:12] in (b"WAVE", b"M4A "):
        return audio(source)
    if head.startswith(b"version https://git-lfs"):
        return RowError("Git LFS pointer", name_of(source), "Fetch the real file with `git lfs pull`.")
    if head.startswith(b"%PDF"):
        return RowError("PDF file", name_of(source), "Turn its pages into images, as with `pdftoppm -png`.")
    if is_heic(head):
        return RowError("HEIC image", name_of(source), "Run `pip install pillow-heif`, or save it as JPEG.")
    return RowError(f"unreadable {kind}", name_of(source), f"Replace it with a whole {formats} file.")


def is_heic(head: bytes) -> bool:
    return head[4:12] in (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")


def audio(source: str | bytes) -> RowError:
    return RowError("audio file", name_of(source), "The model takes images and videos only; remove it.")


def _empty(source: str | bytes) -> RowError:
    return RowError("empty file", name_of(source), "Copy or download it again.")


@functools.lru_cache(maxsize=1)  # A load follows its probe.
def _download(url: str) -> bytes:
    deadline, content = time.monotonic() + limits.MAX_DOWNLOAD_SECONDS, bytearray()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=limits.MAX_SILENT_SECONDS) as response:
            for block in response.raise_for_status().iter_bytes():
                content += block
                if len(content) > limits.MAX_DOWNLOAD_BYTES:
                    raise ValueError(f"over the limit of {limits.MAX_DOWNLOAD_BYTES:,} bytes")
                if time.monotonic() > deadline:
                    raise ValueError(f"not done after {limits.MAX_DOWNLOAD_SECONDS:g} seconds")
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise RowError("download failed", f"{name_of(url)} ({cause})", "Download it and give its path.") from None
    return bytes(content)

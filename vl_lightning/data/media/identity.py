"""A media file is known by a digest of all its bytes. A large file's is remembered until the file changes."""

import functools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from vl_lightning.data.media.access import open_source, unreadable
from vl_lightning.data.media.download import Download
from vl_lightning.files import digest, file_stamp

_WORTH_REMEMBERING = 256 << 10  # a smaller file is read about as fast as a note on it
_BLOCK_BYTES = 1 << 20
_store: ContextVar[Path | None] = ContextVar("store", default=None)


@dataclass(frozen=True)
class MediaFile:
    """A file on disk, behind a URL or inside a row."""

    digest: str
    """Of all its bytes."""
    path: str = ""
    size: int = 0
    url: str = field(default="", repr=False)
    """It may be signed: never show or store it."""
    stamp: str = ""
    """Changes when the file does: its status on disk, or the URL's ETag."""


@contextmanager
def remembering_in(cache: Path) -> Iterator[None]:
    """Inside the block, digests are kept in this cache. They depend on no setting and no release."""
    token = _store.set(cache)
    try:
        yield
    finally:
        _store.reset(token)


def identify(source: str | bytes) -> MediaFile:
    """`source` is a path, a download or an embedded file."""
    if isinstance(source, bytes):
        content = xxhash.xxh3_128_hexdigest(source)
        if isinstance(source, Download):
            return MediaFile(content, url=source.url, stamp=source.etag)
        return MediaFile(content)
    try:
        stamp = file_stamp(source)
        status = os.stat(source)
        _let_the_clock_tick(status)
        is_large = status.st_size >= _WORTH_REMEMBERING
        content = _remembered(source, stamp, _store.get()) if is_large else _read_digest(source)
    except (OSError, ValueError) as error:
        raise unreadable(source, error) from None
    return MediaFile(content, path=source, size=status.st_size, stamp=stamp)


def _let_the_clock_tick(status: os.stat_result) -> None:
    """A second write within one tick of the file system's clock would leave the stamp as it is."""
    tick = 0.01 if status.st_ctime_ns % 10**9 else 2.0
    age = time.time() - status.st_ctime
    if 0 <= age < tick:
        time.sleep(tick - age)


@functools.lru_cache(maxsize=1024)
def _remembered(path: str, stamp: str, cache: Path | None) -> str:
    if cache is None:
        return _read_digest(path)
    name = digest(path, stamp)
    note = cache / "digests" / name[:2] / name
    with suppress(OSError, ValueError):
        content, check = note.read_text().split()
        if check == digest(content):
            return content
    content = _read_digest(path)
    with suppress(OSError):  # another user's cache can still be read
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{content} {digest(content)}")
    return content


def _read_digest(path: str) -> str:
    file, size = open_source(path)
    hasher = xxhash.xxh3_128()
    with file:
        while block := file.read(min(size, _BLOCK_BYTES)):
            hasher.update(block)
    return hasher.hexdigest()

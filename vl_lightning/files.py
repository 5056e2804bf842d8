"""Writing files and folders so that a kill or a full disk never leaves half of one."""

import errno
import hashlib
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from vl_lightning.errors import UserError

_PIECES, _PIECE_BYTES = 16, 4096
_SILENT_WAIT = 60  # seconds


def cache_root(chosen: str | None = None) -> Path:
    """Where indexes, converted tables and vision features live."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vl_lightning"
    return Path(chosen or os.environ.get("VL_LIGHTNING_CACHE") or default).expanduser()


def digest(*values: Any) -> str:
    """A stable key for JSON-like values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


@cache
def code_digest() -> str:
    """Of this package's source. What a cache holds depends on the code, whatever its version number."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in paths))


def file_stamp(path: str | Path) -> str:
    """Changes when the file does. Empty if there is none."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}-{status.st_mtime_ns}"


def sampled_digest(path: str | Path) -> str:
    """Of a file's size and content: all of a small one, and evenly spread pieces of a large one."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size <= _PIECES * _PIECE_BYTES:
            return xxhash.xxh3_128_hexdigest(file.read(size))
        offsets = ((size - _PIECE_BYTES) * piece // (_PIECES - 1) for piece in range(_PIECES))
        return xxhash.xxh3_128_hexdigest(b"".join(os.pread(file.fileno(), _PIECE_BYTES, at) for at in offsets), size)


def seed_of(*values: Any) -> int:
    return int(digest(*values)[:15], 16)


def file_digest(path: Path) -> str:
    """A file is read once, however often a resume asks."""
    status = path.stat()
    return _read_digest(path.resolve(), (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=64)
def _read_digest(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
    if not isinstance(value, dict):
        raise UserError(f"Cannot read {path}: it should hold a JSON object.")
    return value


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as draft:
        draft.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def append_line(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming(path), path.open("a", encoding="utf-8") as file:
        file.write(json_line(value))


def json_line(value: Any) -> str:
    """Half of a surrogate pair, as a file's name may hold, stays an escape."""
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode() + "\n"


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a draft path, which replaces `path` once the block has succeeded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        with naming(path):
            yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path, contested: bool = False) -> Iterator[Path]:
    """Yields a draft folder, which is synced to disk and replaces `path` once the block has succeeded.

    If `contested`, other processes may be making the same folder, and the first to finish wins.
    """
    own = f"{uuid.uuid4().hex[:8]}." if contested else ""
    draft, previous = (path.with_name(f".{path.name}.{own}{suffix}") for suffix in ("draft", "previous"))
    for leftover in (draft, previous):
        remove(leftover)
    draft.mkdir(parents=True)
    try:
        with naming(path):
            yield draft
            for item in [*draft.rglob("*"), draft]:
                if item.suffix == ".safetensors":  # safetensors makes files that only their owner can read
                    with suppress(OSError):
                        item.chmod(draft.stat().st_mode & 0o666)
                _sync(item)
        if path.exists() and not contested:
            path.rename(previous)
        try:
            draft.rename(path)
        except OSError:
            if not (contested and path.is_dir()):
                raise
        _sync(path.parent)
        remove(previous)
    finally:
        remove(draft)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A write that fails, as on a full disk, does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Yields False on a file system without locks. A lock file in their place would outlive a killed job.

    Without `wait`, a lock that another process holds raises `filelock.Timeout`.
    """
    lock = FileLock(path, fallback_to_soft=False, preserve_lock_file=True)
    try:
        lock.acquire(timeout=_SILENT_WAIT if wait else 0)
    except Timeout:
        if not wait:
            raise
        logging.getLogger("vl_lightning").warning(f"Waiting for the process that holds {path}.")
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    try:
        yield lock.is_locked
    finally:
        lock.release()


def remove(path: Path) -> None:
    """A folder, file or link, as far as it can be removed."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

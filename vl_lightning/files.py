"""Writing files and folders so that a kill or a full disk never leaves half of one."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import xxhash

from vl_lightning.errors import UserError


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


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a draft path, which replaces `path` once the block has succeeded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a draft folder, which is synced to disk and replaces `path` once the block has succeeded."""
    draft, previous = (path.with_name(f".{path.name}.{suffix}") for suffix in ("draft", "previous"))
    for leftover in (draft, previous):
        remove(leftover)
    draft.mkdir(parents=True)
    try:
        yield draft
        for item in [*draft.rglob("*"), draft]:
            if item.suffix == ".safetensors":  # safetensors makes files that only their owner can read
                with suppress(OSError):
                    item.chmod(draft.stat().st_mode & 0o666)
            _sync(item)
        if path.exists():
            path.rename(previous)
        draft.rename(path)
        _sync(path.parent)
        remove(previous)
    finally:
        remove(draft)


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

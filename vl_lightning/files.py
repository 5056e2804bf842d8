"""Writing files and folders so that a kill or a full disk never leaves half of one."""

import errno
import hashlib
import json
import logging
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from vl_lightning.console import printable
from vl_lightning.errors import UserError

_WORKSPACE_MARK = ".vl_lightning.workspace"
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
    """Changes when the file does, also at the same size and modification time. Empty if there is none."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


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


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as draft:
        draft.write_text(json_text(value), encoding="utf-8")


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


def set_aside(path: Path, name: Path | None = None) -> Path:
    """Renames what is in our way and is not ours to remove, and says so. `name` is where the user knows it."""
    name = name or path
    target = free_name(name, keeps_ending=not path.is_dir())
    path.rename(target)
    print(printable(f"Set {name} aside as {target.name}."), file=sys.stderr, flush=True)
    return target


def free_name(path: Path, keeps_ending: bool = False) -> Path:
    ending = path.suffix if keeps_ending else ""
    names = (path.with_name(f"{path.name.removesuffix(ending)}.set-aside-{number}{ending}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


@contextmanager
def atomic_folder(
    path: Path, contested: bool = False, retire: Callable[[Path, Path], object] = set_aside
) -> Iterator[Path]:
    """Yields a draft folder, which is synced to disk and becomes `path` once the block has succeeded.

    Then `retire(old, path)` is given what was there. If `contested`, other processes may be making the same folder,
    and the first to finish wins.
    """
    if not contested:
        clear_workspaces(path.parent, path.name)
    with workspace(path) as scratch, naming(path):
        draft = scratch / "new"
        draft.mkdir()
        yield draft
        for item in [*draft.rglob("*"), draft]:
            if item.suffix == ".safetensors":  # safetensors makes files that only their owner can read
                with suppress(OSError):
                    item.chmod(draft.stat().st_mode & 0o666)
            _sync(item)
        if not contested:
            with suppress(OSError):
                path.rmdir()
            if os.path.lexists(path):
                path.rename(scratch / "old")
        try:
            draft.rename(path)
        except OSError:
            if not (contested and path.is_dir()):
                raise
        _sync(path.parent)
        if os.path.lexists(scratch / "old"):
            retire(scratch / "old", path)


@contextmanager
def workspace(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path`. Its mark tells it from a lookalike, if a kill leaves it behind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.draft")
    try:
        scratch.mkdir()
    except FileExistsError:
        scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
        scratch.mkdir()
    try:
        (scratch / _WORKSPACE_MARK).write_bytes(os.fsencode(path.name))
        yield scratch
    finally:
        _close_workspace(scratch, path)


def clear_workspaces(parent: Path, name: str | None = None) -> None:
    """Those that killed runs left in a folder: all, or those for one name."""
    for mark in parent.glob(f".*.draft/{_WORKSPACE_MARK}"):
        made_for = Path(os.fsdecode(mark.read_bytes())).name
        if made_for and name in (None, made_for):
            _close_workspace(mark.parent, parent / made_for)


def _close_workspace(scratch: Path, path: Path) -> None:
    old = scratch / "old"
    if os.path.lexists(old) and os.path.lexists(path):
        set_aside(old, path)
    elif os.path.lexists(old):
        old.rename(path)
    remove(scratch)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """We never write into a finished file, so two folders can share one."""
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copyfile(source, target)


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

"""Keeps a second run out of a folder, or away from a file, on any file system.

Some file systems have no locks, and others grant them on each machine apart. So a run also holds a lease: a file
that it touches every few seconds, and that the next run takes over once it has stopped changing.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import LeaseCompromise, SoftFileLease, Timeout

from vl_lightning.errors import UserError
from vl_lightning.files import locked

LEASE_SECONDS = 30.0
HEARTBEAT_SECONDS = 2.0


@contextmanager
def exclusive(folder: Path, setting: str = "trainer.default_root_dir") -> Iterator[None]:
    """Raises UserError if a run in this process or another holds the folder. `setting` is the key that chose it."""
    with ExitStack() as held:
        with _explained(folder, setting):
            folder.mkdir(parents=True, exist_ok=True)
            has_lock = held.enter_context(locked(folder / ".lock", wait=False))
            held.enter_context(_leased(folder / ".vl_lightning.lease", folder, has_lock))
        yield


@contextmanager
def exclusive_file(path: Path, setting: str) -> Iterator[None]:
    """Likewise for one file in a folder that is not ours. It leaves nothing behind."""
    path = path.resolve()
    with ExitStack() as held:
        with _explained(path, setting):
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(_leased(path.with_name(f".{path.name}.vl_lightning.lease"), path, has_lock=False))
        yield


@contextmanager
def _explained(path: Path, setting: str) -> Iterator[None]:
    try:
        yield
    except Timeout:
        raise UserError(f"Another run is using {path}. Stop it, or set another {setting}.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error}. Set another {setting}.") from error


@contextmanager
def _leased(marker: Path, guarded: Path, has_lock: bool) -> Iterator[None]:
    lease = SoftFileLease(
        marker,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=HEARTBEAT_SECONDS,
        on_compromise=partial(_stop_writing, guarded, has_lock),
        thread_local=False,
    )
    with suppress(Timeout):
        lease.acquire(timeout=0.2)  # a dead process of this machine is recognised at once
    if not lease.is_locked:
        note = f"{guarded} is marked as in use. Waiting up to {LEASE_SECONDS:.0f} s to see whether that run is alive."
        print(note, file=sys.stderr, flush=True)
        first_beat = _last_beat(marker)
        lease.acquire(timeout=2 * LEASE_SECONDS, cancel_check=lambda: _last_beat(marker) not in (first_beat, None))
    try:
        yield
    finally:
        lease.release()


def _last_beat(marker: Path) -> int | None:
    """It is opened, because NFS answers a plain `stat` from its cache."""
    try:
        with marker.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None


def _stop_writing(guarded: Path, has_lock: bool, loss: LeaseCompromise) -> None:
    """As after a long suspension. An orderly stop would save a checkpoint into what is now another run's."""
    if has_lock and loss.reason != "owner-changed":
        return
    message = f"error: This run has lost its hold on {guarded}, which another run may be using. Run it again to resume."
    print(message, file=sys.stderr, flush=True)
    os._exit(1)

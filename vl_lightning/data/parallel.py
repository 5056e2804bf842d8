"""Work on a long sequence, spread over the cores once it proves slow."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import torch

from vl_lightning.errors import UserError

_SECONDS_ALONE = 0.5  # less work than this does not pay for starting processes
_MOST_IN_A_CHUNK = 1000
_MOST_WORKERS = 16

Result = TypeVar("Result")
_job: tuple[Callable[[Any], Any], Sequence[Any]]


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_chunks(
    work: Callable[[Any], Result], items: Sequence[Any], most: int = _MOST_IN_A_CHUNK
) -> Generator[Result, None, None]:
    """`work` of each slice of up to `most` items, in order. The first run here, and their speed sizes the others."""
    workers = min(usable_cpus(), _MOST_WORKERS)
    can_fork = "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon
    done = 0
    size = 1
    deadline = time.monotonic() + _SECONDS_ALONE
    while done < len(items) and (workers < 2 or not can_fork or not done or time.monotonic() < deadline):
        yield work(items[done : done + size])
        done += size
        size = min(size + 1 + size // 4, most)
    if done >= len(items):
        return
    size = min(done, most, -(-(len(items) - done) // (4 * workers)))
    chunks = [slice(start, start + size) for start in range(done, len(items), size)]
    pool = ProcessPoolExecutor(min(workers, len(chunks)), multiprocessing.get_context("fork"), _start, (work, items))
    try:
        yield from pool.map(_run, chunks)
    except BrokenProcessPool as error:
        raise UserError(
            "A process that reads the data was killed, for lack of memory or by a file that crashes its decoder. "
            "Run again with more memory, or check the sources one by one."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[Any], Any], items: Sequence[Any]) -> None:
    global _job
    _job = work, items
    gc.freeze()  # or collecting would walk, and so copy, all of the parent's objects
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would wait for work for ever, with the locks that it inherited."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(chunk: slice) -> Any:
    work, items = _job
    return work(items[chunk])

"""Calling code that may fail or hang, such as a user's reward or a judge: with a time limit, and again if need be."""

import asyncio
import inspect
import math
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from vl_lightning.metrics.answer import Answer

PAUSES = (0.2, 1.0)
"""Seconds before the second and the third try."""
_MOST_TIMEOUTS = 4  # in a row. After that the code is taken to hang on everything, and is not waited for again.


class WrongResult(Exception):
    """The code ran, and gave something that no further try would mend."""


class _TimeIsUp(BaseException):
    """No Exception, so that the interrupted code does not catch it as one of its own."""


@dataclass
class Grading:
    """One function's values for a list of answers."""

    grade: Callable[[Sequence[Answer]], Any]
    """Gives a number or None for each answer, or an awaitable of those."""
    answers: Sequence[Answer]
    timeout: float | None
    one_by_one: bool = False
    concurrency: int = 64
    values: dict[int, float | None] = field(default_factory=dict)
    """By the answer's place. One that has failed has none."""
    errors: dict[int, BaseException] = field(default_factory=dict)
    """The last error of each answer that has failed."""
    retried: set[int] = field(default_factory=set)
    timeouts: int = 0

    def calls(self, attempt: int) -> list[list[int]]:
        """All answers at first, then row by row, then one by one: so one bad answer costs no other its value."""
        waiting = [place for place in range(len(self.answers)) if place not in self.values]
        waiting = [place for place in waiting if not isinstance(self.errors.get(place), WrongResult)]
        if self.one_by_one or attempt > 1:
            return [[place] for place in waiting]
        if attempt == 1:
            return [list(row) for _, row in groupby(waiting, lambda place: self.answers[place].where)]
        return [waiting] if waiting else []

    def fail(self, places: list[int], error: BaseException) -> None:
        if isinstance(error, _TimeIsUp):
            self.timeouts += 1
            error = TimeoutError(f"no result within {self.timeout:g} seconds")
        self.errors |= dict.fromkeys(places, error)

    def accept(self, places: list[int], result: Any) -> None:
        self.timeouts = 0
        values = _numbers(result)
        if values is None:
            self.fail(places, WrongResult(f"it gave {result!r:.80}, and not a list of numbers"))
            return
        if len(values) != len(places):
            self.fail(places, WrongResult(f"it gave {len(values)} values for {len(places)} completions"))
            return
        for place, value in zip(places, values, strict=True):
            if value is None or math.isfinite(value):
                self.values[place] = value
                self.errors.pop(place, None)
            else:
                self.fail([place], WrongResult(f"it gave {value}, and not a number or None"))

    def hangs(self, places: list[int]) -> bool:
        if self.timeouts < _MOST_TIMEOUTS:
            return False
        self.fail(places, _TimeIsUp())
        return True


def run(gradings: Sequence[Grading]) -> None:
    """Fills in their values and errors. All that is async runs at the same time."""
    for attempt, pause in enumerate((0, *PAUSES)):
        calls = [(grading, grading.calls(attempt)) for grading in gradings if grading.timeouts < _MOST_TIMEOUTS]
        if not any(lists for _, lists in calls):
            return
        time.sleep(pause)
        pending: dict[Future[None], tuple[Grading, list[int]]] = {}
        for grading, lists in calls:
            turns = asyncio.Semaphore(grading.concurrency)
            for places in lists:
                grading.retried.update(places if attempt else ())
                if awaitable := _call(grading, places):
                    finishing = _finish(grading, places, awaitable, turns)
                    pending[asyncio.run_coroutine_threadsafe(finishing, shared_loop(os.getpid()))] = grading, places
        _wait_for(pending)


def cause_of(error: BaseException) -> str:
    return str(error) if isinstance(error, WrongResult) else f"{type(error).__name__}: {error}"


def _numbers(result: Any) -> list[float | None] | None:
    if isinstance(result, str | dict):
        return None
    try:
        return [None if value is None else float(value) for value in result]
    except Exception:  # a generator or a tensor may raise anything
        return None


def _call(grading: Grading, places: list[int]) -> Awaitable[Any] | None:
    """Gives what is left to await, if the function is async."""
    if grading.hangs(places):
        return None
    try:
        result = _within(grading.timeout, partial(grading.grade, [grading.answers[place] for place in places]))
    except (Exception, _TimeIsUp) as error:
        grading.fail(places, error)
        return None
    if inspect.isawaitable(result):
        return result
    grading.accept(places, result)
    return None


async def _finish(grading: Grading, places: list[int], awaitable: Awaitable[Any], turns: asyncio.Semaphore) -> None:
    async with turns:
        if grading.hangs(places):
            asyncio.ensure_future(awaitable).cancel()
            return
        limit = asyncio.timeout(grading.timeout)
        try:
            async with limit:
                result = await awaitable
        except Exception as error:
            grading.fail(places, _TimeIsUp() if limit.expired() else error)
        else:
            grading.accept(places, result)


def _wait_for(pending: dict[Future[None], tuple[Grading, list[int]]]) -> None:
    while pending:
        patience = max(grading.timeout or 0 for grading, _ in pending.values()) * 2 + 1
        done, _ = wait(pending, patience, FIRST_COMPLETED)
        if not done:  # An async function blocks the loop, so that its own time limit cannot fire.
            shared_loop.cache_clear()
            for future, (grading, places) in pending.items():
                future.cancel()
                grading.fail(places, _TimeIsUp())
            return
        for future in done:
            grading, places = pending.pop(future)
            if future.cancelled():
                grading.fail(places, asyncio.CancelledError("it was cancelled"))


@lru_cache
def shared_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One for the whole run, as a function may keep a client or a lock that is bound to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _within(seconds: float | None, call: Callable[[], Any]) -> Any:
    """In the main thread where we can: many rewards use math-verify, which works nowhere else."""
    if seconds is None:
        return call()
    if threading.current_thread() is threading.main_thread():
        with _interrupted_after(seconds):
            return call()
    future: Future[Any] = Future()

    def call_and_report() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call_and_report, daemon=True).start()
    if not wait([future], seconds).done:
        raise _TimeIsUp
    return future.result()


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """By SIGURG, since the code may set and cancel alarms of its own."""
    finished = threading.Event()
    main = threading.get_ident()
    is_running = True

    def interrupt(*_: object) -> None:
        if is_running:
            raise _TimeIsUp

    def watch() -> None:
        while not finished.wait(seconds):
            signal.pthread_kill(main, signal.SIGURG)

    before = signal.signal(signal.SIGURG, interrupt)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_running = False
        finished.set()
        signal.signal(signal.SIGURG, before or signal.SIG_DFL)

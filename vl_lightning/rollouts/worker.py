"""Calls a user's environment or tool, so that one which is slow or hangs holds up no other."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from vl_lightning.metrics.calling import shared_loop

Value = TypeVar("Value")


class Overdue(Exception):
    pass


class Worker:
    """One thread for all calls of an episode: browsers and databases insist on that. It never keeps a process alive."""

    def __init__(self, timeout: float) -> None:
        self.is_stuck = False
        self._timeout = timeout
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._awaited: Future[Any] | None = None
        threading.Thread(target=self._work, name="episode", daemon=True).start()

    async def call(self, job: Callable[[], Value]) -> Value:
        result = asyncio.wrap_future(self.submit(job))
        try:
            await asyncio.wait([result], timeout=self._timeout)
        finally:  # also where the episode is cancelled
            self.is_stuck = result.cancel()
            if self.is_stuck and self._awaited:
                self._awaited.cancel()
        if self.is_stuck:
            raise Overdue(f"no result within {self._timeout:g} seconds")
        return result.result()

    def submit(self, job: Callable[[], Value]) -> Future[Value]:
        result: Future[Value] = Future()
        self._jobs.put((job, result))
        return result

    def stop(self) -> None:
        self._jobs.put(None)

    def resolved(self, result: Any) -> Any:
        """For a job: waits for what an async function has returned. That runs on the loop of the async rewards."""
        if not inspect.isawaitable(result):
            return result
        self._awaited = asyncio.run_coroutine_threadsafe(_awaiting(result), shared_loop(os.getpid()))
        return self._awaited.result()

    def _work(self) -> None:
        for job, result in iter(self._jobs.get, None):
            if not result.set_running_or_notify_cancel():
                continue
            try:
                result.set_result(job())
            except BaseException as error:
                result.set_exception(_ordinary(error))


async def _awaiting(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except SystemExit as error:  # it would end the loop
        raise _ordinary(error) from error


def _ordinary(error: BaseException) -> Exception:
    """asyncio gives some exceptions a meaning of its own."""
    is_special = isinstance(error, StopIteration) or type(error).__name__ == "CancelledError"
    return error if isinstance(error, Exception) and not is_special else RuntimeError(repr(error))

"""Many environments draw their task from `random` or `np.random`, which all threads share."""

import asyncio
import random
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass

import numpy as np


@dataclass
class Habit:
    """Of a kind of environment."""

    draws_globally: bool | None = None
    """In `reset`. None until one has run."""


class GlobalGenerators:
    """For one step. Resets that draw from them take turns, each with its seed. Others run side by side."""

    def __init__(self, habit: Habit) -> None:
        self._habit = habit
        self._queue = asyncio.Lock()

    @asynccontextmanager
    async def turn(self, seed: int) -> AsyncIterator[AbstractContextManager[None]]:
        """Gives the context for the reset itself, on its own thread."""
        async with self._queue:
            if self._habit.draws_globally is not False:
                yield self._seeded(seed)
                return
        yield self._watched()

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        of_python = random.getstate()
        of_numpy = np.random.get_state()
        random.seed(seed)
        np.random.seed(seed)
        try:
            with self._watched():
                yield
        finally:
            random.setstate(of_python)
            np.random.set_state(of_numpy)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        before = _states()
        yield
        self._habit.draws_globally = self._habit.draws_globally or _states() != before


def _states() -> object:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest

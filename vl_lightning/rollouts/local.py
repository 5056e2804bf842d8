"""Plays episodes together. They run on a thread of their own, while this one runs the model for them."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Protocol

from vl_lightning.data.sample import Sample
from vl_lightning.options import Generation
from vl_lightning.rollouts.engine import Drawn, Engine, Weights
from vl_lightning.rollouts.patience import Patience

_IDLE_SECONDS = 0.02  # between two looks of a rank that has nothing to sample, which other ranks may be waiting for


@dataclass(eq=False)
class Call:
    """An episode asks for a turn."""

    episode: int
    """Its place among all, by prompt and copy."""
    prompt: Sample
    options: Generation
    seed: int
    copy: int
    answer: Future[Drawn] = field(default_factory=Future)


class Drawer(Protocol):
    """The model's side. Ranks that shard the weights call `grow` and `on_any_rank` together."""

    def grow(self, calls: Sequence[Call]) -> list[tuple[Call, Drawn]]:
        """Takes these up, draws a few tokens for all, and gives the turns that have ended."""

    def forget(self, episode: int) -> None: ...

    def on_any_rank(self, is_so: bool) -> bool: ...


class LocalEngine(Engine):
    """One episode's way to the model in this process."""

    def __init__(self, episode: int, post: Callable[[tuple[int, Call]], None]) -> None:
        self._episode = episode
        self._post = post

    async def generate(self, prompt: Sample, options: Generation, seed: int, copy: int) -> Drawn:
        call = Call(self._episode, prompt, options, seed, copy)
        self._post((self._episode, call))
        return await asyncio.wrap_future(call.answer)

    def update(self, weights: Weights) -> None:
        """It samples from the very weights that train."""


class Table:
    """A batch decides the rounding, so the moment at which an episode happens to ask should not decide its batch.

    An episode that has been answered is due one round later, and is waited for then. One that outlasts the
    `patience` is slow, and from then on is taken up when it comes. Without a patience all are waited for.
    """

    def __init__(self, patience: Patience | None) -> None:
        self._patience = patience
        self._slow: set[int] = set()
        self._events: SimpleQueue[tuple[int, Call | None]] = SimpleQueue()
        self._back: dict[int, Call | None] = {}
        """Those that have asked, or ended, and are not yet taken up."""

    def engine(self, episode: int) -> LocalEngine:
        return LocalEngine(episode, self._events.put)

    def play(self, plays: Sequence[Coroutine[None, None, None]], drawer: Drawer | None) -> None:
        """Without a drawer they ask another engine. It raises what the first of them has raised."""
        stop: Future[None] = Future()
        with ThreadPoolExecutor(1, "episodes") as thread:  # in a notebook, this one has a running loop already
            self._played = thread.submit(asyncio.run, self._play(plays, stop))
            try:
                if drawer:
                    self._serve(len(plays), drawer)
                self._played.result()
            finally:
                stop.cancel()

    async def _play(self, plays: Sequence[Coroutine[None, None, None]], stop: Future[None]) -> None:
        async def play(episode: int) -> None:
            await plays[episode]
            self._events.put((episode, None))

        together = asyncio.gather(*map(play, range(len(plays))))
        asyncio.wrap_future(stop).add_done_callback(lambda _: together.cancel())
        try:
            await together
        finally:
            self._events.put((-1, None))  # wakes the model's thread

    def _serve(self, count: int, drawer: Drawer) -> None:
        playing = set(range(count))
        drawing: set[int] = set()
        just_answered: set[int] = set()
        while drawer.on_any_rank(bool(playing)):
            calls = []
            for episode in self._due(playing - drawing - (just_answered if drawing else set()), not drawing):
                if call := self._back.pop(episode):
                    calls.append(call)
                    drawing.add(episode)
                else:
                    drawer.forget(episode)
                    playing.remove(episode)
            just_answered = set()
            for call, drawn in drawer.grow(calls):
                drawing.remove(call.episode)
                just_answered.add(call.episode)
                if call.answer.set_running_or_notify_cancel():
                    call.answer.set_result(drawn)

    def _due(self, away: set[int], is_idle: bool) -> list[int]:
        """Those of them that are back, in order."""
        while missing := away - self._slow - self._back.keys():
            if not self._patience:
                self._listen(None)
            elif is_idle and not any(self._back.values()):  # waiting holds up nobody here
                if not self._listen(_IDLE_SECONDS):
                    return []
            elif not self._patience.waits_for(self._listen):
                self._slow |= missing
        if is_idle and not self._back:
            self._listen(_IDLE_SECONDS if away else 0)
        while not self._events.empty():
            self._listen(0)
        return sorted(away & self._back.keys())

    def _listen(self, seconds: float | None) -> bool:
        """Whether anything has happened."""
        try:
            episode, call = self._events.get(timeout=seconds)
        except Empty:
            return False
        if episode < 0:
            self._played.result()
        else:
            self._back[episode] = call
        return True

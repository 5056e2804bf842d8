"""The engine in the training process. It waits until every episode has asked, and then answers them in one batch."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from vl_lightning.data.sample import Sample
from vl_lightning.options import Generation
from vl_lightning.pack import Generated
from vl_lightning.rollouts.engine import Drawn, Engine, Weights

Sampler = Callable[[list[Sample], list[int], int, Generation], list[list[Generated]]]
"""(prompts, a seed for each, copies, options) -> the answers, by prompt and copy."""


@dataclass
class _Call:
    prompt: Sample
    longest: int
    seed: int
    copy: int
    answer: asyncio.Future[Drawn]


class LocalEngine(Engine):
    """`largest` gives the largest of a number over the ranks that must make the same calls."""

    def __init__(self, sampler: Sampler, options: Generation, largest: Callable[[int], int]) -> None:
        self._sampler = sampler
        self._options = options
        self._largest = largest
        self._calls: list[_Call] = []
        self._changed = asyncio.Event()

    async def generate(self, prompt: Sample, options: Generation, seed: int, copy: int) -> Drawn:
        call = _Call(prompt, options.longest, seed, copy, asyncio.get_running_loop().create_future())
        self._calls.append(call)
        self._changed.set()
        return await call.answer

    def update(self, weights: Weights) -> None:
        """It samples from the very weights that train."""

    def run(self, episodes: Sequence[Coroutine[None, None, None]]) -> None:
        """Also those that ask another engine. The model runs on this thread, while their loop stands still."""
        # In a notebook this thread has a running loop already.
        with ThreadPoolExecutor(1) as thread:
            runner = asyncio.Runner()
            try:
                tasks = thread.submit(runner.run, self._start(episodes)).result()
                while True:
                    thread.submit(runner.run, self._until_all_wait(tasks)).result()
                    longest = self._largest(max((call.longest for call in self._calls), default=0))
                    if not longest:
                        return
                    self._answer(longest)
            finally:
                thread.submit(runner.close).result()

    async def _start(self, episodes: Sequence[Coroutine[None, None, None]]) -> list[asyncio.Task[None]]:
        tasks = [asyncio.create_task(episode) for episode in episodes]
        for task in tasks:
            task.add_done_callback(lambda _: self._changed.set())
        return tasks

    async def _until_all_wait(self, tasks: list[asyncio.Task[None]]) -> None:
        while True:
            ended = [task.result() for task in tasks if task.done()]  # raises what an episode has raised
            if len(ended) + len(self._calls) >= len(tasks):
                return
            self._changed.clear()
            await self._changed.wait()

    def _answer(self, longest: int) -> None:
        # The order in which episodes happened to ask must not decide the batch, and with it the rounding.
        calls = sorted(self._calls, key=lambda call: (call.seed, call.copy))
        self._calls = []
        prompts = {call.seed: call.prompt for call in calls}
        copies = 1 + max((call.copy for call in calls), default=0)
        options = replace(self._options, max_new_tokens=longest)
        answers = self._sampler(list(prompts.values()), list(prompts), copies, options)
        by_seed = dict(zip(prompts, answers, strict=True))
        for call in calls:
            answer = by_seed[call.seed][call.copy]
            allowed = slice(call.longest)
            call.answer.set_result(Drawn(answer.ids[allowed], answer.log_probs[allowed], answer.entropies[allowed]))

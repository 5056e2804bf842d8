"""One episode's environment and tools. All their code runs on its worker, within a time limit."""

import math
import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import PIL.Image

from vl_lightning.data.media import load_image
from vl_lightning.data.row import Part, Turn, plain
from vl_lightning.data.tool_calls import ToolCall
from vl_lightning.rollouts.environment import Environments, closer_of
from vl_lightning.rollouts.episode import Episode
from vl_lightning.rollouts.observations import observed, result_parts
from vl_lightning.rollouts.seeding import GlobalGenerators
from vl_lightning.rollouts.tools import Tool, prompt_images
from vl_lightning.rollouts.worker import Overdue, Worker

Value = TypeVar("Value")


class Broken(Exception):
    """The environment has failed, which is no part of the game."""


class Session:
    def __init__(self, episode: Episode, tools: Sequence[Tool], timeout: float) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self._episode = episode
        self._transcript = episode.transcript
        self._timeout = timeout
        self._worker = Worker(timeout)
        self._environment: Any = None

    async def reset(self, environments: Environments, generators: GlobalGenerators) -> tuple[Part, ...]:
        given = self._columns(environments).get("seed")
        seed = (given if isinstance(given, int) else self._episode.seed) % 2**32

        def job(seeding: AbstractContextManager[None]) -> tuple[Part, ...]:
            arguments = self._reset_arguments(environments, seed)
            with seeding:
                self._environment = environments.make()
                if environments.steps:
                    vars(self._environment).setdefault("seed", seed)
                    vars(self._environment).setdefault("random", random.Random(seed))
                observation = self._worker.resolved(self._environment.reset(**arguments))
            return observed(observation)

        async with generators.turn(seed) as seeding:
            parts = await self._of_environment("reset", partial(job, seeding))
        self.tools |= {tool.name: tool for tool in environments.tools_of(self._environment)}
        self._transcript.environment = self._environment
        self._transcript.reward = 0.0 if environments.steps else None
        return parts

    async def step(self, action: str) -> tuple[tuple[Part, ...], bool]:
        """The observation, and whether the episode is done."""

        def job() -> tuple[tuple[Part, ...], float, bool]:
            result = self._worker.resolved(self._environment.step(action))
            if not (isinstance(result, tuple | list) and len(result) == 3):
                raise TypeError(f"it must return (observation, reward, done), and not {result!r:.80}")
            observation, reward, is_done = result
            return () if is_done else observed(observation), _number(reward) or 0.0, bool(is_done)

        parts, reward, is_done = await self._of_environment("step", job)
        self._transcript.reward = (self._transcript.reward or 0.0) + reward
        return parts, is_done

    async def forfeit(self, turns: int) -> None:
        reward = await self._of_environment(
            "forfeit", lambda: _number(self._worker.resolved(self._environment.forfeit(turns)))
        )
        self._transcript.reward = (self._transcript.reward or 0.0) + (reward or 0.0)

    async def take_reward(self) -> None:
        """That of TRL's `get_reward`."""
        if self._worker.is_stuck:
            self._change_worker()
        self._transcript.reward = await self._of_environment(
            "get_reward", lambda: _number(self._worker.resolved(self._environment.get_reward()))
        )

    async def call(self, call: ToolCall) -> Turn:
        """What goes wrong is the model's to read, in the form that TRL gives it."""
        self._transcript.tool_calls += 1

        def job() -> tuple[Part, ...]:
            if call.fault or call.name not in self.tools:
                raise ValueError(call.fault or f"Tool {call.name} not found.")
            return result_parts(self._worker.resolved(self.tools[call.name].call(call.arguments, self._episode)))

        try:
            return Turn("tool", await self._worker.call(job))
        except Overdue as error:
            raise Overdue(f"the tool {call.name} gave {error}") from None
        except Exception as error:
            self._transcript.tool_errors += 1
            return Turn("tool", (str({"error": str(error)}),))

    def close(self) -> Future[None] | None:
        """What to wait for. An environment that is still being made is closed once it exists."""
        if self._worker.is_stuck and self._environment is not None:
            self._change_worker()
        worker = self._worker

        def job() -> None:
            if close := closer_of(self._environment):
                worker.resolved(close())

        closing = worker.submit(job)
        worker.stop()
        return None if worker.is_stuck else closing

    def _change_worker(self) -> None:
        self._worker.stop()
        self._worker = Worker(self._timeout)

    def _columns(self, environments: Environments) -> dict[str, Any]:
        columns = self._episode.exchange.columns
        by_plain_key = {plain(key): value for key, value in columns.items()}
        return columns | {
            name: by_plain_key[plain(name)] for name in environments.columns if plain(name) in by_plain_key
        }

    def _reset_arguments(self, environments: Environments, seed: int) -> dict[str, Any]:
        """The row's keys. It gets `seed`, and PIL images for `images` or `image`, by naming them."""
        reset = environments.reset
        columns = self._columns(environments)
        if "seed" in reset.names and columns.get("seed") is None:
            columns["seed"] = seed
        pictures = prompt_images(self._episode)
        holds_pixels = pictures and not columns.keys() & {"image", "images"} and isinstance(pictures[0].source, bytes)
        named = {"images", "image"}.intersection(reset.names)
        if wanted := {"images", "image"} if holds_pixels and reset.takes_all else named:
            images = [PIL.Image.fromarray(load_image(part)) for part in pictures]
            given = {"images": images, "image": next(iter(images), None)}
            columns |= {name: given[name] for name in wanted}
        return reset.chosen(deepcopy(columns))  # the episodes of a group share the row

    async def _of_environment(self, method: str, job: Callable[[], Value]) -> Value:
        try:
            return await self._worker.call(job)
        except Overdue as error:
            raise Overdue(f"the environment's {method} gave {error}") from None
        except Exception as error:
            raise Broken(f"the environment's {method} failed ({type(error).__name__}: {error})") from error


def _number(reward: object) -> float | None:
    value = reward.item() if hasattr(reward, "item") else reward
    if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
        raise TypeError(f"a reward is a finite number or None, and not {reward!r:.80}")
    return None if value is None else float(value)

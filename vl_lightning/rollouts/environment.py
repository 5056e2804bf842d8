"""What an episode is played in: ours with `reset` and `step`, or TRL's, whose methods are tools."""

import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from vl_lightning.configured import Configured, described
from vl_lightning.errors import UserError, require
from vl_lightning.metrics import Answer
from vl_lightning.metrics.judge import refuse_secrets, without_secrets
from vl_lightning.rewards.base import Reward, Step
from vl_lightning.rewards.finding import find, found_at
from vl_lightning.rewards.functions import Parameters
from vl_lightning.rollouts.tools import Tool

KEY = "model.objective.environment"
_NOT_COLUMNS = ("images", "image")


class Environment(Configured):
    """Subclass it, and give it as GRPO's `environment`. Each episode has an object of its own.

    An observation is None, a text, a PIL image, or a list of texts and images. Any method may be async.
    """

    seed: int
    """Set before `reset`, from the row and the step, or the row's own `seed`. A group's episodes have the same."""
    random: random.Random
    """Seeded with that."""

    def reset(self, **columns: Any) -> Any:
        """Takes the row's keys, and returns an observation, which extends the row's prompt."""

    def step(self, action: str) -> Any:
        """Takes the model's turn, less its reasoning, and returns (observation, reward, done)."""
        raise NotImplementedError

    def forfeit(self, turns: int) -> Any:
        """The reward for so many turns that a cut has taken away. Where steps cost, a cut should not be a way out."""

    def close(self) -> Any:
        """Called once the episode has its rewards, however it has ended."""


if TYPE_CHECKING:
    GivenEnvironment = str | Mapping[str, Any] | Callable[..., Any] | Environment
    """A class or factory, its import path, {class_path, init_args}, or an `Environment` to make more of."""
else:
    GivenEnvironment = str | dict  # shown a class, the command line's parser would make the one object itself


class Environments:
    """Makes one for each episode, and knows what its kind takes and offers."""

    def __init__(self, given: GivenEnvironment) -> None:
        self.make, self.stored = _maker(given)
        made_by = self.make.func if isinstance(self.make, partial) else self.make
        self.kind: type = made_by if isinstance(made_by, type) else self._kind_made()
        self.steps = issubclass(self.kind, Environment)
        name = self.kind.__name__
        require(
            "gymnasium" not in {base.__module__.partition(".")[0] for base in self.kind.__mro__},
            f"{KEY}: {name} is Gymnasium's. Wrap it: vl_lightning.Gymnasium(its id or class, actions=[...]).",
        )
        require(hasattr(self.kind, "reset"), f"{KEY}: {name} has no `reset`. Let it extend vl_lightning.Environment.")
        has_step = getattr(self.kind, "step", Environment.step) is not Environment.step
        require(has_step or not self.steps, f"{KEY}: {name} needs a method `step(self, action)`.")
        self.reset = Parameters(self.kind.reset, by_position=1)  # type: ignore[attr-defined]
        self.columns = [name for name in self.reset.names if name not in _NOT_COLUMNS]
        self.gives_reward = self.steps or hasattr(self.kind, "get_reward")

    def tools_of(self, environment: object) -> list[Tool]:
        tools = [copy(tool) for tool in self.tools]
        for tool in tools:
            tool.function = getattr(environment, tool.name)
        return tools

    @cached_property
    def tools(self) -> list[Tool]:
        """TRL's: the public methods, in the order of their names. They are bound to no object yet."""
        methods = [] if self.steps else inspect.getmembers(self.kind, inspect.isfunction)
        tools = []
        for name, method in methods:
            if name.startswith("_") or name in ("reset", "get_reward") or name == "close" and not method.__doc__:
                continue
            require(
                name != "step" or method.__doc__,
                f"{KEY}: {self.kind.__name__} has `reset` and `step`. Let it extend vl_lightning.Environment.",
            )
            is_static = isinstance(inspect.getattr_static(self.kind, name), staticmethod)
            tools.append(Tool(method if is_static else partial(method, None), name, KEY))
        return tools

    def _kind_made(self) -> type:
        try:
            environment = self.make()
        except Exception as error:
            raise UserError(f"{KEY} cannot be made ({type(error).__name__}: {error}).") from error
        if (close := closer_of(environment)) and inspect.iscoroutine(closing := close()):
            closing.close()  # it was never reset, and no loop runs yet
        return type(environment)


def closer_of(environment: object) -> Callable[[], Any] | None:
    """One of TRL's may have a tool of that name, such as `close(door)`."""
    close = getattr(environment, "close", None)
    return close if callable(close) and not Parameters(close).required else None


class EnvironmentReward(Reward):
    name = stored = "environment"
    is_built_in = True
    reads_episodes = True

    def grade(self, answers: Sequence[Answer], step: Step) -> list[float | None]:
        return [answer.episode.reward if answer.episode else None for answer in answers]


class _Maker(partial[Any]):
    """No episode sees what another has done to a list, dict, set or array. Other objects, as clients, are shared."""

    def __call__(self, /, *_: Any, **__: Any) -> Any:
        return self.func(*_fresh(self.args), **_fresh(self.keywords))


def _fresh(value: Any) -> Any:
    if type(value) is dict:
        return {key: _fresh(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_fresh, value))
    return value.copy() if isinstance(value, set | np.ndarray) else value


def _plain(arguments: Mapping[str, Any]) -> dict[str, Any]:
    paths = {name: find(value, KEY).stored for name, value in arguments.items() if callable(value)}
    return without_secrets({**arguments, **paths})


def _maker(given: GivenEnvironment) -> tuple[Callable[[], Any], str | dict[str, Any]]:
    """What makes one, and how a run's files name that."""
    if isinstance(given, str):
        return _maker(found_at(given, KEY))[0], given
    if isinstance(given, Environment):
        named = Configured.__new__(type(given))
        named.init_args = _plain(given.init_args)
        return _Maker(type(given), **given.init_args), described(named, KEY)
    if isinstance(given, partial) and given.keywords:
        stored = {"class_path": find(given, KEY).stored, "init_args": _plain(given.keywords)}
        return _Maker(given.func, *given.args, **given.keywords), stored
    if isinstance(given, Mapping):
        refuse_secrets(given, KEY)
        require(
            isinstance(given.get("class_path"), str) and given.keys() <= {"class_path", "init_args"},
            f"{KEY} has the keys {', '.join(map(str, given))}. Give one class, or its class_path and init_args.",
        )
        return _Maker(_maker(given["class_path"])[0], **given.get("init_args") or {}), dict(given)
    require(callable(given), f"{KEY}: give the class of {given!r:.60}, since each episode needs an object of its own.")
    return given, find(given, KEY).stored

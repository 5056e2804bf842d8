"""A Gymnasium environment, seen as the pictures that it renders."""

import os
import re
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from vl_lightning.errors import require, require_extra
from vl_lightning.metrics import final_answer
from vl_lightning.rollouts.environment import KEY, Environment

_PYGAME = threading.Lock()  # its state is the process's


class Gymnasium(Environment):
    """One with discrete actions. The model sees a picture after each, and names the next.

    Args:
        env: Its id, or a class or function that makes it.
        actions: Their names, in the order of their numbers. Null: the numbers.
        options: For making it, such as is_slippery.
    """

    def __init__(self, env: str | Callable[..., Any], actions: list[str] | None = None, **options: Any) -> None:
        require_extra("gymnasium", "Gymnasium")
        self._given = env
        self._actions = actions
        self._options = options
        self.env: Any = None

    def reset(self, seed: int) -> list[Any]:  # type: ignore[override]
        """A row's `seed` fixes the episode. Otherwise it follows from the row and the step."""
        import gymnasium

        for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # or pygame looks for a screen, and complains
            os.environ.setdefault(driver, "dummy")
        if isinstance(self._given, str):
            options: dict[str, Any] = {"render_mode": "rgb_array"} | self._options
            self.env = gymnasium.make(self._given, **options)
        else:
            self.env = self._given(**self._options)
        space = self.env.action_space
        require(isinstance(space, gymnasium.spaces.Discrete), f"{KEY}: its actions are {space}, and not Discrete.")
        numbers = range(int(space.start), int(space.start + space.n))
        names = [str(name) for name in self._actions or numbers]
        require(len(names) == len(numbers), f"{KEY}: it has {len(numbers)} actions, and {len(names)} are named.")
        self._numbers = {name.casefold(): number for name, number in zip(names, numbers, strict=True)}
        self._request = f"Answer with one of: {', '.join(names)}."
        self.env.reset(seed=int(seed))
        return ["\n", self._picture(), self._request]

    def step(self, action: str) -> tuple[Any, float, bool]:
        """The last action that the answer names. Else a random one: where steps cost, idling would be best."""
        names = "|".join(map(re.escape, sorted(self._numbers, key=len, reverse=True)))
        named = re.findall(rf"(?<!\w)(?:{names})(?!\w)", final_answer(action).text.casefold())
        reward, is_done = self._act(named[-1] if named else None)
        return None if is_done else [self._picture(), None if named else self._request], reward, is_done

    def forfeit(self, turns: int) -> float:
        """What random actions cost in those turns."""
        total = 0.0
        for _ in range(turns):
            reward, is_done = self._act(None)
            total += min(reward, 0.0)
            if is_done:
                break
        return total

    def _act(self, name: str | None) -> tuple[float, bool]:
        _, reward, terminated, truncated, _ = self.env.step(self._numbers[name or self.random.choice([*self._numbers])])
        return float(reward), bool(terminated or truncated)

    def close(self) -> None:
        if self.env is not None:
            with _PYGAME:
                self.env.close()

    def _picture(self) -> np.ndarray:
        with _PYGAME:
            picture = self.env.render()
        require(isinstance(picture, np.ndarray), f'{KEY}: it renders no picture. Give it render_mode="rgb_array".')
        return picture.astype(np.uint8)

"""Rewards: metrics by name, and the user's own functions."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vl_lightning.data.encoding import without_thinking
from vl_lightning.errors import UserError, import_class, require
from vl_lightning.metrics import Answer, Scorer, graded
from vl_lightning.metrics.direction import lower_is_better
from vl_lightning.pack import Exchange, Generated

RewardFunction = Callable[..., Sequence[float | None]]
_KEY = "model.objective.rewards"
_ALWAYS_GIVEN = ("completions", "completion_ids", "prompts", "references")


class Asked(NamedTuple):
    """One row's samples."""

    where: str
    exchange: Exchange
    answers: Sequence[Generated]


class Reward:
    def __init__(self, given: str | RewardFunction) -> None:
        self._scorer: Scorer | None = None
        self._function: RewardFunction
        if isinstance(given, str) and "." in given and "@" not in given:
            found = import_class(given, _KEY)
            is_metric = isinstance(found, type) and hasattr(found, "compute")
            self.path, given = given, given if is_metric else found
        elif not isinstance(given, str):
            named = given if hasattr(given, "__qualname__") else getattr(given, "func", type(given))
            self.path = f"{named.__module__}.{named.__qualname__}"
        else:
            self.path = given
        self.name = self.path if "@" in self.path else self.path.rpartition(".")[2].strip("<>")
        if given == "format":
            self._function = _format
        elif isinstance(given, str):
            try:
                self._scorer = Scorer([given])
            except UserError as error:
                others = " A reward may also be `format`, or a function's import path."
                raise UserError(str(error).replace("model.metrics", _KEY) + others) from error
        else:
            require(callable(given), f"{_KEY}: {self.path} is neither a metric's name nor a function.")
            self._function = given
        parameters = [] if self._scorer else list(inspect.signature(self._function).parameters.values())
        self._takes_all = any(item.kind == item.VAR_KEYWORD for item in parameters)
        self._named = [item for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)]
        self.columns = [item.name for item in self._named if item.name not in _ALWAYS_GIVEN]

    @property
    def needs_reference(self) -> bool:
        return self._scorer is not None and self.name != "valid_json"

    def __call__(self, rows: Sequence[Asked]) -> list[float | None]:
        """One for each sample. A function that fails is called again row by row, to find the place."""
        try:
            values = self._values(rows)
        except Exception as error:  # the user's code
            for row in rows if len(rows) > 1 else []:
                self([row])
            reason = f"{type(error).__name__}: {error}"
            raise UserError(f"{rows[0].where}: the reward {self.name} failed ({reason}). Correct it.") from error
        places = [row.where for row in rows for _ in row.answers]
        require(
            len(values) == len(places),
            f"{rows[0].where}: the reward {self.name} gave {len(values)} values for {len(places)} completions. "
            "Return a list with one for each.",
        )
        for where, value in zip(places, values, strict=True):
            require(
                value is None or math.isfinite(value),
                f"{where}: the reward {self.name} gave {value}. Return a number, or None where it does not apply.",
            )
        return values

    def _values(self, rows: Sequence[Asked]) -> list[float | None]:
        samples = [(row.exchange, answer) for row in rows for answer in row.answers]
        if self._scorer:
            return [_by_metric(self._scorer, exchange, answer.text) for exchange, answer in samples]
        required = [item.name for item in self._named if item.default is item.empty]
        names = dict.fromkeys([*(name for exchange, _ in samples for name in exchange.columns), *required])
        arguments: dict[str, list[Any]] = {name: [it.columns.get(name) for it, _ in samples] for name in names}
        arguments |= {
            "completions": [answer.text for _, answer in samples],
            "completion_ids": [list(answer.ids) for _, answer in samples],
            "prompts": [exchange.question for exchange, _ in samples],
            "references": [list(exchange.references) for exchange, _ in samples],
        }
        if not self._takes_all:
            arguments = {item.name: arguments[item.name] for item in self._named if item.name in arguments}
        return [None if value is None else float(value) for value in self._function(**arguments)]


def _format(completions: list[str]) -> list[float]:
    return [float(graded.has_think_and_answer(text)) for text in completions]


def _by_metric(scorer: Scorer, exchange: Exchange, text: str) -> float | None:
    """Of the final answer alone. An error rate counts against the answer."""
    prediction, *references = map(graded.final_answer, (without_thinking(text), *exchange.references))
    scores = scorer.compute([Answer(prediction, tuple(references), exchange.spans)])
    name = scorer.names[0]
    if name not in scores:
        return None
    return -scores[name] if lower_is_better(name, scorer.lower_is_better) else scores[name]


class Rewards:
    def __init__(self, given: Sequence[str | RewardFunction], weights: Sequence[float] | None) -> None:
        require(
            isinstance(given, list | tuple) and given, f"{_KEY} must be a list, such as [exact_match, my_module.short]."
        )
        self.each, self.weights = [Reward(item) for item in given], np.array(weights or [1.0] * len(given))
        require(len(self.weights) == len(given), f"model.objective.reward_weights needs one for each of {_KEY}.")
        names = [reward.name for reward in self.each]
        self.names = [name if names.count(name) == 1 else f"{name}_{place + 1}" for place, name in enumerate(names)]

    def __call__(self, rows: Sequence[Asked]) -> list[np.ndarray]:
        """(samples, rewards) for each row, with NaN where a reward does not apply."""
        if not rows:
            return []
        values = np.array([reward(rows) for reward in self.each], float).T
        return np.split(values, np.cumsum([len(row.answers) for row in rows])[:-1])

    def total(self, values: np.ndarray) -> np.ndarray:
        """(..., rewards) -> (...): the weighted sum, or NaN where none applies."""
        return np.where(np.isnan(values).all(axis=-1), np.nan, np.nansum(values * self.weights, axis=-1))

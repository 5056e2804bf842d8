"""A run's rewards together: their values for a list of answers, their weighted sum, and how often they fail."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from vl_lightning.errors import UserError, require
from vl_lightning.metrics import Answer, calling
from vl_lightning.metrics.judge import Judge, refuse_secrets
from vl_lightning.metrics.scorer import JUDGE_PATHS, judge_from
from vl_lightning.rewards import trainers
from vl_lightning.rewards.base import KEY, Format, JudgeReward, MetricReward, Reward, Step
from vl_lightning.rewards.finding import Named, find, found_at
from vl_lightning.rewards.functions import FunctionReward

Given = Named | Reward | Judge
_WRAPPERS = ("from_trl", "from_swift", "from_verl", "from_easyr1")
_STEPS_TO_PERSIST = 3


@dataclass
class Rewarded:
    """The rewards of a list of answers."""

    values: np.ndarray
    """(answers, rewards), with NaN where one does not apply, or has failed."""
    failed: np.ndarray
    """(answers, rewards)"""
    retried: np.ndarray
    """(answers, rewards)"""
    causes: dict[str, str] = field(default_factory=dict)
    """By reward: its first failure, with the row."""
    logged: dict[str, list[float]] = field(default_factory=dict)
    """What the rewards have reported besides."""

    def among(self, count: int, places: list[int]) -> "Rewarded":
        """As the rewards of so many answers, of which it has those at these places."""
        shape = (count, self.values.shape[1])
        wider = Rewarded(np.full(shape, np.nan), np.zeros(shape, bool), np.zeros(shape, bool), self.causes, self.logged)
        wider.values[places] = self.values
        wider.failed[places] = self.failed
        wider.retried[places] = self.retried
        return wider


class Rewards:
    def __init__(self, given: Sequence[Given], weights: Sequence[float] | None = None, timeout: float = 120.0) -> None:
        require(isinstance(given, list | tuple), f"{KEY} must be a list, such as [exact_match, my_module.short].")
        self.each = [_reward(item) for item in given]
        self.weights = np.array(weights or [1.0] * len(given))
        require(len(self.weights) == len(given), f"model.objective.reward_weights needs one for each of {KEY}.")
        names = [reward.name for reward in self.each]
        self.names = [name if names.count(name) == 1 else f"{name}_{place + 1}" for place, name in enumerate(names)]
        self.timeout = timeout

    def __call__(self, answers: Sequence[Answer], step: Step | None = None) -> Rewarded:
        """A reward that fails or hangs is tried again, and then does not apply to that answer."""
        step = step or Step()
        gradings = []
        for reward in self.each:
            timeout = None if reward.is_built_in else reward.timeout or self.timeout
            grade = partial(reward.grade, step=step)
            gradings.append(calling.Grading(grade, answers, timeout, reward.one_by_one, reward.concurrency))
        calling.run(gradings)

        shape = (len(answers), len(self.each))
        rewarded = Rewarded(np.full(shape, np.nan), np.zeros(shape, bool), np.zeros(shape, bool), {}, dict(step.logged))
        for column, (name, reward, grading) in enumerate(zip(self.names, self.each, gradings, strict=True)):
            rewarded.values[:, column] = [grading.values.get(place) for place in range(len(answers))]
            rewarded.retried[list(grading.retried), column] = True
            failures = {place: error for place, error in dict(grading.errors).items() if place not in grading.values}
            if failures:
                rewarded.failed[list(failures), column] = True
                place = min(failures)
                cause = f"{answers[place].where}: the reward {name} failed ({calling.cause_of(failures[place])})."
                rewarded.causes[name] = f"{cause} {reward.advice(failures[place])}".strip()
        return rewarded

    def total(self, values: np.ndarray) -> np.ndarray:
        """(..., rewards) -> (...): the weighted sum, or NaN where none applies."""
        return np.where(np.isnan(values).all(axis=-1), np.nan, np.nansum(values * self.weights, axis=-1))

    def figures(self, rewarded: Rewarded) -> dict[str, float]:
        """For the log: the shares of answers that were retried and that failed, and what the rewards have reported."""
        figures = {f"reward/{name}": math.fsum(values) / len(values) for name, values in rewarded.logged.items()}
        for column, (name, reward) in enumerate(zip(self.names, self.each, strict=True)):
            if len(rewarded.failed) and (not reward.is_built_in or name in rewarded.causes):
                figures[f"reward_retried/{name}"] = float(rewarded.retried[:, column].mean())
                figures[f"reward_failed/{name}"] = float(rewarded.failed[:, column].mean())
        return figures


def joined(parts: Sequence[Rewarded]) -> Rewarded:
    whole = Rewarded(
        np.concatenate([part.values for part in parts]),
        np.concatenate([part.failed for part in parts]),
        np.concatenate([part.retried for part in parts]),
    )
    for part in parts:
        whole.causes = part.causes | whole.causes
        for name, values in part.logged.items():
            whole.logged.setdefault(name, []).extend(values)
    return whole


class Failures:
    """Tells a passing fault from one that persists."""

    def __init__(self, names: Sequence[str]) -> None:
        self._bad_steps = dict.fromkeys(names, 0)
        """In a row, in which the reward failed on most answers."""
        self._steps_with_any = dict.fromkeys(names, 0)

    def note(self, rewarded: Rewarded) -> list[str]:
        """Takes a step's rewards, and gives the warnings that are due. They become rarer."""
        warnings = []
        for name, failed in zip(list(self._bad_steps), rewarded.failed.T, strict=True):
            self._bad_steps[name] = self._bad_steps[name] + 1 if failed.sum() > len(failed) / 2 else 0
            if not failed.any():
                continue
            self._steps_with_any[name] += 1
            if self._steps_with_any[name].bit_count() == 1:
                warnings.append(
                    f"{rewarded.causes[name]} It counts as None for {failed.sum():,} of {len(failed):,} samples. "
                    f"train/reward_failed/{name} has the share in each step."
                )
        return warnings

    def reason_to_stop(self, rewarded: Rewarded) -> str | None:
        for name, steps in self._bad_steps.items():
            if steps >= _STEPS_TO_PERSIST:
                self._bad_steps = dict.fromkeys(self._bad_steps, 0)
                return (
                    f"{rewarded.causes[name]} It has failed on most samples of {steps} steps in a row, so the run "
                    "stops. Correct the cause, and start the run again to resume it."
                )
        return None


def _reward(given: Given) -> Reward:
    if isinstance(given, Reward):
        return given
    if isinstance(given, Judge):
        return JudgeReward(given)
    if isinstance(given, Mapping):
        return _configured(dict(given))
    if given == "format":
        return Format()
    if isinstance(given, str) and ("@" in given or not set(given) & set(".:") or _is_metric(given)):
        return _metric(given)
    if isinstance(given, str) and isinstance(made := found_at(given), Reward | Judge):
        return _reward(made)
    return FunctionReward(find(given))


def _configured(spec: dict[str, Any]) -> Reward:
    refuse_secrets(spec, KEY)
    path = str(spec.get("class_path", ""))
    if path in JUDGE_PATHS:
        return JudgeReward(judge_from(spec, KEY))
    wrapper = next((name for name in _WRAPPERS if name in spec), None)
    if wrapper:
        options = {key: value for key, value in spec.items() if key != wrapper}
        try:
            return getattr(trainers, wrapper)(spec[wrapper], **options)
        except TypeError as error:
            raise UserError(f"{KEY}: {error}.") from error
    require(
        path.rpartition(".")[2] not in _WRAPPERS,
        f"{KEY}: a config gives a wrapper as {{{path.rpartition('.')[2]}: my_rewards.accuracy}}.",
    )
    return _metric(spec) if path and _is_metric(path) else FunctionReward(find(spec))


def _is_metric(path: str) -> bool:
    found = found_at(path)
    return isinstance(found, type) and hasattr(found, "compute")


def _metric(spec: str | dict[str, Any]) -> Reward:
    try:
        return MetricReward(spec)
    except UserError as error:
        others = " A reward may also be `format`, or a function's import path."
        raise UserError(str(error).replace("model.metrics", KEY) + others) from error

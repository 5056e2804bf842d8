"""Prompts -> groups of rewarded samples."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from vl_lightning.console import printable, say
from vl_lightning.data.sample import Sample
from vl_lightning.errors import StopWithCheckpoint, require
from vl_lightning.files import seed_of
from vl_lightning.metrics.predictions import answer_to
from vl_lightning.options import Generation
from vl_lightning.pack import IGNORE, Generated
from vl_lightning.rewards.base import Step
from vl_lightning.rewards.weighted import Failures, Rewarded, Rewards, joined
from vl_lightning.rollouts import groups
from vl_lightning.rollouts.engine import Engine, EngineError, Exchanges
from vl_lightning.rollouts.episode import Episode
from vl_lightning.rollouts.groups import Group, Groups, Key


@dataclass
class Moment:
    """Where the run is, and its means of playing."""

    step: int
    step_in_epoch: int
    total_steps: int
    seed: int
    rank: int
    state: dict[str, Tensor]
    """Saved with a checkpoint."""
    where: Callable[[int], str]
    """A row's file and line."""
    from_every_rank: Exchanges
    play: Callable[[Sequence[Sample], Sequence[int], int, Generation], list[list[Episode]]]
    """(prompts, a seed for each, copies, options) -> finished episodes, by prompt and copy."""


@dataclass
class Rolled:
    samples: list[list[Sample]]
    """This rank's, by prompt and copy."""
    figures: dict[str, float]
    """Of all ranks, for the log."""
    shown: list[dict[str, Any]] = field(default_factory=list)
    """The groups, for the report."""


@dataclass(eq=False)
class Rollouts:
    """Plays each prompt several times, and rewards the episodes. Override `play` for more than one turn.

    Each sample has the `values` advantage, and group: its prompt's place among those of all ranks.
    """

    rewards: Rewards
    generations: int
    max_new_tokens: int
    temperature: float = 1.0
    updates: int = 1
    """Optimizer steps in a row on the same samples."""
    scale_rewards: bool = True
    drop_truncated: bool = False
    engine: Engine | None = None
    """None: the model that trains."""
    stop: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        has_one_turn = type(self).play is Rollouts.play
        require(
            self.updates == 1 or has_one_turn,
            f"A checkpoint cannot hold the turns of {type(self).__name__}. Set model.objective.updates to 1.",
        )
        self._failures = Failures(self.rewards.names)
        self._failed_in_validation: set[str] = set()
        self._engine_failure: str | None = None
        self.owes_comparison = False
        """Whether the engine's log-probabilities have yet to be held against the trainer's, in this start."""
        self.is_flat = False
        """Whether no sample of this step, on any rank, has an advantage."""

    async def play(self, episode: Episode) -> None:
        await episode.answer()

    async def play_out(self, episode: Episode) -> None:
        """`play`, with an engine's failure kept until all ranks can stop together."""
        try:
            await self.play(episode)
        except EngineError as error:
            self._engine_failure = self._engine_failure or str(error)

    def roll(self, prompts: Sequence[Sample], now: Moment, thinking: bool) -> Rolled:
        """A training step's samples. All ranks call this together."""
        keys = _keys(prompts, now)
        # A run that resumes on rows that are read otherwise has no samples to go on with.
        if now.step_in_epoch % self.updates and now.state:
            everywhere = groups.restored(now.state)
            samples = [
                [prompt.extended(answer.ids, is_learned=True) for answer in everywhere[key].answers]
                for prompt, key in zip(prompts, keys, strict=True)
            ]
            rolled = Rolled(samples, {})
        else:
            everywhere, rolled = self._fresh(prompts, keys, now, thinking)
        rolled.figures |= groups.figures(everywhere, self.rewards)
        self.is_flat = rolled.figures.get("flat_groups") == 1
        places = {key: place for place, key in enumerate(everywhere)}
        by_prompt = zip(rolled.samples, keys, strict=True)
        rolled.samples = [self._graded(samples, everywhere[key], places[key]) for samples, key in by_prompt]
        return rolled

    def judge(
        self, prompts: Sequence[Sample], now: Moment, options: Generation
    ) -> tuple[list[Generated], dict[str, np.ndarray]]:
        """For an evaluation: one answer to each prompt, and its figures by name. NaN where one does not apply."""
        seeds = [seed_of(now.seed, prompt.number) for prompt in prompts]
        options = replace(options, stop=options.stop or self.stop)
        episodes = [episode for [episode] in now.play(prompts, seeds, 1, options)]
        rewarded = self._rewarded(episodes, now)
        figures = {"reward": self.rewards.total(rewarded.values)} if self.rewards.each else {}
        for column, (name, reward) in enumerate(zip(self.rewards.names, self.rewards.each, strict=True)):
            figures[f"reward/{name}"] = rewarded.values[:, column]
            if not reward.is_built_in:
                figures[f"reward_failed/{name}"] = rewarded.failed[:, column].astype(float)
        for name in rewarded.causes.keys() - self._failed_in_validation:
            self._failed_in_validation.add(name)
            say(printable(f"{rewarded.causes[name]} It counts as None, and the scores have reward_failed/{name}."))
        return [episode.result() for episode in episodes], figures

    def _fresh(self, prompts: Sequence[Sample], keys: list[Key], now: Moment, thinking: bool) -> tuple[Groups, Rolled]:
        started = time.perf_counter()
        seeds = [seed_of(now.seed, now.step, key) for key in keys]
        options = Generation(self.max_new_tokens, self.temperature, thinking=thinking, stop=self.stop)
        episodes = now.play(prompts, seeds, self.generations, options)
        seconds = time.perf_counter() - started
        if self.engine:
            self._release(self.engine, now)
        rewarded = self._rewarded([episode for copies in episodes for episode in copies], now)
        values = rewarded.values.reshape(len(prompts), self.generations, len(self.rewards.names))
        here = {
            key: Group([episode.result() for episode in copies], rewards)
            for key, copies, rewards in zip(keys, episodes, values, strict=True)
        }
        ranks = now.from_every_rank((here, seconds, rewarded))
        everywhere = {key: group for of_rank, _, _ in ranks for key, group in of_rank.items()}
        rewarded = joined([of_rank for _, _, of_rank in ranks])
        self._note_failures(rewarded)
        now.state.clear()
        if self.updates > 1:
            now.state |= groups.stored(everywhere, self.max_new_tokens)
        figures = {"sampling_seconds": max(of_rank for _, of_rank, _ in ranks)} | self.rewards.figures(rewarded)
        samples = [[episode.to_train() for episode in copies] for copies in episodes]
        return everywhere, Rolled(samples, figures, groups.shown(everywhere, self.rewards))

    def _release(self, engine: Engine, now: Moment) -> None:
        failures = now.from_every_rank(self._engine_failure)
        self._engine_failure = None
        engine.release()
        if failure := next(filter(None, failures), None):
            raise EngineError(failure)

    def _graded(self, samples: list[Sample], group: Group, place: int) -> list[Sample]:
        advantages = groups.advantages(self.rewards.total(group.rewards), self.scale_rewards)
        graded = []
        for copy, (sample, answer) in enumerate(zip(samples, group.answers, strict=True)):
            if self.drop_truncated and answer.truncated:
                sample = replace(sample, labels=np.full(len(sample.labels), IGNORE))
            values = sample.values | {"advantage": float(advantages[copy]), "group": place}
            targets = sample.targets if copy == 0 else {}
            graded.append(replace(sample, values=values, targets=targets, variant=copy, exchange=None))
        return graded

    def _rewarded(self, episodes: Sequence[Episode], now: Moment) -> Rewarded:
        answers = []
        for episode in episodes:
            assert episode.sample.exchange is not None
            answers.append(answer_to(episode.sample.exchange, episode.result(), now.where(episode.sample.number)))
        return self.rewards(answers, Step(now.step, max(now.total_steps, 1)))

    def _note_failures(self, rewarded: Rewarded) -> None:
        """Of all ranks, so that they all stop together."""
        warnings = self._failures.note(rewarded)
        if reason := self._failures.reason_to_stop(rewarded):
            raise StopWithCheckpoint(reason)
        for warning in warnings:
            say(printable(warning))


def _keys(prompts: Sequence[Sample], now: Moment) -> list[Key]:
    """A row with a weight above 1 can come twice in a step, on any ranks."""
    numbers = [prompt.number for prompt in prompts]
    earlier_ranks = now.from_every_rank(numbers)[: now.rank]
    seen = Counter(number for of_rank in earlier_ranks for number in of_rank)
    keys = []
    for number in numbers:
        keys.append((number, seen[number]))
        seen[number] += 1
    return keys

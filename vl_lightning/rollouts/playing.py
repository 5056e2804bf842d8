"""Prompts -> groups of rewarded samples."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from vl_lightning.console import printable, say
from vl_lightning.data.encoding import Encoder
from vl_lightning.data.sample import Sample
from vl_lightning.errors import StopWithCheckpoint, require
from vl_lightning.files import seed_of
from vl_lightning.metrics.predictions import answer_to
from vl_lightning.options import Generation
from vl_lightning.pack import IGNORE, Generated
from vl_lightning.rewards.base import Step
from vl_lightning.rewards.weighted import Failures, Rewarded, Rewards, joined
from vl_lightning.rollouts import groups
from vl_lightning.rollouts.agent import Agent
from vl_lightning.rollouts.endings import Endings
from vl_lightning.rollouts.engine import Engine, EngineError, Exchanges, Weights
from vl_lightning.rollouts.episode import Episode
from vl_lightning.rollouts.groups import Group, Groups, Key
from vl_lightning.rollouts.local import Drawer, Table
from vl_lightning.rollouts.patience import Patience


@dataclass
class Venue:
    """The model in this process, as episodes use it."""

    encoder: Encoder
    max_length: int
    """Of an agent's episode."""
    drawer: Callable[[Generation, int, bool], Drawer]
    """From the options, the copies of each prompt, and whether there may be further turns."""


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
    venue: Venue
    weights: Weights
    shows: bool
    """Whether the report is to show these episodes."""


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
    agent: Agent | None = None
    """Plays each episode with an environment or tools."""

    def __post_init__(self) -> None:
        require(
            self.updates == 1 or self.has_one_turn,
            "A checkpoint between two updates cannot hold an episode's turns and pictures, so a resume would not be "
            "exact. Set model.objective.updates to 1.",
        )
        self._failures = Failures(self.rewards.names)
        self._endings = Endings()
        self._failed_in_validation: set[str] = set()
        self._engine_failure: str | None = None
        self.owes_comparison = False
        """Whether the engine's log-probabilities have yet to be held against the trainer's, in this start."""
        self.is_flat = False
        """Whether no sample of this step, on any rank, has an advantage."""

    @property
    def has_one_turn(self) -> bool:
        return type(self).play is Rollouts.play and not self.agent

    @property
    def most_sampled(self) -> int:
        """Tokens in an episode."""
        return self.max_new_tokens * (self.agent.max_turns if self.agent else 1)

    async def play(self, episode: Episode) -> None:
        await (self.agent.play(episode) if self.agent else episode.answer())

    @contextmanager
    def played(
        self,
        prompts: Sequence[Sample],
        seeds: Sequence[int],
        copies: int,
        options: Generation,
        venue: Venue,
        engine: Engine | None = None,
    ) -> Iterator[list[Episode]]:
        """Finished episodes, by prompt and copy, while their environments are open. None: the venue's model draws."""
        require(
            not (self.agent and options.json_schema),
            "generation.json_schema would bind every turn of an episode, and so bar its actions. Remove it, and "
            "reward the form with valid_json or json_f1.",
        )
        table = Table(None if self.has_one_turn else Patience(len(prompts) * copies))
        max_length = venue.max_length if self.agent else None
        episodes: list[Episode] = []
        for prompt, seed in zip(prompts, seeds, strict=True):
            for copy in range(copies):
                drawn_by = engine or table.engine(len(episodes))
                episodes.append(Episode(prompt, seed, copy, drawn_by, options, venue.encoder, max_length))
        with self.agent.playing() if self.agent else nullcontext():
            plays = [self._play_out(episode) for episode in episodes]
            table.play(plays, None if engine else venue.drawer(options, copies, not self.has_one_turn))
            yield episodes

    async def _play_out(self, episode: Episode) -> None:
        """An engine's failure is kept until all ranks can stop together."""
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

    def answers(
        self, prompts: Sequence[Sample], seeds: Sequence[int], options: Generation, venue: Venue
    ) -> list[Generated]:
        """For a prediction: the last turn of an episode for each prompt."""
        options = options.or_stop(self.stop)
        with self.played(prompts, seeds, options.answers, options, venue) as episodes:
            last = [self._with_transcript(episode.last_answer(), episode, False) for episode in episodes]
        firsts = range(0, len(last), options.answers)
        return [last[first]._replace(others=last[first + 1 : first + options.answers]) for first in firsts]

    def judge(
        self, prompts: Sequence[Sample], now: Moment, options: Generation
    ) -> tuple[list[Generated], dict[str, np.ndarray]]:
        """For an evaluation: one answer to each prompt, and its figures by name. NaN where one does not apply."""
        seeds = [seed_of(now.seed, prompt.number) for prompt in prompts]
        options = options.or_stop(self.stop)
        with self.played(prompts, seeds, 1, options, now.venue) as episodes:
            rewarded = self._rewarded(episodes, now)
        figures = {"reward": self.rewards.total(rewarded.values)} if self.rewards.each else {}
        for column, (name, reward) in enumerate(zip(self.rewards.names, self.rewards.each, strict=True)):
            figures[f"reward/{name}"] = rewarded.values[:, column]
            if not reward.is_built_in:
                figures[f"reward_failed/{name}"] = rewarded.failed[:, column].astype(float)
        for name in rewarded.causes.keys() - self._failed_in_validation:
            self._failed_in_validation.add(name)
            say(printable(f"{rewarded.causes[name]} It counts as None, and the scores have reward_failed/{name}."))
        counts = [episode.transcript.figures() for episode in episodes if self.agent]
        figures |= {name: np.array([of_one[name] for of_one in counts]) for name in (counts[0] if counts else ())}
        failure = next(filter(None, (episode.transcript.failure for episode in episodes)), None)
        if failure and "" not in self._failed_in_validation:
            self._failed_in_validation.add("")
            say(printable(f"{failure}. The scores have the share of such episodes, as ending/error or ending/timeout."))
        return [self._with_transcript(episode.last_answer(), episode, True) for episode in episodes], figures

    def _fresh(self, prompts: Sequence[Sample], keys: list[Key], now: Moment, thinking: bool) -> tuple[Groups, Rolled]:
        started = time.perf_counter()
        seeds = [seed_of(now.seed, now.step, key) for key in keys]
        options = Generation(self.max_new_tokens, self.temperature, thinking=thinking, stop=self.stop)
        if self.engine:
            self.engine.update(now.weights)
        with self.played(prompts, seeds, self.generations, options, now.venue, self.engine) as played:
            seconds = time.perf_counter() - started
            if self.engine:
                self._release(self.engine, now)
            rewarded = self._rewarded(played, now)
        episodes = [played[first : first + self.generations] for first in range(0, len(played), self.generations)]
        values = rewarded.values.reshape(len(prompts), self.generations, len(self.rewards.names))
        here = {
            key: Group([self._with_transcript(episode.result(), episode, now.shows) for episode in copies], rewards)
            for key, copies, rewards in zip(keys, episodes, values, strict=True)
        }
        ranks = now.from_every_rank((here, seconds, rewarded))
        everywhere = {key: group for of_rank, _, _ in ranks for key, group in of_rank.items()}
        rewarded = joined([of_rank for _, _, of_rank in ranks])
        self._note_failures(rewarded, everywhere)
        now.state.clear()
        if self.updates > 1:
            now.state |= groups.stored(everywhere, self.max_new_tokens)
        figures = {"sampling_seconds": max(of_rank for _, of_rank, _ in ranks)} | self.rewards.figures(rewarded)
        samples = [[episode.to_train() for episode in copies] for copies in episodes]
        return everywhere, Rolled(samples, figures, groups.shown(everywhere, self.rewards) if now.shows else [])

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

    def _with_transcript(self, answer: Generated, episode: Episode, with_pictures: bool) -> Generated:
        return answer._replace(transcript=episode.transcript.portable(with_pictures)) if self.agent else answer

    def _rewarded(self, episodes: Sequence[Episode], now: Moment) -> Rewarded:
        """No reward applies to an episode that its environment has broken off: that was not the model's doing."""
        answers = {}
        for place, episode in enumerate(episodes):
            where = now.where(episode.sample.number)
            transcript = episode.transcript
            if transcript.failure:
                transcript.failure = f"{where}: {transcript.failure}"
            answer = answer_to(episode.exchange, episode.result(), where)
            if episode.answers and transcript.ending != "error":
                answers[place] = replace(answer, episode=transcript)
        rewarded = self.rewards(list(answers.values()), Step(now.step, max(now.total_steps, 1)))
        return rewarded.among(len(episodes), list(answers))

    def _note_failures(self, rewarded: Rewarded, everywhere: Groups) -> None:
        """Of all ranks, so that they all stop together."""
        episodes = [answer.transcript for group in everywhere.values() for answer in group.answers if answer.transcript]
        warnings = self._failures.note(rewarded) + self._endings.note(episodes)
        if reason := self._endings.reason_to_stop(episodes) or self._failures.reason_to_stop(rewarded):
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

"""Group relative policy optimisation: samples that are rewarded above their group's mean become likelier."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vl_lightning.console import printable, say
from vl_lightning.data.row import Row
from vl_lightning.data.sample import Sample
from vl_lightning.errors import StopWithCheckpoint, require, require_choice
from vl_lightning.files import seed_of
from vl_lightning.metrics.predictions import answer_to
from vl_lightning.objectives import rollouts
from vl_lightning.objectives.base import Objective, Policy, Scored, Term, Terms
from vl_lightning.objectives.rollouts import Group, Groups, Key
from vl_lightning.options import Generation, require_positive
from vl_lightning.pack import IGNORE, Batch, Generated, StepTotals, upload
from vl_lightning.rewards import Judge
from vl_lightning.rewards.base import Reward, Step
from vl_lightning.rewards.rows import require_usable
from vl_lightning.rewards.weighted import Failures, Rewarded, Rewards, joined

_LARGEST_EXPONENT = 20.0


class _Trained(NamedTuple):
    """A sample that gets a training pass."""

    key: Key
    copy: int
    advantage: float
    weight: float
    """Of each of its tokens, before the step's divisor."""


class GRPO(Objective):
    """Samples answers to each prompt, rewards them, and learns from the differences.

    Args:
        rewards: Names of metrics, `format`, functions or their import paths, a `Judge`, or another trainer's reward
            in its wrapper, as in {from_trl: trl.rewards.accuracy_reward}.
        generations: Samples for each prompt.
        max_new_tokens: The longest sample.
        temperature: Of the sampling, and of the probabilities that train.
        beta: Adds this much KL divergence from the weights that the run started from.
        reward_weights: One for each reward. Null: 1 each.
        loss: The mean over the step's tokens (dapo), over each sample's (grpo), or over all that could be (dr_grpo).
        scale_rewards: Divide advantages by their group's deviation.
        drop_truncated: Leave samples that were cut off out of the loss. Their rewards still count in the group.
        updates: Optimizer steps on the same samples.
        clip: With several updates: how far the probability ratio may fall below 1 and still get a gradient.
        clip_high: Likewise above 1. Null: as `clip`.
        ratio: Take that ratio for each token, or as the geometric mean over a sample.
        reward_timeout: Seconds after which one call of a reward function counts as failed.
    """

    takes = "prompts"

    def __init__(
        self,
        rewards: list[str | dict | Callable[..., Any] | Reward | Judge],  # a bare dict, which the parser leaves alone
        generations: int = 8,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        beta: float = 0.0,
        reward_weights: list[float] | None = None,
        loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo",
        scale_rewards: bool = True,
        drop_truncated: bool = False,
        updates: int = 1,
        clip: float = 0.2,
        clip_high: float | None = None,
        ratio: Literal["token", "sequence"] = "token",
        *,
        reward_timeout: float = 120.0,
    ) -> None:
        require(generations >= 2, f"model.objective.generations is {generations}; a group needs at least 2 samples.")
        require_positive("model.objective", max_new_tokens=max_new_tokens, temperature=temperature, updates=updates)
        require_positive("model.objective", clip=clip, clip_high=clip_high, reward_timeout=reward_timeout)
        require(beta >= 0, f"model.objective.beta is {beta}; it must be 0 or more.")
        require_choice("model.objective.loss", loss, ("dapo", "grpo", "dr_grpo"))
        require_choice("model.objective.ratio", ratio, ("token", "sequence"))
        self.rewards = Rewards(rewards, reward_weights, reward_timeout)
        self.init_args["rewards"] = [reward.stored for reward in self.rewards.each]
        self.init_args.pop("reward_timeout", None)  # It may change when the run resumes.
        self._failures = Failures(self.rewards.names)
        self._failed_in_validation: set[str] = set()
        self.generations = generations
        self.max_new_tokens = max_new_tokens
        self.temperature = temperature
        self.beta = beta
        self.uses_reference = beta > 0
        self.kind = loss
        self.scale_rewards = scale_rewards
        self.drop_truncated = drop_truncated
        self.updates = updates
        self.bounds = (1 - clip, 1 + (clip_high or clip))
        self.ratio = ratio

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for reward in self.rewards.each for name in reward.columns)

    def variants(self, row: Row) -> list[Row]:
        require_usable(row, self.rewards.each)
        return [row]

    def sample(self, batches: list[Batch], seeds: list[list[int]], policy: Policy) -> list[list[list[Generated]]]:
        """By batch, by row of `batch.samples`, and by copy. Override it to take the samples from elsewhere."""
        return policy.sample(batches, Generation(self.max_new_tokens, self.temperature), self.generations, seeds)

    def prepare(self, batches: list[Batch], policy: Policy) -> None:
        if not policy.is_training:
            self._judge_answers(batches, policy)
            return
        keys = _keys(batches, policy)
        # A run that resumes on rows that are read otherwise has no samples to go on with.
        is_fresh = policy.step_in_epoch % self.updates == 0 or not policy.state
        groups = self._sampled(batches, keys, policy) if is_fresh else rollouts.restored(policy.state)
        policy.log({"loss": 0.0} | rollouts.figures(groups, self.rewards))

        trained, divisor = self._to_train(groups, policy.has_other_losses)
        samples = (sample for batch in batches for _, sample in batch.samples)
        prompts = dict(zip(chain.from_iterable(keys), samples, strict=True))
        by_prompt = [trained.get(key, []) for key in prompts]
        packed = [[(row.key[0], _continued(prompts[row.key], groups, row)) for row in rows] for rows in by_prompt]
        flat = list(chain.from_iterable(by_prompt))
        everywhere = sum(map(len, trained.values()))
        by_batch = [[flat[place] for place in places] for places in policy.repack(batches, packed)]
        if self.updates > 1 and is_fresh:
            _note_old_log_probs(batches, by_batch, groups, policy)
            policy.state |= rollouts.stored(groups, self.max_new_tokens)
        references = policy.log_probs(batches, reference=True) if self.beta else [None] * len(batches)
        for batch, rows, reference in zip(batches, by_batch, references, strict=True):
            device = batch.pack.input_ids.device
            batch.pack.extras = {
                "advantages": upload(np.array([row.advantage for row in rows], np.float32), device),
                "weights": upload(np.array([row.weight for row in rows], np.float32), device),
                "reference": reference,
                "divisor": divisor,
                "count": divisor / max(everywhere, 1),  # so that the log's mean is over the step's divisor too
            }
            if not is_fresh:
                old = [value for row in rows for value in groups[row.key].old_log_probs[row.copy]]
                batch.pack.extras["old"] = upload(np.array(old, np.float32), device)

    def loss(self, scored: Scored, step: StepTotals) -> Terms:
        pack = scored.pack
        extras = scored.pack.extras
        log_probs = scored.log_probs
        if "judged" in extras:
            return extras["judged"]
        lengths = [row.labels for row in pack.rows]

        def logged(values: Tensor) -> Term:
            return Term(scored.by_row(values.detach().float()), lengths, 1, weight=0.0)

        log_ratio = by_token = (log_probs - extras.get("old", log_probs.detach())).clamp(max=_LARGEST_EXPONENT)
        if self.ratio == "sequence":
            log_ratio = (scored.by_row(log_ratio) / scored.by_row(torch.ones_like(log_ratio)))[pack.label_rows]
        ratio = log_ratio.exp()
        advantages = extras["advantages"][pack.label_rows]
        free = ratio * advantages
        clipped = ratio.clamp(*self.bounds) * advantages
        losses = -torch.minimum(free, clipped)
        terms = {}
        if self.updates > 1:
            terms["clipped_share"] = logged(clipped < free)
        if self.beta:
            gap = (extras["reference"] - log_probs).clamp(max=_LARGEST_EXPONENT)
            # The ratio is 1 on fresh samples, but its gradient makes this that of the true divergence.
            divergence = (gap.exp() - gap - 1) * by_token.exp()
            losses = losses + self.beta * divergence
            terms["kl"] = logged(divergence)
        sums = scored.by_row(losses) * extras["weights"]
        return {"loss": Term(sums, [extras["count"]] * len(lengths), extras["divisor"])} | terms

    def _sampled(self, batches: list[Batch], keys: list[list[Key]], policy: Policy) -> Groups:
        """Those of all ranks."""
        started = time.perf_counter()
        seeds = [[seed_of(policy.seed, policy.step, key) for key in of_batch] for of_batch in keys]
        answers = list(chain.from_iterable(self.sample(batches, seeds, policy)))
        seconds = time.perf_counter() - started
        rewarded = self._rewarded(batches, answers, policy)
        by_row = rewarded.values.reshape(len(answers), self.generations, len(self.rewards.names))
        drawn = zip(chain.from_iterable(keys), map(Group, answers, by_row), strict=True)
        ranks = policy.from_every_rank((dict(drawn), seconds, rewarded))
        self._note_failures(joined([rewarded for _, _, rewarded in ranks]), policy)
        groups = dict(sorted(item for found, _, _ in ranks for item in found.items()))
        policy.log({"sampling_seconds": max(seconds for _, seconds, _ in ranks)})
        policy.show(rollouts.shown(groups, self.rewards))
        return groups

    def _rewarded(self, batches: list[Batch], answers: Sequence[Sequence[Generated]], policy: Policy) -> Rewarded:
        """`answers` has those of each row of the batches."""
        rows = [(policy.where(number), sample.exchange) for batch in batches for number, sample in batch.samples]
        asked = [
            answer_to(exchange, answer, where)
            for (where, exchange), group in zip(rows, answers, strict=True)
            for answer in group
            if exchange
        ]
        return self.rewards(asked, Step(policy.step, max(policy.total_steps, 1)))

    def _note_failures(self, rewarded: Rewarded, policy: Policy) -> None:
        """Of all ranks, so that they all stop together."""
        policy.log(self.rewards.figures(rewarded))
        warnings = self._failures.note(rewarded)
        if reason := self._failures.reason_to_stop(rewarded):
            raise StopWithCheckpoint(reason)
        for warning in warnings:
            say(printable(warning))

    def _to_train(self, groups: Groups, has_other_losses: bool) -> tuple[dict[Key, list[_Trained]], float]:
        """The samples that add to the gradient, and the step's divisor, in which the others count too."""
        trained: dict[Key, list[_Trained]] = {}
        tokens = 0
        for key, group in groups.items():
            trained[key] = []
            advantages = rollouts.advantages(self.rewards.total(group.rewards), self.scale_rewards)
            for copy, (answer, advantage) in enumerate(zip(group.answers, advantages.tolist(), strict=True)):
                counts = not (self.drop_truncated and answer.truncated)
                tokens += len(answer.ids) if counts else 0
                if counts and (advantage or self.beta) or has_other_losses and copy == 0:
                    weight = counts / (len(answer.ids) if self.kind == "grpo" else 1)
                    trained[key].append(_Trained(key, copy, advantage, weight))
        samples = len(groups) * self.generations
        return trained, {"dapo": tokens, "grpo": samples, "dr_grpo": samples * self.max_new_tokens}[self.kind]

    def _judge_answers(self, batches: list[Batch], policy: Policy) -> None:
        """In validation, the rewards of the answers that `model.generation` has given."""
        rewarded = self._rewarded(batches, [[answer] for batch in batches for answer in batch.answers or []], policy)
        figures = {"reward": self.rewards.total(rewarded.values)}
        for column, (name, reward) in enumerate(zip(self.rewards.names, self.rewards.each, strict=True)):
            figures[f"reward/{name}"] = rewarded.values[:, column]
            if not reward.is_built_in:
                figures[f"reward_failed/{name}"] = rewarded.failed[:, column].astype(float)
        for name in rewarded.causes.keys() - self._failed_in_validation:
            self._failed_in_validation.add(name)
            say(printable(f"{rewarded.causes[name]} It counts as None, and the scores have reward_failed/{name}."))
        start = 0
        for batch in batches:
            places = [start + row.place for row in batch.pack.rows]
            start += len(batch.samples)
            device = batch.pack.input_ids.device
            batch.pack.extras["judged"] = {
                name: Term(
                    upload(np.nan_to_num(values[places]), device), list(~np.isnan(values[places])), 1, weight=0.0
                )
                for name, values in figures.items()
            }


def _keys(batches: list[Batch], policy: Policy) -> list[list[Key]]:
    """Of this rank's rows, by batch. A row with a weight above 1 can come twice in a step, on any ranks."""
    by_batch = [[number for number, _ in batch.samples] for batch in batches]
    earlier_ranks = policy.from_every_rank(list(chain.from_iterable(by_batch)))[: policy.rank]
    seen = Counter(chain.from_iterable(earlier_ranks))

    def key(number: int) -> Key:
        seen[number] += 1
        return number, seen[number] - 1

    return [[key(number) for number in numbers] for numbers in by_batch]


def _continued(prompt: Sample, groups: Groups, trained: _Trained) -> Sample:
    """The sampled ids themselves are trained on: their text might be tokenised otherwise."""
    ids = np.array(groups[trained.key].answers[trained.copy].ids, np.int64)
    input_ids = np.append(prompt.input_ids, ids)
    labels = np.append(np.full(len(prompt.input_ids), IGNORE), ids)
    targets = prompt.targets if trained.copy == 0 else {}
    return replace(prompt, input_ids=input_ids, labels=labels, targets=targets, variant=trained.copy, exchange=None)


def _note_old_log_probs(batches: list[Batch], by_batch: list[list[_Trained]], groups: Groups, policy: Policy) -> None:
    found = {}
    for batch, rows, values in zip(batches, by_batch, policy.log_probs(batches), strict=True):
        for row, log_probs in zip(rows, values.cpu().split([row.labels for row in batch.pack.rows]), strict=True):
            found[row.key, row.copy] = log_probs.tolist()
    for rank in policy.from_every_rank(found):
        for (key, copy), old in rank.items():
            groups[key].old_log_probs[copy] = old

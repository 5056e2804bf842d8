"""Group relative policy optimisation: samples that are rewarded above their group's mean become likelier."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from vl_lightning.configured import configured
from vl_lightning.data.row import Row
from vl_lightning.data.sample import Sample
from vl_lightning.errors import require, require_choice
from vl_lightning.objectives.base import Objective, Policy, Scored, Term, Terms
from vl_lightning.options import require_positive
from vl_lightning.pack import Batch, Pack, PackedRow, StepTotals, upload
from vl_lightning.rewards import Judge
from vl_lightning.rewards.base import Reward
from vl_lightning.rewards.rows import require_usable
from vl_lightning.rewards.weighted import Rewards
from vl_lightning.rollouts import Engine, EngineError, Rollouts
from vl_lightning.rollouts.agent import USUAL_TIMEOUT, USUAL_TURNS, Agent
from vl_lightning.rollouts.environment import EnvironmentReward, GivenEnvironment

_LARGEST_EXPONENT = 20.0
_FREE_TO_CHANGE = ("reward_timeout", "call_timeout", "engine", "importance_cap", "max_sampler_gap")  # on a resume
_SAMPLED = "sampled_log_probs"
_KEPT = {"old_log_probs": "old", "engine_gaps": "engine_gaps"}
"""The names in a checkpoint, and in a pack's extras, of what the later updates on the same samples need."""


class GRPO(Objective):
    """Samples answers to each prompt, rewards them, and learns from the differences.

    Args:
        rewards: Names of metrics, `format`, functions or their import paths, a `Judge`, or another trainer's reward
            in its wrapper, as in {from_trl: trl.rewards.accuracy_reward}.
        generations: Samples for each prompt.
        max_new_tokens: The longest sample; with an environment or tools, the longest turn.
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
        stop: A sample ends with the first of these texts. Rewards see what comes before it.
        reward_timeout: Seconds after which one call of a reward function counts as failed.
        engine: What draws the samples. Null: the model that trains.
        importance_cap: With an engine, each token counts by its probability in training over that in the engine, up
            to this.
        max_sampler_gap: With an engine, stop at the first step if its log-probabilities differ by more, on average.
        environment: An `Environment` class or one written for TRL, or its import path. Its reward joins the others.
        tools: Functions that the model may call, their import paths, or zoom.
        max_turns: With an environment or tools: the most turns of the model in an episode.
        call_timeout: Seconds after which one call of the environment or a tool ends its episode.
    """

    takes = "prompts"
    rollouts: Rollouts
    rollouts_class = Rollouts

    def __init__(
        self,
        # Bare dicts, which the parser leaves alone.
        rewards: list[str | dict | Callable[..., Any] | Reward | Judge] | None = None,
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
        stop: list[str] | None = None,
        reward_timeout: float = 120.0,
        engine: Engine | None = None,
        importance_cap: float = 2.0,
        max_sampler_gap: float = 0.2,
        environment: GivenEnvironment | None = None,
        tools: list[str | dict | Callable[..., Any]] | None = None,
        max_turns: int = USUAL_TURNS,
        call_timeout: float = USUAL_TIMEOUT,
    ) -> None:
        require(generations >= 2, f"model.objective.generations is {generations}; a group needs at least 2 samples.")
        require_positive("model.objective", max_new_tokens=max_new_tokens, temperature=temperature, updates=updates)
        require_positive("model.objective", clip=clip, clip_high=clip_high, reward_timeout=reward_timeout)
        require_positive("model.objective", max_sampler_gap=max_sampler_gap, call_timeout=call_timeout)
        require(importance_cap >= 1, f"model.objective.importance_cap is {importance_cap}; it must be 1 or more.")
        require(beta >= 0, f"model.objective.beta is {beta}; it must be 0 or more.")
        require_choice("model.objective.loss", loss, ("dapo", "grpo", "dr_grpo"))
        require_choice("model.objective.ratio", ratio, ("token", "sequence"))
        are_texts = isinstance(stop, list | tuple) and all(isinstance(text, str) and text for text in stop)
        require(stop is None or are_texts, 'model.objective.stop must be a list of texts, such as ["</answer>"].')
        agent = Agent(environment, tools or [], max_turns, call_timeout) if environment is not None or tools else None
        require(
            agent or (max_turns, call_timeout) == (USUAL_TURNS, USUAL_TIMEOUT),
            "model.objective.max_turns and call_timeout need an `environment` or `tools`.",
        )
        environments = agent.environments if agent else None
        self.rewards = Rewards([] if rewards is None else rewards, reward_weights, reward_timeout)
        if rewards:
            self.init_args["rewards"] = [reward.stored for reward in self.rewards.each]
        if environments and environments.gives_reward:
            self.rewards = Rewards(
                [*self.rewards.each, EnvironmentReward()], [*self.rewards.weights, 1], reward_timeout
            )
        require(
            self.rewards.each,
            "model.objective.rewards must be a list, such as [exact_match, my_module.short], unless an environment "
            "gives a reward.",
        )
        if agent and tools:
            self.init_args["tools"] = agent.stored_tools
        if environments:
            self.init_args["environment"] = environments.stored
        for name in _FREE_TO_CHANGE:
            self.init_args.pop(name, None)
        engine = engine and configured(Engine, engine, "model.objective.engine")
        grading = (updates, scale_rewards, drop_truncated)
        self.rollouts = self.rollouts_class(
            self.rewards, generations, max_new_tokens, temperature, *grading, engine, list(stop or ()), agent
        )
        of_rewards = [name for reward in self.rewards.each for name in reward.columns]
        self.columns = (*of_rewards, *(environments.columns if environments else ()))
        self._environments = environments
        self.needs_question = not environments
        self.beta = beta
        self.uses_reference = beta > 0
        self.kind = loss
        self.bounds = (1 - clip, 1 + (clip_high or clip))
        self.ratio = ratio
        self.importance_cap = importance_cap
        self.max_sampler_gap = max_sampler_gap

    def variants(self, row: Row) -> list[Row]:
        require_usable(row, self.rewards.each)
        if self.rollouts.agent:
            row = self.rollouts.agent.with_tools(row)
        if self._environments:  # its rows may all have one prompt
            read = row.columns(self._environments.columns) or row.columns(sorted(map(str, row.fields)))
            row = replace(row, situation=repr(read))
        return [row]

    def learns_from(self, sample: Sample) -> bool:
        is_only_compared = self.rollouts.owes_comparison and self.rollouts.is_flat
        return bool(sample.values["advantage"] or self.beta or is_only_compared)

    def prepare(self, batches: list[Batch], policy: Policy) -> None:
        if "old_log_probs" in policy.state:
            for name in _KEPT.keys() & policy.state.keys():
                _restore(name, batches, policy)
        elif self.rollouts.updates > 1 or self.rollouts.owes_comparison:
            self._look_at_fresh_samples(batches, policy)
        if self.beta:
            for batch, log_probs in zip(batches, policy.log_probs(batches, reference=True), strict=True):
                batch.pack.extras["reference"] = log_probs

    def _look_at_fresh_samples(self, batches: list[Batch], policy: Policy) -> None:
        """With the weights that drew them."""
        old = {place: found for place, found in enumerate(policy.log_probs(batches)) if batches[place].pack.rows}
        extras = {place: batches[place].pack.extras for place in old if self._has_engine_figures(batches[place].pack)}
        gaps = {place: old[place] - of_pack[_SAMPLED] for place, of_pack in extras.items()}
        if self.rollouts.owes_comparison and any(policy.from_every_rank(bool(old))):
            self._require_small_gap(list(gaps.values()), policy)
            self.rollouts.owes_comparison = False
        if self.rollouts.updates > 1:
            _keep("old_log_probs", old, batches, policy)
        if self.rollouts.updates > 1 and self.rollouts.engine:
            _keep("engine_gaps", gaps, batches, policy)

    def _has_engine_figures(self, pack: Pack) -> bool:
        return self.rollouts.engine is not None and _SAMPLED in pack.extras

    def _require_small_gap(self, gaps: list[Tensor], policy: Policy) -> None:
        ranks = policy.from_every_rank([(float(of_pack.abs().sum()), len(of_pack)) for of_pack in gaps])
        total = sum(of_pack for of_rank in ranks for of_pack, _ in of_rank)
        tokens = sum(count for of_rank in ranks for _, count in of_rank)
        if tokens and not total / tokens <= self.max_sampler_gap:
            raise EngineError(
                f"The engine's log-probabilities differ from training's by {total / tokens:.3g} for each token, and "
                f"model.objective.max_sampler_gap is {self.max_sampler_gap:g}. It samples from another model: check "
                "that it serves the run's base, in the same revision and quantization. If it does, raise that limit."
            )

    def loss(self, scored: Scored, step: StepTotals) -> Terms:
        pack = scored.pack
        log_probs = scored.log_probs
        lengths = [row.labels for row in pack.rows]
        row_lengths = scored.by_row(torch.ones_like(log_probs)).clamp(min=1)  # (rows,)

        def logged(values: Tensor) -> Term:
            return Term(scored.by_row(values.detach().float()), lengths, 1, weight=0.0)

        by_token = (log_probs - pack.extras.get("old", log_probs.detach())).clamp(max=_LARGEST_EXPONENT)
        log_ratio = by_token
        if self.ratio == "sequence":
            log_ratio = (scored.by_row(by_token) / row_lengths)[pack.label_rows]
        ratio = log_ratio.exp()
        advantages = scored.values("advantage")[pack.label_rows]
        free = ratio * advantages
        clipped = ratio.clamp(*self.bounds) * advantages
        losses = -torch.minimum(free, clipped)
        terms = {}
        gaps = pack.extras.get("engine_gaps")
        if _SAMPLED in pack.extras:
            fresh_gaps = log_probs.detach() - scored.values(_SAMPLED)
            terms["sampler_gap"] = logged(fresh_gaps.abs())
            gaps = fresh_gaps if self.rollouts.engine else None
        if gaps is not None:  # truncated importance sampling: the samples are the engine's, and not quite ours
            losses = losses * gaps.exp().clamp(max=self.importance_cap)
            terms["capped_share"] = logged(gaps.exp() > self.importance_cap)
        if self.rollouts.updates > 1:
            terms["clipped_share"] = logged(clipped < free)
        if self.beta:
            gap = (pack.extras["reference"] - log_probs).clamp(max=_LARGEST_EXPONENT)
            # The ratio is 1 on fresh samples, but its gradient makes this that of the true divergence.
            divergence = (gap.exp() - gap - 1) * by_token.exp()
            losses = losses + self.beta * divergence
            terms["kl"] = logged(divergence)
        sums = scored.by_row(losses) / row_lengths if self.kind == "grpo" else scored.by_row(losses)
        divisors = {"dapo": step.labels, "grpo": step.rows, "dr_grpo": step.rows * self.rollouts.most_sampled}
        divisor = divisors[self.kind]
        share = divisor / max(step.rows - step.idle, 1)  # so that the log's mean is over the step's divisor too
        return {"loss": Term(sums, [share] * len(lengths), divisor)} | terms


def _cells(row: PackedRow) -> tuple[int, int, slice]:
    """Of its labels, in a table of (groups, copies, tokens)."""
    return int(row.values["group"]), row.variant, slice(row.labels)


def _keep(name: str, by_batch: dict[int, Tensor], batches: list[Batch], policy: Policy) -> None:
    """A value for each label, for the later updates. The samples of the next rows clear them."""
    found = []
    for place, values in by_batch.items():
        rows = batches[place].pack.rows
        by_row = values.cpu().split([row.labels for row in rows])
        found += [(_cells(row), of_row.tolist()) for row, of_row in zip(rows, by_row, strict=True)]
    table = torch.zeros(policy.state["ids"].shape)
    for of_rank in policy.from_every_rank(found):
        for cells, of_row in of_rank:
            table[cells] = torch.tensor(of_row)
    policy.state[name] = table


def _restore(name: str, batches: list[Batch], policy: Policy) -> None:
    for pack in (batch.pack for batch in batches if batch.pack.rows):
        values = torch.cat([policy.state[name][_cells(row)] for row in pack.rows])
        pack.extras[_KEPT[name]] = upload(values, pack.input_ids.device)

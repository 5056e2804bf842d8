"""Tries rewards and metrics on the data's own answers, so that a broken one shows before the weights load."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from vl_lightning.data.dataset import Dataset
from vl_lightning.data.encoding import ChatSource
from vl_lightning.errors import RowError, UserError
from vl_lightning.metrics import Answer, Scorer
from vl_lightning.metrics.text import json_in
from vl_lightning.rewards import probes
from vl_lightning.rewards.base import JudgeReward, Reward
from vl_lightning.rewards.functions import FunctionReward
from vl_lightning.rewards.weighted import Rewards, joined
from vl_lightning.rollouts import Rollouts
from vl_lightning.training.references import encoder_of, own_answer, rewritten, spread, spread_numbers, wrong_units

_ROWS_AT_ONCE = 64
_ROWS_TO_PROBE = 128
_ROWS_TO_JUDGE = 8


@dataclass
class Findings:
    lines: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def score_references(rollouts: Rollouts, dataset: Dataset, most: int) -> None:
    """Refuses a reward that lacks a column, or fails on all of a few rows."""
    _require_columns(rollouts.rewards, dataset)
    rewards = _of_answers_alone(rollouts)
    if fault := wrong_units(_built_in_names(rewards), dataset, spread_numbers(dataset, most)):
        raise UserError(fault)
    _require_some_value(rewards, spread(dataset, most))


def try_judges(scorer: Scorer, dataset: Dataset) -> None:
    """Refuses a metric whose judge grades none of a few rows, as the first validation may be hours away."""
    judges = [JudgeReward(judge) for judge in scorer.judges.values()]
    if judges:
        _require_some_value(Rewards(judges), spread(dataset, _ROWS_TO_JUDGE))


def _require_some_value(rewards: Rewards, rows: list[Answer]) -> None:
    rewarded = rewards(rows)
    for name, failed in zip(rewards.names, rewarded.failed.T, strict=True):
        if len(failed) and failed.all():
            raise UserError(rewarded.causes[name])


def check_rewards(rollouts: Rollouts, dataset: Dataset) -> Findings:
    _require_columns(rollouts.rewards, dataset)
    rewards = _of_answers_alone(rollouts)
    findings = Findings()
    if not rewards.each:
        return findings
    rows = spread(dataset, _ROWS_TO_PROBE)
    applies = _score_all(rewards, dataset, findings)
    if applies is not None and not applies.all() and len(rewards.each) == len(rollouts.rewards.each):
        number = int(np.argmin(applies))
        findings.faults.append(
            f"No reward applies to {np.count_nonzero(~applies):,} row(s), such as {dataset.where(number)}"
            f"{_reference_of(own_answer(dataset, number))}. They teach nothing."
        )
    units = wrong_units(_built_in_names(rewards), dataset, range(len(dataset)))
    findings.faults += filter(None, [units, probes.leak_in(rows)])
    if not findings.faults:
        _probe(rewards, rows, dataset, rollouts.max_new_tokens, findings)
    return findings


def check_metrics(scorer: Scorer, dataset: Dataset) -> Findings:
    """A metric may apply to a part of the rows only, as where sources are mixed."""
    findings = Findings()
    rows = spread(dataset, _ROWS_TO_PROBE)
    for name in scorer.built_ins if rows else ():
        metric = Scorer([name])
        every_row = (own_answer(dataset, number) for number in range(len(dataset)))
        if not any(map(metric.row_scores, rows)) and not any(map(metric.row_scores, every_row)):
            findings.faults.append(_applies_to_no_row(f"The metric {name}", rows[0]))
    if rows and (fault := wrong_units(scorer.built_ins, dataset, range(len(dataset)))):
        findings.faults.append(fault)
    if scorer.judges and rows:
        judges = Rewards([JudgeReward(judge) for judge in scorer.judges.values()])
        findings.faults += judges(rows[:1]).causes.values()
        if not findings.faults:
            _probe(judges, rows, dataset, 1, findings)
    return findings


def _of_answers_alone(rollouts: Rollouts) -> Rewards:
    """Those that can grade a reference. In an agent's run, one that takes any argument may read the episode."""
    rewards = rollouts.rewards
    places = []
    for place, reward in enumerate(rewards.each):
        is_plain = (
            not isinstance(reward, FunctionReward) or type(reward) is FunctionReward and not reward.parameters.takes_all
        )
        if not reward.reads_episodes and (is_plain or not rollouts.agent):
            places.append(place)
    return Rewards([rewards.each[place] for place in places], list(rewards.weights[places]), rewards.timeout)


def _score_all(rewards: Rewards, dataset: Dataset, findings: Findings) -> np.ndarray | None:
    """Gives every row its own reference. Returns for each whether a reward applies, where that is known."""
    free = [reward for reward in rewards.each if not reward.costs]
    values = np.full((len(dataset), len(rewards.each)), np.nan)
    causes = {}
    if free:
        together = Rewards(free, timeout=rewards.timeout)
        parts = []
        for start in range(0, len(dataset), _ROWS_AT_ONCE):
            numbers = range(len(dataset))[start : start + _ROWS_AT_ONCE]
            parts.append(together([own_answer(dataset, number) for number in numbers]))
            if causes := parts[-1].causes:
                break
        scored = joined(parts).values
        values[: len(scored), [not reward.costs for reward in rewards.each]] = scored
    for reward in rewards.each:
        causes |= Rewards([reward])([own_answer(dataset, 0)]).causes if reward.costs else {}
    if causes:
        findings.faults += causes.values()
        return None
    findings.lines.append("Rewards of the rows' own references:")
    for name, reward, column in zip(rewards.names, rewards.each, values.T, strict=True):
        if reward.costs:
            continue
        if np.isnan(column).all():
            findings.faults.append(_applies_to_no_row(f"The reward {name}", own_answer(dataset, 0)))
            continue
        lowest = f"lowest {np.nanmin(column):.3g} at {dataset.where(int(np.nanargmin(column)))}"
        count = np.count_nonzero(~np.isnan(column))
        findings.lines.append(f"  {name}: mean {np.nanmean(column):.3g} on {count:,} of {len(column):,} rows, {lowest}")
    # A reward of the form applies to every row, and would hide those whose reference no reward can read.
    telling = [not (reward.is_built_in and not reward.compares) for reward in rewards.each]
    if len(free) < len(rewards.each) or not any(telling):
        return None
    return ~np.isnan(values[:, telling]).all(axis=1)


def _probe(rewards: Rewards, rows: list[Answer], dataset: Dataset, longest: int, findings: Findings) -> None:
    rows = [row for row in rows if row.references]
    if not rows:
        return
    rewrite = partial(rewritten, encoder_of(dataset))
    findings.lines.append("Means for a right answer, for another row's, and for an empty one:")
    for name, reward, weight in zip(rewards.names, rewards.each, rewards.weights, strict=True):
        chosen = rows[:: -(-len(rows) // _ROWS_TO_JUDGE)] if reward.costs else rows
        tried = probes.trial(reward, rewards.timeout, chosen, rewrite, longest)
        means = (_mean(values) for values in (tried.right, tried.wrong, tried.empty))
        findings.lines.append("  {}: right {}, wrong {}, empty {}".format(name, *means))
        if fault := probes.fault_in(name, reward, weight, tried):
            findings.faults.append(fault)


def _built_in_names(rewards: Rewards) -> list[str]:
    return [reward.name for reward in rewards.each if reward.is_built_in]


def _mean(values: np.ndarray) -> str:
    return "None" if np.isnan(values).all() else f"{np.nanmean(values):.3g}"


def _applies_to_no_row(subject: str, example: Answer) -> str:
    return (
        f"{subject} applies to no row, such as {example.where}{_reference_of(example)}. Check their form, or remove it."
    )


def _reference_of(row: Answer) -> str:
    if not row.references:
        return ", which has no reference"
    kind = "the object " if isinstance(json_in(row.references[0]), dict) else ""
    return f", whose reference is {kind}{row.references[0][:60]!r}"


def _require_columns(rewards: Rewards, dataset: Dataset) -> None:
    missing: dict[str, Reward] = {name: reward for reward in rewards.each for name in reward.required}
    seen: dict[str, None] = {}
    for source in (file.source for file in dataset.files):
        for number in range(len(source)):
            if not missing or not isinstance(source, ChatSource):
                break
            with suppress(RowError):
                present = [str(key) for key, value in source.table.record(number).items() if value is not None]
                seen |= dict.fromkeys(present[: 30 - len(seen)])
                missing = {name: reward for name, reward in missing.items() if name not in present}
    for name, reward in missing.items():
        remedy = reward.advice(None) or "Add it to the rows, or give the argument a default."
        raise UserError(
            f"The reward {reward.name} needs the column `{name}`, which no row has. The rows have: {', '.join(seen)}. "
            + remedy
        )

"""One step's samples on all ranks, with their rewards and advantages."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vl_lightning.pack import Generated
from vl_lightning.rewards.weighted import Rewards

Key = tuple[int, int]
"""A row's number, and how often it has come in this step before."""


@dataclass
class Group:
    """One prompt's samples."""

    answers: list[Generated]
    rewards: np.ndarray
    """(samples, rewards), with NaN where one does not apply."""


Groups = dict[Key, Group]


def advantages(totals: np.ndarray, scaled: bool) -> np.ndarray:
    """A sample to which no reward applies stays out of the mean, and gets 0."""
    known = totals[~np.isnan(totals)]
    if len(known) < 2 or known.min() == known.max():
        return np.zeros(len(totals))
    return np.nan_to_num(totals - known.mean()) / (known.std(ddof=1) + 1e-4 if scaled else 1)


def figures(groups: Groups, rewards: Rewards) -> dict[str, float]:
    if not groups:
        return {}
    values = np.stack([group.rewards for group in groups.values()])  # (groups, samples, rewards)
    totals = rewards.total(values)
    answers = [answer for group in groups.values() for answer in group.answers]
    by_name = {"reward": totals} | {f"reward/{name}": values[..., place] for place, name in enumerate(rewards.names)}
    tokens = sum(len(answer.ids) for answer in answers)
    means = {name: float(np.nanmean(found)) for name, found in by_name.items() if not np.isnan(found).all()}
    if any(answer.entropies for answer in answers):
        means["entropy"] = sum(sum(answer.entropies) for answer in answers) / tokens
    episodes = [answer.transcript.figures() for answer in answers if answer.transcript]
    for name in episodes[0] if episodes else ():
        means[name] = float(np.mean([of_episode[name] for of_episode in episodes]))
    if rewards.each:
        means["flat_groups"] = float(np.mean([not advantages(group, False).any() for group in totals]))
    return means | {
        "truncated_share": float(np.mean([answer.truncated for answer in answers])),
        "length": tokens / len(answers),
    }


def shown(groups: Groups, rewards: Rewards) -> list[dict[str, Any]]:
    """For the report. But for the episodes, these are JSON values."""
    entries = []
    for (number, _), group in groups.items():
        samples = []
        for answer, values, total in zip(group.answers, group.rewards, rewards.total(group.rewards), strict=True):
            parts = {
                name: value for name, value in zip(rewards.names, values.tolist(), strict=True) if not math.isnan(value)
            }
            reward = float(total) if parts else None
            sample = {"text": answer.text, "truncated": answer.truncated, "reward": reward, "rewards": parts}
            samples.append(sample | {"episode": answer.transcript})
        entries.append({"number": number, "samples": samples})
    return entries


def stored(groups: Groups, longest: int) -> dict[str, Tensor]:
    """For a checkpoint between two updates on the same samples."""
    shape = (len(groups), max((len(group.answers) for group in groups.values()), default=0))
    ids = torch.full((*shape, longest), -1)
    facts = torch.zeros(*shape, 2, dtype=torch.float64)
    for place, group in enumerate(groups.values()):
        for sample, answer in enumerate(group.answers):
            ids[place, sample, : len(answer.ids)] = torch.tensor(answer.ids)
            facts[place, sample, 0] = answer.truncated
            facts[place, sample, 1] = sum(answer.entropies)
    rewards = torch.tensor(np.array([group.rewards for group in groups.values()]))
    return {"keys": torch.tensor(list(groups)), "ids": ids, "facts": facts, "rewards": rewards}


def restored(state: dict[str, Tensor]) -> Groups:
    """Without the answers' texts, and with only the sum of each one's entropies."""
    groups = {}
    for place, key in enumerate(state["keys"].tolist()):
        answers = []
        for ids, (truncated, entropy) in zip(state["ids"][place], state["facts"][place].tolist(), strict=True):
            answers.append(
                Generated("", bool(truncated), ids[ids >= 0].tolist(), entropies=[entropy] if entropy else [])
            )
        groups[tuple(key)] = Group(answers, state["rewards"][place].numpy())
    return groups

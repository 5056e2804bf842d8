"""Each training row's loss over all its passes, and how much doubt that casts on its label."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vl_lightning.training.row_scores import PackResult

_PREFIX = "row_losses."
_RECENT = f"{_PREFIX}recent."
_PEERS = 32


class Evidence(NamedTuple):
    """What one term says of a row's label in one pass."""

    term: str
    length: int
    """What the term counts of the row: its labelled tokens, or 1."""
    worst: float


@dataclass
class Pass:
    number: int
    loss: float
    evidence: list[Evidence]


def passes_in(packs: Sequence[PackResult]) -> list[Pass]:
    """Of the rows whose labels a term judges. Waits for the device once."""
    judged = []
    figures = []
    for pack in packs:
        for name, term in pack.terms.items():
            if term.weight and term.worst is not None:
                judged.append((pack, name, term))
                figures.append(torch.stack([term.sums.float(), term.worst.detach().float()], dim=1))  # (rows, 2)
    values = iter(torch.cat(figures).tolist() if figures else [])
    passes: dict[tuple[int, int], Pass] = {}
    for pack, name, term in judged:
        for row, count in zip(pack.rows, term.counts, strict=True):
            total, worst = next(values)
            if count and math.isfinite(total):
                found = passes.setdefault((id(pack), row.place), Pass(row.number, 0.0, []))
                found.loss += term.weight * total / count
                found.evidence.append(Evidence(name, int(count), worst))
    return list(passes.values())


class RowLosses:
    """A mean would hide one wrong field in a long answer, so a row is judged by its worst token.

    That is worse by chance in a long answer, in a hard source, and early in training. So it is held against the
    row's peers: the latest rows of its source whose length is within the same power of two.
    """

    def __init__(self, fingerprint: str = "") -> None:
        self.fingerprint = fingerprint
        """Of the rows that its numbers stand for."""
        self._passes = np.zeros(0, np.int32)
        self._losses = np.zeros(0, np.float32)
        self._doubts = np.zeros(0, np.float32)
        """By row; both are sums over its passes."""
        self._recent: dict[str, list[tuple[int, float]]] = {}
        """By kind of peer: the number and worst loss of the latest rows."""

    def __len__(self) -> int:
        """How many rows have had a pass."""
        return int(np.count_nonzero(self._passes))

    def add(self, passes: Sequence[Pass], sources: np.ndarray) -> None:
        """Those of one step, from all ranks in any order. `sources` has an entry for each row of the data."""
        if not passes:
            return
        if not len(self._passes):
            self._passes = np.zeros(len(sources), np.int32)
            self._losses = np.zeros(len(sources), np.float32)
            self._doubts = np.zeros(len(sources), np.float32)
        passes = sorted(passes, key=lambda item: (item.number, item.loss))
        by_kind = defaultdict(list)
        for item in passes:
            for evidence in item.evidence:
                by_kind[_kind(evidence, sources[item.number])].append((item.number, evidence.worst))
        for kind, latest in by_kind.items():
            self._recent[kind] = (self._recent.get(kind, []) + latest)[-max(_PEERS, len(latest)) :]
        usual = {kind: self._usual(kind) for kind in by_kind}
        for item in passes:
            source = sources[item.number]
            self._passes[item.number] += 1
            self._losses[item.number] += item.loss
            self._doubts[item.number] += max(_doubt(one.worst, usual[_kind(one, source)]) for one in item.evidence)

    def ranked(self, most: int) -> list[tuple[int, dict[str, float]]]:
        """The most suspect rows first, each with its number and its figures."""
        seen = np.flatnonzero(self._passes)
        doubts = self._doubts[seen] / self._passes[seen]
        losses = self._losses[seen] / self._passes[seen]
        ranked = []
        for place in np.lexsort((-losses, -doubts))[:most]:
            passes = int(self._passes[seen[place]])
            figures = {"doubt": _short(doubts[place]), "loss": _short(losses[place]), "passes": passes}
            ranked.append((int(seen[place]), figures))
        return ranked

    def state_dict(self) -> dict[str, Tensor]:
        if not len(self._passes):
            return {}
        sums = {"passes": self._passes, "losses": self._losses, "doubts": self._doubts}
        state = {_PREFIX + name: torch.tensor(values) for name, values in sums.items()}
        return state | {_RECENT + kind: torch.tensor(rows, dtype=torch.float64) for kind, rows in self._recent.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """A state without them leaves every row with no pass."""
        if f"{_PREFIX}passes" not in state:
            return
        self._passes = state[f"{_PREFIX}passes"].numpy().copy()
        self._losses = state[f"{_PREFIX}losses"].numpy().copy()
        self._doubts = state[f"{_PREFIX}doubts"].numpy().copy()
        self._recent = {
            name.removeprefix(_RECENT): [(int(number), worst) for number, worst in rows.tolist()]
            for name, rows in state.items()
            if name.startswith(_RECENT)
        }

    def _usual(self, kind: str) -> float:
        """A row that is alone with its length is held against those of any length."""
        peers = self._recent[kind]
        if len({number for number, _ in peers}) == 1:
            any_length = kind.rpartition(":")[0]
            kinds = [other for other in self._recent if other.rpartition(":")[0] == any_length]
            peers = [peer for other in kinds for peer in self._recent[other]]
        return median_low(worst for _, worst in peers)


def _kind(evidence: Evidence, source: int) -> str:
    return f"{evidence.term}:{source}:{evidence.length.bit_length()}"


def _doubt(worst: float, usual: float) -> float:
    """The 1 keeps a small loss from standing out among peers that have next to none."""
    return max(0.0, worst - usual) / (1 + abs(usual))


def _short(value: float) -> float:
    return float(f"{value:.6g}")

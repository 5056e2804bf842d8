"""Which rows form each optimizer step: a pure function of the data, the seed and the batch size."""

from dataclasses import dataclass

import numpy as np


@dataclass
class StepPlan:
    """Every array has one entry for each row."""

    types: np.ndarray
    weights: np.ndarray
    media_keys: np.ndarray
    """Equal for rows about the same media; 0 for none."""
    global_batch_size: int
    shuffle: bool = True
    seed: int = 0
    group_by_type: bool = False
    media_group_size: int = 1
    repeats: int = 1
    """Each step's rows come this many times in a row."""

    def __post_init__(self) -> None:
        # Weights apply to each type apart, so that every epoch has the same number of steps.
        self._strata = [
            (kind, np.flatnonzero(members), weight)
            for kind in np.unique(self.types)
            for weight in np.unique(self.weights)
            if (members := (self.types == kind) & (self.weights == weight)).any()
        ]
        counts: dict[int, int] = {}
        for kind, rows, weight in self._strata:
            pool = kind if self.group_by_type else 0
            counts[pool] = counts.get(pool, 0) + _count(rows, weight)
        self.steps_per_epoch = self.repeats * sum(-(-count // self.global_batch_size) for count in counts.values())

    def steps(self, epoch: int) -> list[np.ndarray]:
        random = np.random.default_rng([self.seed, epoch])
        rows = self._rows(epoch)
        if self.shuffle:
            rows = random.permutation(rows)
        pools = [rows[self.types[rows] == kind] for kind in np.unique(self.types)] if self.group_by_type else [rows]
        steps = []
        for pool in pools:
            if self.media_group_size > 1:
                pool = self._grouped(pool, random)
            steps += np.split(pool, range(self.global_batch_size, len(pool), self.global_batch_size))
        if self.group_by_type:
            order = random.permutation(len(steps)) if self.shuffle else np.argsort([step[0] for step in steps])
            steps = [steps[place] for place in order]
        return [step for step in steps for _ in range(self.repeats)]

    def _rows(self, epoch: int) -> np.ndarray:
        """Each row as often as its weight says. A fraction is a window that moves on with each epoch."""
        parts = []
        for number, (_, rows, weight) in enumerate(self._strata):
            repeats, extra = divmod(_count(rows, weight), len(rows))
            parts += [rows] * repeats
            if extra:
                order = np.random.default_rng([self.seed, number, 1]).permutation(rows)
                parts.append(order[(epoch * extra + np.arange(extra)) % len(rows)])
        return np.sort(np.concatenate(parts))

    def _grouped(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Reorders rows into runs of up to `media_group_size` that are about the same media."""
        keys = self.media_keys[rows]
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        media = np.where(keys == 0, np.arange(len(rows)), firsts[inverse])  # named by place: keys depend on paths
        order = np.argsort(media, kind="stable")
        within = np.arange(len(rows)) - np.searchsorted(media[order], media[order])
        runs = np.cumsum(within % self.media_group_size == 0) - 1
        if self.shuffle:
            order = order[np.argsort(random.permutation(runs[-1] + 1)[runs], kind="stable")]
        return rows[order]


def _count(rows: np.ndarray, weight: float) -> int:
    return max(1, round(len(rows) * weight))

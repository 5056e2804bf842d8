"""Which rows form each optimizer step: a pure function of the data, the seed and the batch size."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vl_lightning.data.mapped import blocks, in_blocks


@dataclass(frozen=True, eq=False)
class Steps:
    """Each step's row numbers. A list of arrays would take more memory than the numbers do."""

    rows: np.ndarray
    spans: np.ndarray
    """(steps, 2): where each starts and stops in `rows`."""

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, steps: slice) -> "Steps":
        return Steps(self.rows, self.spans[steps])

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.rows[start:stop] for start, stop in self.spans)


@dataclass(frozen=True)
class _Stratum:
    """The rows of one type and weight. Weights apply to each apart, so that every epoch has as many steps."""

    kind: int | str
    weight: float
    size: int

    @property
    def taken(self) -> int:
        """In an epoch."""
        return max(1, round(self.size * self.weight))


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
        sizes: Counter[tuple[int | str, float]] = Counter()
        for types, weights in zip(in_blocks(self.types), in_blocks(self.weights), strict=True):
            for kind in np.unique(types).tolist():
                found, counts = np.unique(weights[types == kind], return_counts=True)
                sizes.update({(kind, weight): count for weight, count in zip(found, counts.tolist(), strict=True)})
        self._strata = [_Stratum(kind, weight, size) for (kind, weight), size in sorted(sizes.items())]
        self._pools: Counter[int | str] = Counter()
        """How many rows an epoch has of each type, or of all."""
        for stratum in self._strata:
            self._pools[stratum.kind if self.group_by_type else 0] += stratum.taken
        self.steps_per_epoch = self.repeats * sum(-(-count // self.global_batch_size) for count in self._pools.values())

    def steps(self, epoch: int) -> Steps:
        random = np.random.default_rng([self.seed, epoch])
        rows = self._rows(epoch)
        if self.shuffle:
            random.shuffle(rows)
        if self.group_by_type:
            types = self.types[rows]
            rows = np.concatenate([rows[types == kind] for kind in self._pools])
        spans_of_pools = []
        stop = 0
        for count in self._pools.values():
            start = stop
            stop += count
            if self.media_group_size > 1:
                rows[start:stop] = self._grouped(rows[start:stop], random)
            firsts = np.arange(start, stop, self.global_batch_size)
            spans_of_pools.append(np.column_stack([firsts, np.minimum(firsts + self.global_batch_size, stop)]))
        spans = np.concatenate(spans_of_pools)
        if self.group_by_type:
            spans = spans[random.permutation(len(spans)) if self.shuffle else np.argsort(rows[spans[:, 0]])]
        return Steps(rows, np.repeat(spans, self.repeats, axis=0))

    def _rows(self, epoch: int) -> np.ndarray:
        """Each row as often as its weight says. A fraction is a window that moves on with each epoch."""
        parts = []
        for number, stratum in enumerate(self._strata):
            rows = np.concatenate([self._members(stratum, block) for block in blocks(len(self.types))])
            repeats, extra = divmod(stratum.taken, len(rows))
            parts += [rows] * repeats
            if extra:
                order = np.random.default_rng([self.seed, number, 1]).permutation(rows)
                parts.append(np.roll(order, -(epoch * extra % len(rows)))[:extra])
        taken = np.concatenate(parts)
        taken.sort()
        return taken

    def _members(self, stratum: _Stratum, block: slice) -> np.ndarray:
        is_member = (self.types[block] == stratum.kind) & (self.weights[block] == stratum.weight)
        return (block.start + np.flatnonzero(is_member)).astype(np.int32 if len(self.types) < 2**31 else np.int64)

    def _grouped(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Reorders rows into runs of up to `media_group_size` that are about the same media."""
        keys = self.media_keys[rows]
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        media = np.where(keys == 0, np.arange(len(rows)), firsts[inverse])  # named by their first places
        order = np.argsort(media, kind="stable")
        within = np.arange(len(rows)) - np.searchsorted(media[order], media[order])
        runs = np.cumsum(within % self.media_group_size == 0) - 1
        if self.shuffle:
            order = order[np.argsort(random.permutation(runs[-1] + 1)[runs], kind="stable")]
        return rows[order]

"""Divides each step's rows into packs of about equal cost. This never changes what a step computes."""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import Sampler

from vl_lightning.batching.plan import StepPlan
from vl_lightning.data.mapped import blocks
from vl_lightning.data.scanning import COLUMNS
from vl_lightning.errors import require
from vl_lightning.pack import StepTotals

_ROWS_TO_SCAN = 5_000_000


class PackRows(list[int]):
    """The row numbers of one pack, and the totals of the step that it belongs to."""

    step: StepTotals
    epoch: int = 0


class Splitter:
    """Rows with the same prefix stay in one pack while that fits and no rank is idle.

    The first pays for the prefix, and each further one for the share `prefix_cost` of it.
    """

    def __init__(
        self, columns: np.ndarray, max_tokens: int, world_size: int, share_prefixes: bool, prefix_cost: float = 0.0
    ) -> None:
        self.columns = np.asarray(columns)
        self.max_tokens = max_tokens
        self.world_size = world_size
        self.share = share_prefixes
        self.prefix_cost = prefix_cost

    def split(self, rows: np.ndarray, count: int) -> list[tuple[int, list[int]]]:
        """`count` packs as (tokens, rows), heaviest first; some may be empty."""
        units = self._units(rows)
        while len(units) < self.world_size and (divisible := [unit for unit in units if len(unit[1]) > 1]):
            units.remove(heaviest := max(divisible))
            units += self._units(np.array(heaviest[1][::2])) + self._units(np.array(heaviest[1][1::2]))
        packs: list[tuple[int, int, list[int]]] = [(0, place, []) for place in range(count)]
        for tokens, members in sorted(units, reverse=True):
            load, place, held = packs[0]
            heapq.heapreplace(packs, (load + tokens, place, held + members))
        return sorted(((load, held) for load, _, held in packs), reverse=True)

    def fewest_packs(self, rows: np.ndarray, padded: bool = False) -> int:
        """For each rank. `padded`: every row of a pack takes as much as its longest."""
        lengths = self.columns["tokens"]
        tokens = sum(min(tokens, self.max_tokens) for tokens, _ in self._units(rows))
        count = max(1, -(-tokens // (self.max_tokens * self.world_size)))
        while True:
            packs = self.split(rows, count * self.world_size)
            if padded:
                packs = [(len(held) * int(lengths[held].max()), held) for _, held in packs if held]
            if self.fits(packs):
                return count
            count += 1 + count // 8

    def fits(self, packs: list[tuple[int, list[int]]]) -> bool:
        return all(tokens <= self.max_tokens or len(rows) == 1 for tokens, rows in packs)

    def totals(self, rows: np.ndarray, heads: int) -> StepTotals:
        targets = self.columns["targets"][rows]
        with_target = [int(np.count_nonzero(targets & np.uint64(1 << head))) for head in range(heads)]
        sequences = len(rows) + int(self.columns["others"][rows].sum())
        labels = int(self.columns["labels"][rows].sum() + self.columns["other_labels"][rows].sum())
        return StepTotals(sequences, labels, with_target, groups=len(rows))

    def _units(self, rows: np.ndarray) -> list[tuple[int, list[int]]]:
        units: list[tuple[int, list[int]]] = []
        open_units: dict[int, int] = {}
        facts = self.columns[["tokens", "prefix_tokens", "prefix_key"]][rows].tolist()
        for row, (tokens, prefix, key) in zip(rows.tolist(), facts, strict=True):
            place = open_units.get(key) if self.share and key else None
            added = tokens - int(prefix * (1 - self.prefix_cost))
            if place is not None and units[place][0] + added <= self.max_tokens:
                units[place] = (units[place][0] + added, [*units[place][1], row])
            else:
                open_units[key] = len(units)
                units.append((tokens, [row]))
        return units


class GroupBatchSampler(Sampler[list[int]]):
    """Yields this rank's packs, `accumulation` of them for each optimizer step. A pack may be empty.

    Args:
        rows: The index's table of rows, as `VLDataModule.planned_rows` gives it.
        global_batch_size: Rows in a step, over all ranks.
        types: Each row's data type.
        weights: How often each row comes in an epoch.
        group_by_type: Whether each step holds rows of one type.
        prefix_cost: The share of a shared prefix that counts again for each further row.
        heads: How many task heads the table has targets for.
        repeats: How many steps in a row have the same rows.
    """

    def __init__(
        self,
        rows: np.ndarray,
        global_batch_size: int,
        *,
        types: Sequence[int | str] | np.ndarray | None = None,
        weights: Sequence[float] | np.ndarray | None = None,
        shuffle: bool = True,
        seed: int = 0,
        group_by_type: bool = False,
        media_group_size: int = 1,
        max_pack_tokens: int = 8192,
        share_prefixes: bool = True,
        prefix_cost: float = 0.0,
        rank: int = 0,
        world_size: int = 1,
        accumulation: int = 1,
        heads: int = 0,
        repeats: int = 1,
    ) -> None:
        columns = np.asarray(rows)
        require(columns.dtype == COLUMNS, "The sampler takes a table of rows, as from data.planned_rows('train').")
        require(len(columns) and global_batch_size > 0, "The sampler needs rows, and a global_batch_size above 0.")
        require(
            all(values is None or len(values) == len(columns) for values in (types, weights)),
            "The sampler's types and weights need one entry for each row.",
        )
        require(0 <= rank < world_size and accumulation > 0, "The sampler needs a rank below world_size, and a pack.")
        self.plan = StepPlan(
            np.broadcast_to(0, len(columns)) if types is None else np.asarray(types),
            np.broadcast_to(1.0, len(columns)) if weights is None else np.asarray(weights),
            columns["media_key"],
            global_batch_size,
            shuffle,
            seed,
            group_by_type,
            media_group_size,
            repeats,
        )
        self.splitter = Splitter(columns, max_pack_tokens, world_size, share_prefixes, prefix_cost)
        self.rank = rank
        self.world_size = world_size
        self.accumulation = accumulation
        self.heads = heads
        self._worst_step: Splitter | None = None
        self.set_epoch(0)

    def set_epoch(self, epoch: int, first_step: int = 0) -> None:
        self.epoch = epoch
        self.first_step = first_step

    def __len__(self) -> int:
        return self.plan.steps_per_epoch * self.accumulation

    def __iter__(self) -> Iterator[list[int]]:
        for rows in self.plan.steps(self.epoch)[self.first_step :]:
            packs = self._split(rows)
            # Neighbours in this order weigh about the same, so ranks wait little for each other.
            for pack in _packs_of_rank(packs, self.splitter.totals(rows, self.heads), self.rank, self.world_size):
                pack.epoch = self.epoch
                yield pack

    def fit_accumulation(self, epochs: float) -> None:
        """Raises `accumulation` until the packs of every step of these epochs fit."""
        tokens = self.splitter.columns["tokens"]
        if epochs > max(1, _ROWS_TO_SCAN // len(tokens)) or epochs > 10_000:
            # Too many steps to go through: size for the worst one that could come.
            size = self.plan.global_batch_size
            repeats = int(np.ceil(self.plan.weights.max()))
            longest = np.repeat(_largest(tokens, size), repeats)[:size]
            self._worst_step = Splitter(
                self.splitter.columns[longest], self.splitter.max_tokens, self.world_size, False
            )
            self._fit(self._worst_step, np.arange(len(longest)))
            return
        for epoch in range(int(epochs)):
            for rows in self.plan.steps(epoch):
                self._fit(self.splitter, rows)

    def _split(self, rows: np.ndarray) -> list[tuple[int, list[int]]]:
        count = self.world_size * self.accumulation
        packs = self.splitter.split(rows, count)
        if self._worst_step is None or self.splitter.fits(packs):
            return packs
        # A greedy split of shorter rows can come out worse. In the places of the worst step's rows they always fit.
        by_length = rows[np.argsort(-self.splitter.columns["tokens"][rows])].tolist()
        worst = self._worst_step.split(np.arange(len(self._worst_step.columns)), count)
        return [(tokens, [by_length[place] for place in places if place < len(rows)]) for tokens, places in worst]

    def _fit(self, splitter: Splitter, rows: np.ndarray) -> None:
        if splitter.columns["tokens"][rows].sum() > splitter.max_tokens:
            while not splitter.fits(splitter.split(rows, self.world_size * self.accumulation)):
                self.accumulation += 1


def evaluation_steps(
    splitter: Splitter, size: int, rank: int, padded: bool, heads: int = 0, spread: int = 1
) -> list[list[PackRows]]:
    """Every row once, `size` in a step, in as many packs on every rank.

    `padded`: for generating so. A row may come to be `spread` over so many packs.
    """
    world_size = splitter.world_size
    if padded:
        splitter = Splitter(splitter.columns, splitter.max_tokens, world_size, share_prefixes=False)
    steps = []
    for start in range(0, len(splitter.columns), size):
        rows = np.arange(start, min(start + size, len(splitter.columns)))
        packs = splitter.split(rows, splitter.fewest_packs(rows, padded) * spread * world_size)
        steps.append(list(_packs_of_rank(packs, splitter.totals(rows, heads), rank, world_size)))
    return steps


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of so many, the largest first."""
    candidates = np.concatenate([block.start + np.argsort(-values[block])[:count] for block in blocks(len(values))])
    return candidates[np.argsort(-values[candidates])[:count]]


def _packs_of_rank(
    packs: list[tuple[int, list[int]]], step: StepTotals, rank: int, world_size: int
) -> Iterator[PackRows]:
    for _, rows in packs[rank::world_size]:
        pack = PackRows(sorted(rows))
        pack.step = step
        yield pack

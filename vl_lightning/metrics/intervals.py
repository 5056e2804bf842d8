"""How far a score would move with other images: 95% intervals, by resampling.

Rows about one image tend to be right or wrong together, so it is their groups that are drawn, and not the rows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import stdtrit

_DRAWS = 1000
_CELLS_AT_ONCE = 1 << 22
_PORTIONS = 10
_FEWEST_TO_DIFFER = 6  # five coins fall alike more often than one time in twenty

Ratios = Mapping[str, tuple[float, float]]
"""By score: what a row adds to its numerator and its denominator."""


class Interval(NamedTuple):
    low: float
    high: float


class Difference(NamedTuple):
    value: float
    interval: Interval
    is_clear: bool
    """It is larger than the noise."""


def column(name: str, kind: str) -> str:
    """Where the logs keep a score's `low`, `high` or `unread`: val/anls has val_low/anls."""
    split, _, rest = name.partition("/")
    return f"{split}_{kind}/{rest}"


def resampled(rows: Sequence[Ratios], groups: Sequence[int]) -> dict[str, np.ndarray]:
    """Each score in each of many draws of the groups; NaN where a draw has no row for it. Nothing for one group."""
    names = {name: place for place, name in enumerate(dict.fromkeys(name for row in rows for name in row))}
    kinds, group_of = np.unique(groups, return_inverse=True)
    if len(kinds) < 2 or not names:
        return {}
    cells = [(names[name], group) for row, group in zip(rows, group_of, strict=True) for name in row]
    ratios = np.array([ratio for row in rows for ratio in row.values()], float)
    places = tuple(np.transpose(cells))
    totals, counts = (csr_array((side, places), (len(names), len(kinds))) for side in ratios.T)  # (scores, groups)
    random = np.random.default_rng(0)
    at_once = max(1, _CELLS_AT_ONCE // len(kinds))
    draws = []
    for start in range(0, _DRAWS, at_once):
        picks = random.integers(len(kinds), size=(min(at_once, _DRAWS - start), len(kinds)))
        times = np.stack([np.bincount(pick, minlength=len(kinds)) for pick in picks], axis=1)  # (groups, draws)
        with np.errstate(all="ignore"):
            draws.append(totals @ times / (counts @ times))
    return dict(zip(names, np.hstack(draws), strict=True))


def interval_of(draws: np.ndarray) -> Interval | None:
    finite = draws[np.isfinite(draws)]
    return Interval(*np.quantile(finite, [0.025, 0.975]).tolist()) if len(finite) else None


def by_portions(
    compute: Callable[[np.ndarray], Mapping[str, float]], scores: Mapping[str, float], groups: Sequence[int]
) -> dict[str, Interval]:
    """For scores that are no sum over rows, and may be slow: from their spread over a few portions of the groups.

    `compute` takes the places of a portion's rows.
    """
    kinds, group_of = np.unique(groups, return_inverse=True)
    count = min(_PORTIONS, len(kinds))
    if count < 2 or not scores:
        return {}
    portion_of = np.random.default_rng(0).permutation(len(kinds))[group_of] % count
    portions = [compute(np.flatnonzero(portion_of == portion)) for portion in range(count)]
    intervals = {}
    for name, score in scores.items():
        values = [portion[name] for portion in portions if name in portion]
        if len(values) > 1:
            reach = float(stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(len(values)))
            intervals[name] = Interval(score - reach, score + reach)
    return intervals


def paired_difference(
    first: Sequence[tuple[float, float]], second: Sequence[tuple[float, float]], groups: Sequence[int]
) -> Difference | None:
    """The first score less the second, from the ratios of the same rows. Each draw is the same for both."""
    pairs = list(zip(first, second, strict=True))
    draws = resampled([{"first": ours, "second": theirs} for ours, theirs in pairs], groups)
    interval = interval_of(draws["first"] - draws["second"]) if draws else None
    if interval is None:
        return None
    differing = {group for group, (ours, theirs) in zip(groups, pairs, strict=True) if ours != theirs}
    is_clear = len(differing) >= _FEWEST_TO_DIFFER and not interval.low <= 0 <= interval.high
    return Difference(ratio_of(first) - ratio_of(second), interval, is_clear)


def unpaired_difference(value: float, first: Interval, second: Interval) -> Difference:
    """From the two scores' own intervals. It needs a larger difference than the paired test does."""
    reach = float(np.hypot(first.high - first.low, second.high - second.low)) / 2
    return Difference(value, Interval(value - reach, value + reach), 0 < reach < abs(value))


def ratio_of(ratios: Sequence[tuple[float, float]]) -> float:
    count = sum(count for _, count in ratios)
    return sum(total for total, _ in ratios) / count if count else float("nan")

"""The geometry of the line charts. The template turns it into SVG."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import fmean

from vl_lightning.metrics.direction import counts_in_episodes, is_of_one_part
from vl_lightning.report.records import Curve

WIDTH = 360
HEIGHT = 190
LEFT = 46
RIGHT = 344
TOP = 10
BOTTOM = 166
MAX_POINTS = 150
MAX_DOTS = 30
_LARGEST = 1e100  # Anything beyond has diverged, and could overflow the arithmetic of an axis.

_NOT_DRAWN = ("test/", "test_", "val_low/", "val_high/")
_TITLES = {
    "train/grad_norm": "Gradient norm",
    "train/tokens_per_s": "Tokens per second",
    "train/data_wait": "Wait for data (s)",
    "train/peak_memory_gb": "Peak memory (GB)",
    "train/router_loss": "Router loss",
    "train/flat_groups": "Share of groups with equal rewards",
    "train/truncated_share": "Share of samples that were cut off",
    "train/length": "Tokens in a sample",
    "train/entropy": "Entropy of a sampled token",
    "train/sampling_seconds": "Sampling (s)",
}


@dataclass(frozen=True)
class Line:
    name: str
    points: list[tuple[float, float]]
    dotted: bool
    band: list[tuple[float, float]]
    """Where a point is the mean of several steps: the outline of their range, so that no spike is hidden."""
    colour: int


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, float]]
    """(position, value)"""
    y_ticks: list[tuple[float, float]]


def charts(curves: dict[str, Curve]) -> list[Chart]:
    """Losses first, then scores, then the run's health. Test scores are one point each and get no chart."""
    groups: dict[tuple[int, str], dict[str, Curve]] = defaultdict(dict)
    for name, curve in _drawable(curves).items():
        groups[_group(name, curves)][name] = curve
    last_step = max((max(curve) for curve in curves.values()), default=0)
    return [_chart(title, groups[rank, title], last_step) for rank, title in sorted(groups, key=lambda key: key[0])]


def overlaid(runs: dict[str, dict[str, Curve]]) -> list[Chart]:
    """A chart for each column, with a line for each run. A run has the same colour in all."""
    columns: dict[str, dict[str, Curve]] = defaultdict(dict)
    for label, curves in runs.items():
        for name, curve in _drawable(curves).items():
            columns[name][label] = curve
    last_step = max((max(curve) for by_run in columns.values() for curve in by_run.values()), default=0)
    names = sorted(columns, key=lambda name: _group(name, columns))
    drawn = [_chart(name, columns[name], last_step) for name in names]
    colours = {label: place for place, label in enumerate(runs)}
    return [replace(chart, lines=[replace(line, colour=colours[line.name]) for line in chart.lines]) for chart in drawn]


def _drawable(curves: dict[str, Curve]) -> dict[str, Curve]:
    names = [
        name for name in curves if name != "epoch" and not name.startswith(_NOT_DRAWN) and not is_of_one_part(name)
    ]
    finite = {name: {step: value for step, value in curves[name].items() if abs(value) < _LARGEST} for name in names}
    never = {name for name, curve in finite.items() if counts_in_episodes(name) and not any(curve.values())}
    return {name: curve for name, curve in finite.items() if curve and name not in never}


def _group(name: str, columns: Iterable[str]) -> tuple[int, str]:
    match name.split("/"):
        case ["train", "source", *_]:
            return 1, "Loss by source"
        case ["train" | "val", head, "loss"] if f"train/{head}/loss" in columns:
            return 1, f"Loss of {head}"
        case ["train" | "val", *_, "loss"]:
            return 0, "Loss"
        case ["train" | "val", "reward", *_]:
            return -1, "Reward"
        case ["train" | "val", "reward_failed" | "reward_retried", *_]:
            return 4, "Share of rewards that failed or were retried"
        case ["train" | "val" as split, *_, "ending", _]:
            return 2, f"Share of each ending, in {'training' if split == 'train' else 'validation'}"
        case ["val_unread", *_]:
            return 3, "Share of answers that could not be read"
        case ["train", metric] if f"val/{metric}" in columns:
            return 2, metric
        case ["val", *_, metric] | ["train", "token_accuracy" as metric]:
            return 2, metric
        case ["lr", *_]:
            return 3, "Learning rate"
    return 4, _TITLES.get(name, name)


def _chart(title: str, curves: dict[str, Curve], last_step: int) -> Chart:
    values = [value for curve in curves.values() for value in curve.values()]
    low = min(values)
    high = max(values)
    if high - low <= abs(high) / 100:  # The ticks of so narrow a range would all read the same.
        low = min(low, 0)
        high = max(high, 0)
    if high - low < 1 / _LARGEST:
        low = 0
        high = 1
    y_gap = _round_gap(high - low)
    x_gap = max(1, round(_round_gap(max(last_step, 1))))
    y_values = [count * y_gap for count in range(math.floor(low / y_gap), math.ceil(high / y_gap - 1e-9) + 1)]
    x = _scale(0, max(last_step, 1), LEFT, RIGHT)
    y = _scale(y_values[0], y_values[-1], BOTTOM, TOP)
    lines: list[Line] = []
    for name, curve in sorted(curves.items()):  # train before val, so that each has the same colour in every chart
        steps = list(curve)
        size = math.ceil(len(curve) / MAX_POINTS)
        runs = [steps[start : start + size] for start in range(0, len(steps), size)]
        columns = [(x(fmean(run)), [curve[step] for step in run]) for run in runs]
        band = [(at, y(max(run))) for at, run in columns] + [(at, y(min(run))) for at, run in reversed(columns)]
        points = [(at, y(fmean(run))) for at, run in columns]
        lines.append(Line(name, points, len(points) <= MAX_DOTS, band if size > 1 else [], len(lines)))
    x_ticks: list[tuple[float, float]] = [(x(step), step) for step in range(0, last_step + 1, x_gap)]
    return Chart(title, lines, x_ticks, [(y(value), value) for value in y_values])


def _round_gap(extent: float) -> float:
    """1, 2 or 5 times a power of ten, for at most about five ticks."""
    power = 10.0 ** math.floor(math.log10(extent / 5))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= extent / 5)


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)

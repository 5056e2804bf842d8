"""The report's section on confidence: accuracy against the share kept, and thresholds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vl_lightning.metrics.confidence.calibration import LEAST_ROWS, Calibration
from vl_lightning.metrics.confidence.quality import WANTED_ACCURACIES, Kept, Quality
from vl_lightning.report.charts import BOTTOM, LEFT, RIGHT, TOP, Chart, Line


@dataclass(frozen=True)
class Panel:
    """Of one kind of claim."""

    kind: str
    quality: Quality
    is_calibrated: bool
    is_of_training: bool
    chart: Chart
    thresholds: dict[float, Kept | None]
    """By wanted accuracy."""
    least_rows: int = LEAST_ROWS


def panels(description: Mapping[str, Any]) -> list[Panel]:
    """From the description of the run's result."""
    found = []
    for calibration in map(Calibration.from_stored, description.get("calibration", {}).values()):
        for kind, quality in calibration.qualities.items():
            thresholds = {wanted: quality.for_accuracy(wanted) for wanted in WANTED_ACCURACIES}
            is_calibrated = kind in calibration.curves
            chart = _chart(kind, quality.kept)
            found.append(Panel(kind, quality, is_calibrated, calibration.is_of_training, chart, thresholds))
    return found


def _chart(kind: str, kept: list[Kept]) -> Chart:
    """In percent. The lower bound of a few claims says little, so it does not stretch the axis."""
    lowest = 100 * min(kept[-1].at_least, *(item.accuracy for item in kept))
    gap = next(gap for gap in (1, 2, 5, 10, 20) if 100 - lowest <= 5 * gap)
    low = min(gap * math.floor(lowest / gap), 100 - gap)

    def x(percent: float) -> float:
        return round(LEFT + percent / 100 * (RIGHT - LEFT), 1)

    def y(percent: float) -> float:
        return round(BOTTOM + (percent - low) / (100 - low) * (TOP - BOTTOM), 1)

    accuracies = [(x(100 * item.share), y(100 * item.accuracy)) for item in kept]
    bounds = [(x(100 * item.share), y(100 * item.at_least)) for item in kept if 100 * item.at_least >= low]
    lines = [Line("accuracy", accuracies, True, [], 0), Line("lower end of its 95% interval", bounds, False, [], 7)]
    x_ticks: list[tuple[float, float]] = [(x(percent), percent) for percent in range(0, 101, 20)]
    y_ticks: list[tuple[float, float]] = [(y(percent), percent) for percent in range(low, 101, gap)]
    return Chart(f"Accuracy (%) against the share of {kind} kept (%)", lines, x_ticks, y_ticks)

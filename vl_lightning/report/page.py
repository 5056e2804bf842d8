"""Filling the template."""

import json
import math
from pathlib import Path
from statistics import median
from typing import Any

import jinja2

from vl_lightning.errors import UserError
from vl_lightning.report import charts
from vl_lightning.report.confidence import panels
from vl_lightning.report.records import Curve, RunRecords
from vl_lightning.report.scores import scores
from vl_lightning.run_folder import RunFolder

_HEADLINES = {
    "Last training reward": "train/reward",
    "Last validation reward": "val/reward",
    "Last training loss": "train/loss",
    "Last validation loss": "val/loss",
}


def write_report(run: Path) -> Path:
    """Writes run/report.html from whatever the run has written so far."""
    folder = RunFolder(run)
    target = folder.report
    folder.claim([target])
    try:
        page = _render(RunRecords(folder))
        folder.record.write_text(target, page)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error}. Check the folder's permissions and free space.") from error
    return target


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vl_lightning.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": _number, "tick": _tick, "percent": _percent, "plain": _plain}
    environment.globals["frame"] = charts
    return environment.get_template(name)


def _render(run: RunRecords) -> str:
    context = {
        "run": run,
        "name": run.path.resolve().name,
        "headline": _headline(run.curves),
        "diverged": _diverged(run.curves),
        "scores": scores(run.curves, run.lower_is_better),
        "charts": charts.charts(run.curves),
        "confidence": panels(run.description),
    }
    try:
        return template("report.html.jinja").render(context)
    except (jinja2.UndefinedError, TypeError, ValueError, ArithmeticError) as error:
        raise UserError(
            f"data.json, evaluations.jsonl or a gallery in {run.path} is not as a run writes it ({error}). "
            "Delete it to get a report without it."
        ) from error


def _headline(curves: dict[str, Curve]) -> dict[str, float]:
    figures: dict[str, float] = {"Steps": max(max(curve) for curve in curves.values())} if curves else {}
    for label, name in _HEADLINES.items():
        if name in curves:
            figures[label] = curves[name][max(curves[name])]
    if "train/tokens_per_s" in curves:
        figures["Median tokens per second"] = median(curves["train/tokens_per_s"].values())
    if "train/peak_memory_gb" in curves:
        figures["Peak memory (GB)"] = max(curves["train/peak_memory_gb"].values())
    return figures


def _diverged(curves: dict[str, Curve]) -> dict[str, list[int]]:
    """The steps at which a column is NaN or infinite, which its chart cannot show."""
    bad = {name: [step for step, value in curve.items() if not math.isfinite(value)] for name, curve in curves.items()}
    return {name: steps for name, steps in bad.items() if steps}


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "–"
    if isinstance(value, int) or 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    if 20 <= abs(value) < 1000:
        return f"{value:.1f}"
    return f"{value:.3f}" if value == 0 or 0.001 <= abs(value) < 20 else f"{value:.2e}"


def _tick(value: float, axis: list[tuple[float, float]]) -> str:
    """All ticks of an axis take the notation of its largest."""
    largest = max(abs(other) for _, other in axis)
    if value == 0:
        return "0"
    for size, suffix in [(1e6, "M"), (1e3, "k")]:
        if size <= largest < size * 1000:
            return f"{value / size:.4g}{suffix}"
    if 0.001 < largest < 1000:
        return f"{value:.4g}"
    digits, exponent = f"{value:.2e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


def _percent(fraction: float) -> str:
    """A model may put a box or a span anywhere; it is drawn up to the edge."""
    return f"{min(1.0, max(0.0, fraction)) * 100:.2f}%"


def _plain(value: Any) -> str:
    """A head's prediction or target, with short numbers."""
    if isinstance(value, str):
        return value
    return json.dumps(
        json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.4g}")), ensure_ascii=False
    )

"""Several runs on one page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from vl_lightning.errors import UserError, require
from vl_lightning.metrics.direction import lower_is_better
from vl_lightning.record import Record
from vl_lightning.report import charts
from vl_lightning.report.page import template
from vl_lightning.report.ranking import Runs, open_runs, standings, titled_curves
from vl_lightning.report.settings import differing_settings
from vl_lightning.run_folder import claim

_MOST_ROWS = 40
_NO_METRICS = ("loss", "token_accuracy", "margin", "_reward", "_log_prob")


def write_comparison(paths: Sequence[Path], target: Path) -> Path:
    require(not target.is_dir(), f"{target} is a folder. Give another --out.")
    claim([target], [], "--out")
    runs = open_runs(paths)
    try:
        curves = {
            label: {title: curve for title, (_, curve) in titled.items()}
            for label, titled in titled_curves(runs).items()
        }
        context = {
            "runs": runs,
            "standings": standings(runs),
            "charts": charts.overlaid(curves),
            "settings": differing_settings(runs),
            "splits": {"test": _disagreements(runs, "test"), "validation": _disagreements(runs, "val")},
        }
        page = template("comparison.html.jinja").render(context)
    except (jinja2.UndefinedError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"A file of these runs is not as a run writes it ({error!r}). Report each alone.") from error
    Record(target.parent).write_text(target, page)
    return target


def _disagreements(runs: Runs, split: str) -> dict[str, Any] | None:
    """The rows that all these runs were asked, and on which their first common metric differs."""
    by_run = {label: lines for label, run in runs.items() if (lines := run.scored_lines(split))}
    if len(by_run) < 2:
        return None
    first, *others = by_run.values()
    rows = [[lines[key] for lines in by_run.values()] for key in first if all(key in lines for lines in others)]
    names = [name for answers in rows[:50] for name in answers[0]["scores"] if not name.endswith(_NO_METRICS)]
    metric = next((name for name in names if all(name in line["scores"] for line in rows[0])), None)
    scored = [answers for answers in rows if all(metric in line["scores"] for line in answers)]
    sign = -1 if metric and lower_is_better(metric, {}) else 1
    differing = []
    for answers in scored:
        values = [sign * line["scores"][metric] for line in answers]
        if max(values) > min(values):
            is_best = [value == max(values) for value in values]
            differing.append({"answers": answers, "is_best": is_best, "gap": max(values) - min(values)})
    wins = [sum(row["is_best"][place] for row in differing) for place in range(len(by_run))]
    shown = sorted(differing, key=lambda row: -row["gap"])[:_MOST_ROWS]
    facts = {"labels": list(by_run), "metric": metric, "common": len(rows), "count": len(differing)}
    return facts | {"wins": wins, "rows": shown}

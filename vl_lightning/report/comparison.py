"""Several runs on one page."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from vl_lightning.errors import UserError, require
from vl_lightning.files import atomic_file, read_json
from vl_lightning.metrics.direction import lower_is_better
from vl_lightning.report import charts
from vl_lightning.report.page import template
from vl_lightning.report.records import RunRecords, json_lines
from vl_lightning.run_folder import DESCRIPTION, RunFolder

_MOST_ROWS = 40
_OURS = re.compile(r'(?s)<!DOCTYPE html>.*<p class="muted">vl_lightning comparison')
_NO_MATTER = ("trainer.default_root_dir",)


def write_comparison(paths: Sequence[Path], target: Path) -> Path:
    if target.exists():
        is_ours = target.is_file() and _OURS.match(target.read_text(encoding="utf-8", errors="replace"))
        require(is_ours, f"{target} exists, and is no comparison of runs. Give another --out.")
    whole = [path.expanduser().resolve() for path in paths]
    require(len(set(whole)) == len(whole), "A run is named twice. Give each folder once.")
    parent = os.path.commonpath([path.parent for path in whole])
    runs = {str(path.relative_to(parent)): RunRecords(RunFolder(path)) for path in whole}
    try:
        context = {
            "runs": runs,
            "scores": _scores(runs),
            "charts": charts.overlaid({label: run.curves for label, run in runs.items()}),
            "settings": _differing_settings(runs),
            "splits": {split: _disagreements(runs, split) for split in ("test", "validation")},
        }
        page = template("comparison.html.jinja").render(context)
    except (jinja2.UndefinedError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"A file of these runs is not as a run writes it ({error!r}). Report each alone.") from error
    with atomic_file(target) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
    return target


def _scores(runs: dict[str, RunRecords]) -> dict[str, tuple[list[float | None], float]]:
    """By metric: each run's last value, and the best of those."""
    names = dict.fromkeys(name for run in runs.values() for name in run.curves if name.startswith(("val/", "test/")))
    declared = {name: falls for run in runs.values() for name, falls in run.lower_is_better.items()}
    scores = {}
    for name in names:
        values = [[*run.curves[name].values()][-1] if name in run.curves else None for run in runs.values()]
        scores[name] = values, (min if lower_is_better(name, declared) else max)(it for it in values if it is not None)
    return scores


def _differing_settings(runs: dict[str, RunRecords]) -> dict[str, list[str | None]]:
    """A run that was started from Python has no config, and only its adapter's description."""
    settings = [run.config.get("settings") for run in runs.values()]
    if not all(settings):
        described = [RunFolder(run.path).result / DESCRIPTION for run in runs.values()]
        stored = [read_json(path) if path.is_file() else {} for path in described]
        settings = [{key: own.get(key) for key in ("base", "settings", "preprocessing", "step")} for own in stored]
    flat = [dict(_flattened(own, "")) for own in settings]
    keys = dict.fromkeys(key for own in flat for key in own if key not in _NO_MATTER)
    return {key: values for key in keys if len(set(values := [own.get(key) for own in flat])) > 1}


def _flattened(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if not isinstance(value, dict):
        yield key, str(value)
        return
    for name, inner in value.items():
        yield from _flattened(inner, f"{key}.{name}".lstrip("."))


def _disagreements(runs: dict[str, RunRecords], split: str) -> dict[str, Any] | None:
    """The rows that all these runs were asked, and on which their first common metric differs."""
    folders = {label: RunFolder(run.path) for label, run in runs.items()}
    files = {label: it.test_predictions if split == "test" else it.val_predictions for label, it in folders.items()}
    lines = {label: json_lines(path)["lines"] for label, path in files.items() if path.is_file()}
    by_row = {
        label: {(line["row"], str(line["id"]), str(line.get("references"))): line for line in own if "scores" in line}
        for label, own in lines.items()
    }
    if len(by_row) < 2:
        return None
    first, *others = by_row.values()
    rows = [[own[key] for own in by_row.values()] for key in first if all(key in own for own in others)]
    names = [name for answers in rows[:50] for name in answers[0]["scores"] if name not in ("loss", "token_accuracy")]
    metric = next((name for name in names if all(name in line["scores"] for line in rows[0])), None)
    scored = [answers for answers in rows if all(metric in line["scores"] for line in answers)]
    sign = -1 if metric and lower_is_better(metric, {}) else 1
    differing = []
    for answers in scored:
        values = [sign * line["scores"][metric] for line in answers]
        if max(values) > min(values):
            differing.append(
                {
                    "answers": answers,
                    "is_best": [value == max(values) for value in values],
                    "gap": max(values) - min(values),
                }
            )
    wins = [sum(row["is_best"][place] for row in differing) for place in range(len(by_row))]
    shown = sorted(differing, key=lambda row: -row["gap"])[:_MOST_ROWS]
    facts = {"labels": list(by_row), "metric": metric, "common": len(rows), "count": len(differing)}
    return facts | {"wins": wins, "rows": shown}

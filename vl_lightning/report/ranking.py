"""Several runs' scores side by side: which is best, and whether by more than the noise."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vl_lightning.checkpoint.weights import result_of
from vl_lightning.console import printable, table
from vl_lightning.errors import UserError, require
from vl_lightning.metrics import intervals
from vl_lightning.metrics.direction import is_of_one_part, lower_is_better
from vl_lightning.metrics.intervals import Difference
from vl_lightning.report.records import Curve, RunRecords
from vl_lightning.report.scores import Measured, measured
from vl_lightning.report.settings import in_effect
from vl_lightning.run_folder import RunFolder

_OF_THE_OBJECTIVE = re.compile(r"/(?:\w*loss|margin|kl|(?:chosen_|rejected_)?reward)$")
_NO_SCORES = ("token_accuracy", "truncated")
Runs = Mapping[str, RunRecords]


@dataclass(frozen=True)
class Standing:
    """One score of the runs that have it."""

    name: str
    title: str
    """The name, with the objective where the runs have several."""
    scores: dict[str, Measured]
    """By run, the best first."""
    gaps: dict[str, Difference]
    """By run: its score less the best, where the noise is known."""

    @property
    def best(self) -> str | None:
        """None if all are equal."""
        return next(iter(self.scores)) if len({score.value for score in self.scores.values()}) > 1 else None

    def verdict(self, label: str) -> str:
        if self.best is None or self.scores[label].value == self.scores[self.best].value:
            return ""
        if label not in self.gaps:
            return "noise unknown"
        return "worse by more than the noise" if self.gaps[label].is_clear else "within the noise"


def open_runs(paths: Sequence[Path]) -> dict[str, RunRecords]:
    whole = [path.expanduser().resolve() for path in paths]
    require(len(set(whole)) == len(whole), "A run is named twice. Give each folder once.")
    parent = os.path.commonpath([path.parent for path in whole])
    runs = {}
    for folder in map(RunFolder, whole):
        result = None
        with suppress(UserError):  # A run whose weights are lost still has scores.
            result = result_of(folder)
        runs[str(folder.path.relative_to(parent))] = RunRecords(folder, result.folder if result else None)
    return runs


def titled_curves(runs: Runs) -> dict[str, dict[str, tuple[str, Curve]]]:
    """By run and title: a column's name and curve. Losses of different objectives get different titles."""
    settings = {label: in_effect(run) for label, run in runs.items()}
    curves: dict[str, dict[str, tuple[str, Curve]]] = {label: {} for label in runs}
    for name in dict.fromkeys(name for run in runs.values() for name in run.curves):
        meanings = {label: _meaning(name, settings[label]) for label, run in runs.items() if name in run.curves}
        different = list(dict.fromkeys(meanings.values()))
        for label, meaning in meanings.items():
            title = name
            if len(different) > 1:
                of_its_kind = [other for other in different if other[0] == meaning[0]]
                variant = f" {of_its_kind.index(meaning) + 1}" if len(of_its_kind) > 1 else ""
                title = f"{name} ({meaning[0]}{variant})"
            curves[label][title] = name, runs[label].curves[name]
    return curves


def standings(runs: Runs) -> list[Standing]:
    """Validation scores are those of each run's result."""
    by_title: dict[tuple[str, str], dict[str, Measured]] = {}
    for label, curves in titled_curves(runs).items():
        for title, (name, curve) in curves.items():
            if name.startswith(("val/", "test/")):
                step = runs[label].description.get("step")
                step = step if name.startswith("val/") and step in curve else max(curve)
                by_title.setdefault((name, title), {})[label] = measured(runs[label].curves, name, step)
    declared = {name: falls for run in runs.values() for name, falls in run.lower_is_better.items()}
    found = []
    for (name, title), scores in by_title.items():
        sign = 1 if lower_is_better(name, declared) else -1
        ordered = dict(sorted(scores.items(), key=lambda item: (math.isnan(item[1].value), sign * item[1].value)))
        best, *others = ordered
        gaps = {label: gap for label in others if (gap := _gap(name, runs, ordered, label, best))}
        found.append(Standing(name, title, ordered, gaps))
    return found


def ranking(paths: Sequence[Path]) -> str:
    """For the terminal."""
    runs = open_runs(paths)
    standing = _deciding(standings(runs), runs)
    if standing is None:
        return "These runs have no validation or test score in common, so they are not ranked."
    rows = [["Run", "Step", standing.title, "95% interval", "Unread", "Against the first"]]
    for place, (label, score) in enumerate(standing.scores.items(), 1):
        interval = f"{score.interval.low:.4f} to {score.interval.high:.4f}" if score.interval else ""
        unread = "" if score.unread is None else f"{score.unread:.1%}"
        rows.append(
            [f"{place}. {label}", str(score.step), f"{score.value:.4f}", interval, unread, standing.verdict(label)]
        )
    rows += [[label, "", "no such score", "", "", ""] for label in runs if label not in standing.scores]
    return printable(table(rows))


def _deciding(found: Sequence[Standing], runs: Runs) -> Standing | None:
    """The score that most runs have. Then their monitor, validation before test, and a metric before a loss."""
    monitors = {in_effect(run).get("checkpoint.monitor") for run in runs.values()}

    def order(standing: Standing) -> tuple[int, bool, bool, int, bool]:
        name = standing.name
        is_loss = name.endswith(("loss", "margin", "_reward", "_log_prob"))
        return -len(standing.scores), monitors != {name}, name.startswith("test/"), name.count("/"), is_loss

    usable = [
        standing
        for standing in found
        if len(standing.scores) > 1 and not is_of_one_part(standing.name) and "reward_failed" not in standing.name
        if standing.name in monitors or not standing.name.endswith(_NO_SCORES)
    ]
    return min(usable, key=order, default=None)


def _meaning(name: str, settings: Mapping[str, str]) -> tuple[str, ...]:
    """The objective, and those of its arguments that this column's values depend on."""
    if not _OF_THE_OBJECTIVE.search(name):
        return ("",)
    kind = settings["model.objective.class_path"]
    keys = [key for key in sorted(settings) if key.startswith("model.objective.init_args.")]
    if kind == "GRPO":
        keys = [key for key in keys if key.endswith((".rewards", ".reward_weights") if "reward" in name else ".loss")]
    return kind, *(f"{key}={settings[key]}" for key in keys)


def _gap(name: str, runs: Runs, scores: Mapping[str, Measured], label: str, best: str) -> Difference | None:
    """Row by row where both runs have kept their answers to the same rows, and else from their intervals."""
    split, _, metric = name.partition("/")
    ours = _row_ratios(runs[label], split, metric, scores[label].value)
    theirs = _row_ratios(runs[best], split, metric, scores[best].value)
    if ours and ours.keys() == theirs.keys():
        groups = [group for _, group in ours]
        return intervals.paired_difference(list(ours.values()), [theirs[key] for key in ours], groups)
    first = scores[label].interval
    second = scores[best].interval
    difference = scores[label].value - scores[best].value
    return intervals.unpaired_difference(difference, first, second) if first and second else None


def _row_ratios(
    run: RunRecords, split: str, metric: str, value: float
) -> dict[tuple[object, int], tuple[float, float]]:
    """By row and its group of media. Empty unless the rows add up to `value`: they may be those of a later step."""
    ratios = {}
    for key, line in run.scored_lines(split).items():
        if metric in line["scores"] and "media_group" in line:
            weight = line.get("weights", {}).get(metric, 1)
            ratios[key, line["media_group"]] = (line["scores"][metric] * weight, weight)
    return ratios if math.isclose(intervals.ratio_of(list(ratios.values())), value, rel_tol=1e-6) else {}

"""The scores of a validation or test, with their 95% intervals and the share of answers that could not be read."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import fsum
from typing import Any

import numpy as np

from vl_lightning.data.dataset import Dataset
from vl_lightning.data.holdout import linked_groups
from vl_lightning.metrics import Scorer, intervals
from vl_lightning.metrics.direction import is_of_one_part
from vl_lightning.metrics.intervals import Interval, column
from vl_lightning.metrics.retrieval import rankings
from vl_lightning.training.row_scores import RowScore, means

HeadScores = Callable[[dict[str, Any], dict[str, Any]], dict[str, float]]
"""From a row's predictions and targets, each by head."""


@dataclass
class SplitScores:
    """Each by its name in the logs, such as val/anls."""

    values: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, Interval] = field(default_factory=dict)
    unread: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def beside(self) -> dict[str, float]:
        """The columns that the logs have besides the values."""
        columns = {}
        for name, interval in self.intervals.items():
            if not is_of_one_part(name):
                columns[column(name, "low")] = interval.low
                columns[column(name, "high")] = interval.high
        return columns | {column(name, "unread"): share for name, share in self.unread.items()}

    def described(self, name: str) -> str:
        """What follows a score's value, as in "(0.71 to 0.79, 4% unread)"."""
        notes = []
        if interval := self.intervals.get(name):
            notes.append(f"{interval.low:.4f} to {interval.high:.4f}")
        if name in self.unread:
            notes.append(f"{self.unread[name]:.1%} unread")
        return f"({', '.join(notes)})" if notes else ""


def marked(rows: Sequence[RowScore], scorer: Scorer, head_scores: HeadScores, dataset: Dataset) -> list[RowScore]:
    """On each rank, for its own rows: so an answer is scored once. What only scoring needs is then dropped."""
    answers = {
        place: replace(answer, where=dataset.where(row.number))
        for place, row in enumerate(rows)
        if (answer := row.scored_answer)
    }
    marks = dict(zip(answers, scorer.mark(list(answers.values())), strict=True))
    return [
        replace(
            row,
            marks=marks.get(place, row.marks),
            head_scores=head_scores(row.head_predictions, row.targets),
            exchange=row.exchange and replace(row.exchange, turns=(), columns={}),
        )
        for place, row in enumerate(rows)
    ]


def ranked(rows: list[RowScore]) -> list[RowScore]:
    """The rows of all ranks. If they are queries, each is scored against the documents of all."""
    searches = [row.search for row in rows if row.search]
    if not searches:
        return rows
    pairs = zip(rows, rankings(searches), strict=True)
    return [replace(row, search=None, ranking=found, head_scores=found.scores) for row, found in pairs]


def split_scores(split: str, rows: Sequence[RowScore], scorer: Scorer, dataset: Dataset) -> SplitScores:
    """Of the marked rows of all ranks."""
    scores = SplitScores()
    groups = media_groups(dataset)
    for subset, members in _subsets(rows, dataset).items():
        found = _of_rows(members, scorer, [int(groups[row.number]) for row in members])
        prefix = f"{split}/{subset}"
        scores.values |= {prefix + name: value for name, value in found.values.items()}
        scores.intervals |= {prefix + name: interval for name, interval in found.intervals.items()}
        scores.unread |= {prefix + name: share for name, share in found.unread.items()}
    for name in scorer.judges:
        if failed := [row for row in rows if name in row.marks.failures]:
            scores.warnings.append(
                f"{dataset.where(failed[0].number)}: the metric {name} failed ({failed[0].marks.failures[name]}). "
                f"It leaves out {len(failed):,} of {len(rows):,} rows."
            )
    return scores


def row_values(row: RowScore) -> dict[str, float]:
    """A marked row's scores by the metrics and the heads."""
    return row.marks.values | row.head_scores


def scored_line(row: RowScore, groups: np.ndarray) -> dict[str, Any]:
    """What a marked row adds to its line of predictions. With it, two runs can be compared row by row."""
    line: dict[str, Any] = {"scores": row_values(row) | means([row]), "media_group": int(groups[row.number])}
    if row.ranking:
        line |= {"prediction": row.ranking.top.name, "rank": row.ranking.rank}
    marks = row.marks.by_metric
    details = {
        "weights": {name: count for name, (_, count) in _ratios(row).items() if count != 1 and name in line["scores"]},
        "read_as": {name: mark.reading for name, mark in marks.items() if mark.reading},
        "unread": [name for name, mark in marks.items() if not mark.is_read],
        "failed": row.marks.failures,
    }
    return line | {key: value for key, value in details.items() if value}


def media_groups(dataset: Dataset) -> np.ndarray:
    """Each row's. Rows that share an image or video are in one group, and a row with none is alone."""
    origins = dataset.origins()
    rows = np.asarray(origins["row"])
    _, media, uses = np.unique(origins["content"], return_inverse=True, return_counts=True)
    # A logo or an example beside each row's own picture must not make all rows one group.
    is_common = uses[media] > len(dataset) / 2
    links = ~(is_common & np.isin(rows, rows[~is_common]))
    return linked_groups(len(dataset), rows[links], media[links])


def _subsets(rows: Sequence[RowScore], dataset: Dataset) -> dict[str, list[RowScore]]:
    """By the prefix of their scores: all rows, each of several sources, and each value of a source's `score_by`."""
    subsets: dict[str, list[RowScore]] = defaultdict(list, {"": list(rows)})
    for row in rows:
        source = f"{dataset.source_name(row.number)}/" if len(dataset.source_names) > 1 else ""
        if source:
            subsets[source].append(row)
        if row.exchange and row.exchange.group:
            subsets[f"{source}{row.exchange.group}/"].append(row)
    return subsets


def _of_rows(rows: Sequence[RowScore], scorer: Scorer, groups: list[int]) -> SplitScores:
    scores = SplitScores(means(rows) | scorer.pooled([row.marks for row in rows]))
    answers = [row.scored_answer for row in rows]
    of_custom = scorer.custom_scores([answer for answer in answers if answer])
    scores.values |= of_custom
    if any(answers):
        scores.values["truncated"] = float(sum(row.answer.truncated for row in rows if row.answer))
    for name in dict.fromkeys(name for row in rows for name in row.head_scores):
        values = [row.head_scores[name] for row in rows if name in row.head_scores]
        scores.values[name] = fsum(values) / len(values)

    for name in (*scorer.built_ins, *scorer.judges):
        if are_read := [row.marks.by_metric[name].is_read for row in rows if name in row.marks.by_metric]:
            scores.unread[name] = are_read.count(False) / len(are_read)

    draws = intervals.resampled([_ratios(row) for row in rows], groups)
    if draws and "loss" in scores.values and "loss" not in draws:
        draws["loss"] = _weighted_sum(draws, rows[0])
    for name in scores.values:
        if name in draws and (interval := intervals.interval_of(draws[name])):
            scores.intervals[name] = interval

    def of_portion(places: np.ndarray) -> dict[str, float]:
        return scorer.custom_scores([answer for place in places if (answer := answers[place])])

    scores.intervals |= intervals.by_portions(of_portion, of_custom, groups)
    return scores


def _ratios(row: RowScore) -> dict[str, tuple[float, float]]:
    ratios = {name: (share.total, share.rows_or_tokens) for name, share in row.shares.items() if share.rows_or_tokens}
    for name, mark in row.marks.by_metric.items():
        ratios[name] = (mark.total, mark.count)
        ratios |= {f"{name}/{label}": (part.total, part.size) for label, part in mark.parts.items() if label}
    return ratios | {name: (value, 1) for name, value in row.head_scores.items()}


def _weighted_sum(draws: Mapping[str, np.ndarray], row: RowScore) -> np.ndarray:
    """The loss where no term has that name, as `means` gives it."""
    weighted = [share.weight * draws[name] for name, share in row.shares.items() if share.weight and name in draws]
    return np.nansum(weighted, axis=0)

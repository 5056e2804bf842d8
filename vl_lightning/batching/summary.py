"""A dataset in figures and words: for `check`, the start of a run, and the report."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from vl_lightning.batching.plan import StepPlan
from vl_lightning.console import printable
from vl_lightning.data.dataset import Dataset
from vl_lightning.data.frontend import Frontend
from vl_lightning.data.sample import Sample
from vl_lightning.pack import IGNORE, Problem

_STEPS_TO_SAMPLE = 500
_MOST_KEYS = 100


def statistics(dataset: Dataset) -> dict[str, Any]:
    tokens = dataset.columns["tokens"]
    if dataset.columns["others"].any() and not dataset.columns["labels"].any():  # queries, with their documents
        tokens = tokens + dataset.columns["other_tokens"]
    low = int(tokens.min()) if len(tokens) else 0
    high = int(tokens.max(initial=-1))
    width = max(1, -(-(high - low + 1) // 8))
    counts = np.bincount((tokens - low) // width).tolist()

    def by_name(names: list[str], places: np.ndarray) -> dict[str, int]:
        return {name: count for name, count in zip(names, np.bincount(places).tolist(), strict=False) if count}

    return {
        "rows": len(dataset),
        "tokens": int(tokens.sum()),
        "labels": int(dataset.columns["labels"].sum()),
        "skipped": len(dataset.problems),
        "types": by_name(dataset.type_names, dataset.types),
        "sources": by_name(dataset.source_names, dataset.sources),
        "notes": dict(dataset.notes),
        "unused": {source: sorted(names)[:_MOST_KEYS] for source, names in dataset.unused.items() if names},
        "histogram": [[low + n * width, min(low + (n + 1) * width - 1, high), rows] for n, rows in enumerate(counts)],
    }


def headline(split: str, stats: dict[str, Any]) -> str:
    types = ", ".join(f"{count:,} {name}" for name, count in stats["types"].items())
    share = stats["labels"] / max(stats["tokens"], 1)
    labelled = f", {share:.1%} labelled" if share else ""
    lines = [f"{split}: {stats['rows']:,} rows ({types or 'none usable'}), {stats['tokens']:,} tokens{labelled}"]
    lines += [f"  {count:,} rows: {note}" for note, count in stats["notes"].items()]
    lines += [f"  unused keys in {source}: {', '.join(names)}" for source, names in stats["unused"].items()]
    return printable("\n".join(lines))


def warnings_for(split: str, dataset: Dataset, train: Dataset | None, max_new_tokens: int) -> list[str]:
    """What would make this split's scores mislead."""
    lines = []
    if train is not None and split in ("val", "test"):
        rows, media = dataset.repeats_of(train)
        if rows or media:
            lines.append(f"{split}: {rows:,} rows repeat a training row's question, and {media:,} show its media.")
    lengths = dataset.columns["answer_tokens"]
    if count := int((lengths > max_new_tokens).sum()):
        lines.append(
            f"{split}: {count:,} answers are longer than model.generation.max_new_tokens ({max_new_tokens}), and would "
            f"be cut off when generated. The longest needs {lengths.max()}."
        )
    return lines


def histogram(stats: dict[str, Any]) -> str:
    most = max((rows for *_, rows in stats["histogram"]), default=1)
    return "\n".join(
        f"  {low:>6} - {high:<6} tokens {rows:>9,}  {'#' * -(-30 * rows // most)}".rstrip()
        for low, high, rows in stats["histogram"]
    )


def problem_list(problems: Iterable[Problem], most: int = 5) -> str:
    """Grouped by kind, with at most `most` rows of each. Rows that need different remedies are shown first."""
    kinds: dict[str, list[Problem]] = defaultdict(list)
    for problem in problems:
        kinds[problem.kind].append(problem)
    lines = []
    for kind, members in kinds.items():
        firsts: dict[str, int] = {}
        for place, problem in enumerate(members):
            firsts.setdefault(problem.remedy, place)
        places = list(dict.fromkeys([*firsts.values(), *range(min(most, len(members)))]))[:most]
        shown = [members[place] for place in sorted(places)]
        lines.append(f"{kind} ({len(members):,} {'row' if len(members) == 1 else 'rows'})")
        lines += [f"  {problem.where}: {problem.detail}" for problem in shown]
        if len(members) > most:
            lines.append(f"  ... and {len(members) - most:,} more")
        lines += [f"  Remedy: {remedy}" for remedy in dict.fromkeys(problem.remedy for problem in shown)]
    return printable("\n".join(lines))


def sharing_advice(columns: np.ndarray, plan: StepPlan) -> str | None:
    """What shared prefixes save with the present `media_group_size`, and what a larger one would."""
    keys = columns["prefix_key"]
    _, counts = np.unique(keys[keys != 0], return_counts=True)
    if not len(counts) or counts.max() == 1:
        return None
    typical = int(np.median(np.repeat(counts, counts)[np.repeat(counts, counts) > 1]))
    size = min(typical, 8, plan.global_batch_size)
    now = _saved_share(columns, plan)
    text = f"Shared prefixes save {now:.0%} of the tokens."
    if size > plan.media_group_size:
        grouped = replace(plan, media_group_size=size)
        if (better := _saved_share(columns, grouped)) > now + 0.01:
            text += f" With data.media_group_size {size} they would save {better:.0%}."
    return text


def _saved_share(table: np.ndarray, plan: StepPlan) -> float:
    total = saved = 0
    for rows in plan.steps(0)[:_STEPS_TO_SAMPLE]:
        columns = table[rows]
        _, firsts = np.unique(columns["prefix_key"], return_index=True)
        total += columns["tokens"].sum()
        saved += columns["prefix_tokens"].sum() - columns["prefix_tokens"][firsts].sum()
    return saved / total


def as_the_model_sees(sample: Sample, frontend: Frontend, tokenizer: PreTrainedTokenizerBase | None) -> str:
    """Labelled tokens stand between [[ and ]], and each run of media tokens is folded. Without a tokenizer: ids."""
    media = {frontend.image_id: frontend.markers.image, frontend.video_id: frontend.markers.video}
    tokens = zip(sample.input_ids.tolist(), (sample.labels != IGNORE).tolist(), strict=True)
    pieces = []
    for (placeholder, labelled), run in groupby(tokens, lambda token: (media.get(token[0]), token[1])):
        ids = [token for token, _ in run]
        text = f"{placeholder}x{len(ids)}" if placeholder else tokenizer.decode(ids) if tokenizer else str(ids)
        pieces.append(f"[[{text}]]" if labelled else text)
    return printable("".join(pieces))

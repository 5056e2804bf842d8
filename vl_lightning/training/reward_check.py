"""Tries the rewards on the rows' own right answers, so that a broken one shows before the weights load."""

import numpy as np

from vl_lightning.data.dataset import Dataset
from vl_lightning.data.encoding import ChatSource
from vl_lightning.objectives import GRPO
from vl_lightning.objectives.rewards import Asked
from vl_lightning.pack import Generated

_ROWS_AT_ONCE = 64


def score_references(objective: GRPO, dataset: Dataset, most: int | None = None) -> np.ndarray:
    """(rows, rewards), with NaN where one does not apply. A row with no reference is given an empty answer."""
    numbers, values = range(len(dataset))[:most], []
    for start in range(0, len(numbers), _ROWS_AT_ONCE):
        values += objective.rewards([_asked(dataset, number) for number in numbers[start : start + _ROWS_AT_ONCE]])
    return np.concatenate(values)


def describe(objective: GRPO, dataset: Dataset, values: np.ndarray) -> tuple[list[str], list[str]]:
    """Lines for `check`, and those of them that tell of a fault."""
    lines, faults = ["Rewards of the rows' own references:"], []
    for name, own in zip(objective.rewards.names, values.T, strict=True):
        if np.isnan(own).all():
            faults.append(f"The reward {name} applies to no row. Check the references' form, or remove it.")
            continue
        lowest = f", lowest {np.nanmin(own):.3g} at {dataset.where(int(np.nanargmin(own)))}"
        rows = np.count_nonzero(~np.isnan(own))
        lines.append(f"  {name}: mean {np.nanmean(own):.3g} on {rows:,} of {len(own):,} rows{lowest}")
    if len(unrewarded := np.flatnonzero(np.isnan(values).all(axis=1))):
        first = dataset.where(int(unrewarded[0]))
        faults.append(f"No reward applies to {len(unrewarded):,} row(s), such as {first}. They teach nothing.")
    return lines + faults, faults


def _asked(dataset: Dataset, number: int) -> Asked:
    sample, source = dataset.sample(number), dataset.files[0].source
    assert sample.row and sample.exchange and isinstance(source, ChatSource)
    chat, last = source.encoder.chat, sample.row.turns[-1]
    text = chat.text_of(last, sample.media) if last.role == "assistant" else "".join(sample.exchange.references[:1])
    ids = [*chat.tokenizer.encode(text, add_special_tokens=False), chat.token_ids[chat.frontend.markers.ends[0]]]
    return Asked(dataset.where(number), sample.exchange, [Generated(text, False, ids)])

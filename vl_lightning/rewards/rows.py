"""Refuses a row that a run's rewards could only score wrongly."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vl_lightning.data.layouts.remedies import naming_remedy
from vl_lightning.data.row import Row
from vl_lightning.errors import RowError
from vl_lightning.metrics.built_in import compares_text
from vl_lightning.metrics.text import json_in
from vl_lightning.rewards.base import Reward


def require_usable(row: Row, rewards: Sequence[Reward]) -> None:
    last = row.turns[-1]
    has_reference = last.role == "assistant" or row.answers or row.spans
    if not has_reference and all(reward.is_built_in and reward.compares for reward in rewards):
        detail = f"the rewards compare with a right answer, and the row's keys are {', '.join(map(str, row.fields))}"
        raise RowError("no reference", detail, naming_remedy(row.fields, row.unused, ["answer"]))
    of_text = [reward for reward in rewards if reward.is_built_in and compares_text(reward.name)]
    others = [reward for reward in rewards if reward not in of_text and reward.name != "format"]
    if not of_text or others or last.role != "assistant":
        return
    written = "".join(part for part in last.parts if isinstance(part, str))
    value = json_in(written)
    if isinstance(value, dict) and written not in _texts_in(row.fields):
        raise RowError(
            "reference is an object",
            f"the reward {of_text[0].name} compares texts, and the reference is {written[:80]}",
            f"Name the key that holds the answer, as in `columns: {{answer: {_path_of_one(row.fields, value)}}}`, "
            "or use json_f1 or a function of your own.",
        )


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(inner)


def _path_of_one(record: Mapping[str, Any], reference: dict[str, Any]) -> str:
    """Of the reference's first value."""
    for key, value in record.items():
        if isinstance(value, Mapping) and value.keys() == reference.keys():
            return f"{key}.{next(iter(reference), 'value')}"
        if isinstance(value, Mapping) and (inner := _path_of_one(value, reference)):
            return f"{key}.{inner}"
    return ""

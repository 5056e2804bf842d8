"""What the built-in heads share."""

import contextlib
import json
from typing import Any

import torch
from torch import Tensor, nn

from vl_lightning.data.layouts.templates import value_at
from vl_lightning.data.row import Row
from vl_lightning.heads.base import RowStates


def read_field(row: Row, name: str) -> Any:
    """None if the row has no such key, or an empty cell."""
    value = value_at(row.fields, name)
    return (value.strip() or None) if type(value) is str else value  # a ClassName keeps its number


def as_list(value: Any) -> list[Any]:
    """Also reads the ways in which a CSV cell holds a list: `["a", "b"]` and `a, b`."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            if value.startswith("["):
                return json.loads(value)
        return [item.strip() for item in value.split(",")]
    return list(value) if isinstance(value, list | tuple) else [value]


def read_out(layer: nn.Linear, states: list[RowStates]) -> Tensor:
    """(rows, outputs) in fp32, from the end of each prompt."""
    return layer(torch.stack([row.end for row in states]).to(layer.weight.dtype)).float()

"""Runs the task heads on a pack, and makes them from their saved or configured form."""

import sys
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from vl_lightning.configured import configured, described
from vl_lightning.errors import require
from vl_lightning.heads.base import Head, RowStates
from vl_lightning.pack import PackedRow

_MOST_HEADS = 64  # the index has one bit for each


class Heads(nn.ModuleDict):
    def forward(self, hidden: Tensor, rows: list[PackedRow], predict: bool) -> tuple[Tensor, dict[str, list[Any]]]:
        """(L, hidden) -> losses (heads, rows + 1), 0 where a row has no target, and each head's predictions."""
        # Every parameter gets a gradient on every rank. Made first, this term is the last to run in backward,
        # so the gradients also arrive in one order, which ZeRO relies on.
        nothing = 0 * sum(tensor.flatten()[:1].float().sum() for tensor in (hidden, *self.parameters()))
        losses = []
        predictions = {}
        for name, head in self.items():
            assert isinstance(head, Head)
            states = [_states(head, hidden, row) for row in rows]
            places = [place for place, row in enumerate(rows) if name in row.targets]
            loss = hidden.new_zeros(len(rows), dtype=torch.float32)
            if places:
                values = head.loss([states[place] for place in places], [rows[place].targets[name] for place in places])
                require(
                    values.shape == (len(places),),
                    f"The loss of head {name!r} has shape {list(values.shape)}; return one value for each row.",
                )
                loss = loss.index_copy(0, torch.tensor(places).to(loss.device, non_blocking=True), values.float())
            losses.append(loss)
            if predict and rows:
                predictions[name] = head.predict(states)
        # ZeRO passes over an empty output, so a filler's losses get a column too.
        return nn.functional.pad(torch.stack(losses), (0, 1)) + nothing, predictions

    def scores(self, predictions: Mapping[str, Any], targets: Mapping[str, Any]) -> dict[str, float]:
        """One row's, as <head>/<score>."""
        return {
            f"{name}/{metric}": float(value)
            for name, target in targets.items()
            for metric, value in cast(Head, self[name]).score(predictions[name], target).items()
        }


def _states(head: Head, hidden: Tensor, row: PackedRow) -> RowStates:
    states = RowStates(
        hidden[row.end], {token: hidden[row.tokens[token]] for token in head.tokens if token in row.tokens}
    )
    if head.uses_frames and row.frames is not None:
        states.frames = hidden[row.frames].mean(dim=1)
        states.times = row.times
        states.interval = row.interval
    return states


def make_heads(heads: Mapping[str, Any]) -> dict[str, Head]:
    """From heads, or from {class_path, init_args} that the user wrote."""
    require(len(heads) <= _MOST_HEADS, f"model.heads has {len(heads)} heads; the limit is {_MOST_HEADS}.")
    made = {}
    for name, head in heads.items():
        key = f"model.heads.{name}"
        require(
            name.isidentifier() and not hasattr(nn.ModuleDict, name) and name != "training",
            f"{key}: choose another name, made of letters, digits and underscores.",
        )
        made[name] = configured(Head, head, key)
    return made


def describe_heads(heads: Mapping[str, Head]) -> dict[str, Any]:
    return {name: described(head, f"head {name!r}") for name, head in heads.items()}


def saved_heads(stored: Mapping[str, Any], trusted: bool) -> dict[str, Head]:
    """From an adapter's description. Importing a module runs it, so a file alone must not be able to ask for that."""
    for name, head in stored.items():
        require(isinstance(head, dict), f"The adapter's description of head {name!r} is damaged.")
        module, _, kind = str(head.get("class_path")).rpartition(".")
        is_imported = module in sys.modules and kind in vars(sys.modules[module])
        require(
            trusted or is_imported or module == "vl_lightning.heads",
            f"The adapter's head {name!r} is the class {module}.{kind}, and importing it would run its code. "
            "If you trust it, import it first or pass trust_heads=True (--model.trust_heads true).",
        )
    return make_heads(stored)

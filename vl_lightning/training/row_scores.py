"""From a pack's terms to the gradient, and to each row's figures in plain numbers that ranks can exchange."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import fsum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vl_lightning.data.encoding import without_thinking
from vl_lightning.metrics import Answer
from vl_lightning.model.generation import Generated
from vl_lightning.model.network import Outputs
from vl_lightning.objectives import Terms
from vl_lightning.pack import Batch, Exchange


class Share(NamedTuple):
    """One row's part in a term."""

    total: float
    rows_or_tokens: float
    weight: float


@dataclass
class RowScore:
    number: int
    shares: dict[str, Share]
    targets: dict[str, Any]
    head_predictions: dict[str, Any]
    answer: Generated | None
    exchange: Exchange | None

    @property
    def scored_answer(self) -> Answer | None:
        if self.answer is None or self.exchange is None:
            return None
        return Answer(without_thinking(self.answer.text), self.exchange.references, self.exchange.spans)


class PackResult:
    """What is left of a pack once it has run. It holds on to neither the pixels nor the graph."""

    def __init__(self, batch: Batch, terms: Terms, outputs: Outputs) -> None:
        self.rows, self.broken = batch.pack.rows, batch.broken
        self.terms = {name: replace(term, sums=term.sums.detach()) for name, term in terms.items()}
        self.head_predictions, self.answers = outputs.head_predictions, outputs.answers

    def row_scores(self) -> list[RowScore]:
        """Waits for the device, once."""
        sums = torch.stack([term.sums.float() for term in self.terms.values()]).T.tolist()  # (rows, terms)
        scores = []
        for place, row in enumerate(self.rows):
            pairs = zip(self.terms.items(), sums[place], strict=True)
            shares = {name: Share(total, term.counts[place], term.weight) for (name, term), total in pairs}
            predictions = {name: values[place] for name, values in self.head_predictions.items()}
            answer = self.answers[place] if self.answers else None
            scores.append(RowScore(row.number, shares, row.targets, predictions, answer, row.exchange))
        return scores


def pack_loss(terms: Terms) -> Tensor:
    """The pack's share of the whole step's loss."""
    # A term of weight 0 still gives its parameters a gradient, as DDP and ZeRO need on every rank.
    learned = [term for term in terms.values() if term.weight or term.sums.requires_grad]
    return torch.stack([term.sums.sum() * (term.weight / (term.divisor or 1)) for term in learned]).sum()


def means(rows: Sequence[RowScore]) -> dict[str, float]:
    """Of each term that counts any of these rows. If none is named `loss`, that is their weighted sum."""
    found, weighted = {}, 0.0
    for name, first in rows[0].shares.items() if rows else ():
        totals, counts, _ = zip(*(row.shares[name] for row in rows), strict=True)
        if any(counts):
            found[name] = _sum(totals) / sum(counts)
            weighted += first.weight * found[name] if first.weight else 0.0
    return {"loss": weighted} | found if found else {}


def _sum(values: Sequence[float]) -> float:
    """Independent of the order, unless a value is not finite."""
    try:
        return fsum(values)
    except (ValueError, OverflowError):
        return sum(values)

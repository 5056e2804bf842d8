"""From a pack's terms to the gradient, and to each row's figures in plain numbers that ranks can exchange."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import fsum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vl_lightning.metrics import Answer
from vl_lightning.metrics.predictions import answer_to
from vl_lightning.metrics.retrieval import Ranking, Search
from vl_lightning.metrics.scorer import Marks
from vl_lightning.objectives import Terms
from vl_lightning.pack import Batch, Exchange, Generated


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
    marks: Marks = field(default_factory=Marks)
    """Of its answer, by the run's metrics."""
    head_scores: dict[str, float] = field(default_factory=dict)
    search: Search | None = None
    """Of a query, until it has its ranking."""
    ranking: Ranking | None = None

    @property
    def scored_answer(self) -> Answer | None:
        if self.answer is None or self.exchange is None:
            return None
        return answer_to(self.exchange, self.answer)


class PackResult:
    """What is left of a pack once it has run. It holds on to neither the pixels nor the graph."""

    def __init__(self, batch: Batch, terms: Terms, head_predictions: dict[str, list[Any]]) -> None:
        self.rows = batch.pack.rows
        self.answers = batch.answers
        self.searches: list[Search | None] | None = batch.pack.extras.get("searches")
        self.head_predictions = head_predictions
        self.terms = {name: replace(term, sums=term.sums.detach()) for name, term in terms.items()}

    def row_scores(self) -> list[RowScore]:
        """One for all the variants of a row. Waits for the device, once."""
        sums = torch.stack([term.sums.float() for term in self.terms.values()]).tolist()  # (terms, rows)
        members = defaultdict(list)
        for number, row in sorted(enumerate(self.rows), key=lambda item: item[1].variant):
            members[row.place].append(number)
        scores = []
        for place, numbers in members.items():
            shares = {
                name: Share(sum(by_row[n] for n in numbers), float(sum(term.counts[n] for n in numbers)), term.weight)
                for (name, term), by_row in zip(self.terms.items(), sums, strict=True)
            }
            row = self.rows[numbers[0]]
            if row.variant and not any(share.total or share.rows_or_tokens for share in shares.values()):
                continue  # such as a document, whose query stands for the row
            search = self.searches[numbers[0]] if self.searches else None
            answer = self.answers[place] if self.answers else None
            predictions = {name: values[numbers[0]] for name, values in self.head_predictions.items()}
            scores.append(RowScore(row.number, shares, row.targets, predictions, answer, row.exchange, search=search))
        return scores


def pack_loss(terms: Terms) -> Tensor:
    """The pack's share of the whole step's loss."""
    # A term of weight 0 still gives its parameters a gradient, as DDP and ZeRO need on every rank.
    learned = [term for term in terms.values() if term.weight or term.sums.requires_grad]
    return torch.stack([term.sums.sum() * (term.weight / (term.divisor or 1)) for term in learned]).sum()


def zero_loss(parameters: Iterable[Tensor], device: torch.device) -> Tensor:
    """That of an empty pack. It gives each of these parameters that trains a gradient of zeros."""
    loss = torch.zeros((), device=device, requires_grad=True)
    corners = [parameter.flatten()[:0].float() for parameter in parameters if parameter.requires_grad]
    return loss + torch.cat(corners).sum() if corners else loss * 1


def means(rows: Sequence[RowScore]) -> dict[str, float]:
    """Of each term that counts any of these rows. If none is named `loss`, that is their weighted sum."""
    found = {}
    weighted = []
    for name, first in rows[0].shares.items() if rows else ():
        totals, counts, _ = zip(*(row.shares[name] for row in rows), strict=True)
        if any(counts):
            found[name] = _sum(totals) / sum(counts)
            if first.weight:
                weighted.append(first.weight * found[name])
    return ({"loss": sum(weighted)} if weighted else {}) | found


def _sum(values: Sequence[float]) -> float:
    """Independent of the order, unless a value is not finite."""
    try:
        return fsum(values)
    except (ValueError, OverflowError):
        return sum(values)

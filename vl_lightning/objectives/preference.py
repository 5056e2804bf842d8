"""Preference tuning on pairs of answers."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from vl_lightning.data.row import Row
from vl_lightning.errors import require, require_choice
from vl_lightning.objectives.base import Objective, Policy, Scored, Term, Terms
from vl_lightning.options import require_positive
from vl_lightning.pack import Batch, Pack, StepTotals, upload


class DPO(Objective):
    """Raises the chosen answer above the rejected one.

    Args:
        beta: Scales the margin between the two.
        loss: sigmoid, ipo or hinge, against the weights that the run started from; or simpo or orpo, with none.
        label_smoothing: For sigmoid and simpo: the share of pairs that are taken to be the wrong way round.
        sft_weight: Adds this much of the chosen answers' cross-entropy. orpo has 1 already.
        gamma: For simpo: the margin to reach. Null: 0.5.
    """

    takes = "pairs"
    uses_dropout = False

    def __init__(
        self,
        beta: float = 0.1,
        loss: Literal["sigmoid", "ipo", "hinge", "simpo", "orpo"] = "sigmoid",
        label_smoothing: float = 0.0,
        sft_weight: float = 0.0,
        gamma: float | None = None,
    ) -> None:
        require_positive("model.objective", beta=beta)
        require_choice("model.objective.loss", loss, ("sigmoid", "ipo", "hinge", "simpo", "orpo"))
        require(0 <= label_smoothing < 0.5, "model.objective.label_smoothing must be from 0 to below 0.5.")
        require(
            not label_smoothing or loss in ("sigmoid", "simpo"),
            f"model.objective.label_smoothing is for the losses sigmoid and simpo, not for {loss}.",
        )
        require(gamma is None or loss == "simpo", f"model.objective.gamma is for the loss simpo, not for {loss}.")
        require(sft_weight >= 0, f"model.objective.sft_weight is {sft_weight}; it must be 0 or more.")
        self.beta = beta
        self.kind = loss
        self.label_smoothing = label_smoothing
        self.sft_weight = sft_weight + 1 if loss == "orpo" else sft_weight
        self.gamma = 0.5 if gamma is None else gamma
        self.uses_reference = loss in ("sigmoid", "ipo", "hinge")

    def variants(self, row: Row) -> list[Row]:
        return [row, row.rejected] if row.rejected else [row]

    def prepare(self, batches: list[Batch], policy: Policy) -> None:
        if self.sft_weight:
            chosen = sum(row.labels for batch in batches for row in batch.pack.rows if row.variant == 0)
            everywhere = sum(policy.from_every_rank(chosen))
            for batch in batches:
                batch.pack.extras["chosen_labels"] = everywhere
        if not self.uses_reference:
            return
        if "reference" not in policy.state or policy.rows_change:
            policy.state["reference"] = torch.full((policy.rows, 2), torch.nan)
        known = policy.state["reference"].numpy()  # by row and side
        sides = [_cells(batch.pack) for batch in batches]
        if any(policy.from_every_rank(any(np.isnan(known[cells]).any() for cells in sides))):
            sums = [_sums(scored).tolist() for scored in policy.scored(batches, reference=True)]
            # A row may come to another rank in the next epoch.
            for found in policy.from_every_rank(list(zip(sides, sums, strict=True))):
                for cells, values in found:
                    known[cells] = np.where(np.isnan(known[cells]), values, known[cells])
        for batch, cells in zip(batches, sides, strict=True):
            batch.pack.extras["reference"] = upload(known[cells], batch.pack.input_ids.device)

    def loss(self, scored: Scored, step: StepTotals) -> Terms:
        pack = scored.pack
        sums = _sums(scored)
        chosen, rejected = _pairs(pack)
        sides = upload(np.array([chosen, rejected], np.int64), sums.device)  # (2, pairs)
        lengths = scored.by_row(torch.ones_like(scored.log_probs)).clamp(min=1)[sides]
        scores = (sums - pack.extras["reference"])[sides] if self.uses_reference else sums[sides] / lengths
        rewards = self.beta * scores.detach()
        counts = [place in chosen for place in range(len(pack.rows))]

        def of_pairs(values: Tensor, weight: float = 0.0) -> Term:
            return Term(torch.zeros_like(sums).index_copy(0, sides[0], values), counts, step.groups, weight)

        terms = {
            "preference_loss": of_pairs(self._pair_losses(scores, lengths), weight=1.0),
            "margin": of_pairs(rewards[0] - rewards[1]),
            "accuracy": of_pairs((rewards[0] > rewards[1]).float()),
            "chosen_reward": of_pairs(rewards[0]),
            "rejected_reward": of_pairs(rewards[1]),
            "chosen_log_prob": of_pairs(sums.detach()[sides[0]]),
            "rejected_log_prob": of_pairs(sums.detach()[sides[1]]),
        }
        terms["preference_loss"].worst = terms["preference_loss"].sums
        if self.sft_weight:
            labels = [row.labels if row.variant == 0 else 0 for row in pack.rows]
            is_chosen = upload(np.array(labels) > 0, sums.device)
            terms["sft_loss"] = Term(-sums * is_chosen, labels, pack.extras["chosen_labels"], self.sft_weight)
        return terms

    def _pair_losses(self, scores: Tensor, lengths: Tensor) -> Tensor:
        """(2, pairs) each: the log-ratios to the reference, or without one the mean log-probabilities."""
        if self.kind == "ipo":
            means = scores / lengths
            return (means[0] - means[1] - 1 / (2 * self.beta)) ** 2
        if self.kind == "orpo":
            log_odds = scores - torch.log(-torch.expm1(scores.clamp(max=-1e-7)))
            return -self.beta * logsigmoid(log_odds[0] - log_odds[1])
        margin = self.beta * (scores[0] - scores[1])
        if self.kind == "simpo":
            margin = margin - self.gamma
        if self.kind == "hinge":
            return (1 - margin).relu()
        return -(1 - self.label_smoothing) * logsigmoid(margin) - self.label_smoothing * logsigmoid(-margin)


def _cells(pack: Pack) -> tuple[list[int], list[int]]:
    """Of its rows in the table of the reference's scores."""
    return [row.number for row in pack.rows], [row.variant for row in pack.rows]


def _sums(scored: Scored) -> Tensor:
    return scored.by_row(scored.log_probs * scored.pack.label_weights)


def _pairs(pack: Pack) -> tuple[list[int], list[int]]:
    """Where the two sides of each pair are among the pack's rows. A validation row may have no rejected side."""
    chosen = {row.place: number for number, row in enumerate(pack.rows) if row.variant == 0}
    rejected = {row.place: number for number, row in enumerate(pack.rows) if row.variant == 1}
    return [chosen[place] for place in rejected], list(rejected.values())

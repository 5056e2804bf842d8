"""Supervised fine-tuning."""

from vl_lightning.objectives.base import Objective, Scored, Term, Terms
from vl_lightning.pack import StepTotals


class SFT(Objective):
    """The cross-entropy of the labels: the mean over all those of a step."""

    def loss(self, scored: Scored, step: StepTotals) -> Terms:
        labels = [row.labels for row in scored.pack.rows]
        losses = -scored.log_probs * scored.pack.label_weights
        surprises = -scored.log_probs.detach()
        worst = surprises.new_zeros(len(labels)).scatter_reduce(0, scored.pack.label_rows, surprises, "amax")
        return {
            "loss": Term(scored.by_row(losses), labels, step.labels, worst=worst),
            "token_accuracy": Term(scored.by_row(scored.correct), labels, step.labels, weight=0.0),
        }

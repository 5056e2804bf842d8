"""Kahneman-Tversky optimisation: learns from answers that are each marked good or bad."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from vl_lightning.data.row import Row
from vl_lightning.data.sample import Sample
from vl_lightning.errors import RowError, UserError
from vl_lightning.objectives.base import Objective, Policy, Scored, Term, Terms
from vl_lightning.pack import Batch, StepTotals

_GOOD = ("true", "1", "1.0", "yes", "good", "up", "desirable")
_BAD = ("false", "0", "0.0", "-1", "-1.0", "no", "bad", "down", "undesirable")
_NOTES = {True: "the answer is marked good", False: "the answer is marked bad"}


class KTO(Objective):
    """Raises good answers above a baseline, and lowers bad ones below it.

    Args:
        beta: Scales an answer's log-probability over that under the weights that the run started from.
        good_weight: Of the good answers' loss.
        bad_weight: Of the bad answers' loss.
        label: The key that says whether an answer is good. Null: `label` or `kto_tag`.
    """

    uses_reference = True

    def __init__(
        self, beta: float = 0.1, *, good_weight: float = 1.0, bad_weight: float = 1.0, label: str | None = None
    ) -> None:
        if not min(beta, good_weight, bad_weight) > 0:
            raise UserError("model.objective: beta, good_weight and bad_weight must be above 0.")
        self.beta = beta
        self.good_weight = good_weight
        self.bad_weight = bad_weight
        self.columns = (label,) if label else ("label", "kto_tag")

    def variants(self, row: Row) -> list[Row]:
        marks = {str(value).strip().lower() for value in row.columns(self.columns).values()}
        is_good = marks <= set(_GOOD)
        if not marks or not is_good and not marks <= set(_BAD):
            detail = f"`{'` or `'.join(self.columns)}` is {' and '.join(sorted(marks))[:60] or 'missing'}"
            remedy = "Write true or false, or name the key in model.objective.label. Pairs are for DPO."
            raise RowError("no thumb", detail, remedy)
        last = max((place for place, turn in enumerate(row.turns) if turn.role == "assistant"), default=len(row.turns))
        prompt = [replace(turn, weight=0.0, openings=()) for turn in row.turns[:last]]
        turns = (*prompt, *row.turns[last : last + 1])
        return [replace(row, turns=turns, values={"good": is_good}, notes=(*row.notes, _NOTES[is_good]))]

    def review(self, notes: Mapping[str, int], rows_in_step: int) -> list[str]:
        if rows_in_step < 2:
            raise UserError("KTO takes its baseline from the other rows of a step. Raise data.global_batch_size.")
        good = notes.get(_NOTES[True], 0)
        bad = notes.get(_NOTES[False], 0)
        if not good or not bad:
            return [f"Every answer is marked {'good' if good else 'bad'}. KTO does better with both kinds."]
        balance = self.good_weight * good / (self.bad_weight * bad)
        if 0.99 <= balance <= 1.34:
            return []
        least = self.bad_weight * bad / good
        return [
            f"{good:,} good answers weigh {balance:.3g} times as much as {bad:,} bad ones, and KTO does best at 1 to "
            f"1.33. Set model.objective.good_weight from {least:.3g} to {1.33 * least:.3g}."
        ]

    def prepare(self, batches: list[Batch], policy: Policy) -> None:
        """The baseline: how much likelier than at the start a prompt is followed by the answer to another."""
        samples = [sample for batch in batches for sample in batch.samples]
        by_rank = policy.from_every_rank([(sample.number, _answer(sample)) for sample in samples])
        answers = dict(answer for of_rank in by_rank for answer in of_rank)
        numbers = sorted(answers)
        previous = dict(zip(numbers, np.roll(numbers, 1).tolist(), strict=True))
        mismatched = [_answered(sample, answers[previous[sample.number]]) for sample in samples if len(numbers) > 1]

        reference = [values.sum() for values in policy.log_probs_of(samples + mismatched, reference=True)]
        present = [values.sum() for values in policy.log_probs_of(mismatched)]
        gains = (torch.stack(present) - torch.stack(reference[len(samples) :])).tolist() if mismatched else []
        gains = [gain for of_rank in policy.from_every_rank(gains) for gain in of_rank]
        baseline = max(0.0, sum(gains) / len(gains)) if gains else 0.0
        for batch in batches:
            of_rows = [reference[row.place] for row in batch.pack.rows]
            batch.pack.extras |= {"reference": torch.stack(of_rows)} if of_rows else {}
            batch.pack.extras["baseline"] = baseline
            del reference[: len(batch.samples)]

    def loss(self, scored: Scored, step: StepTotals) -> Terms:
        gains = scored.by_row(scored.log_probs) - scored.values("reference")  # (rows,)
        baseline = scored.pack.extras["baseline"]
        is_good = scored.values("good") > 0
        above = self.beta * (gains - baseline)
        losses = torch.where(is_good, self.good_weight * (-above).sigmoid(), self.bad_weight * above.sigmoid())
        rewards = self.beta * gains.detach()
        unweighted = torch.where(is_good, -above, above).sigmoid()
        good = [row.values["good"] for row in scored.pack.rows]
        every = [1] * len(good)
        return {
            "loss": Term(losses, every, step.rows, worst=unweighted),
            "baseline": Term(torch.full_like(rewards, baseline), every, step.rows, weight=0.0),
            "good_reward": Term(rewards * is_good, good, step.rows, weight=0.0),
            "bad_reward": Term(rewards * ~is_good, [1 - mark for mark in good], step.rows, weight=0.0),
        }


def _answer(sample: Sample) -> np.ndarray:
    """(2, tokens): its ids and labels."""
    return np.stack([sample.input_ids, sample.labels])[:, sample.prompt_length :]


def _answered(sample: Sample, answer: np.ndarray) -> Sample:
    prompt = np.stack([sample.input_ids, sample.labels])[:, : sample.prompt_length]
    input_ids, labels = np.concatenate([prompt, answer], axis=1)
    return replace(sample, input_ids=input_ids, labels=labels, weights=None)

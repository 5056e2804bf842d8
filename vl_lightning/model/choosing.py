"""Logits -> tokens."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vl_lightning.data.vocabulary import Vocabulary
from vl_lightning.model.constraint import Constraint
from vl_lightning.model.decoding import Draft
from vl_lightning.options import Generation
from vl_lightning.pack import upload

_BLOCK = 128
_NEVER = -1e30  # finite, so that its product with a weight of 0 is 0


class Chooser:
    """With `rated`, each token comes with the model's own log-probability, whatever the options do to the choice."""

    def __init__(self, options: Generation, vocabulary: Vocabulary, rated: bool = False) -> None:
        self._options = options
        self._vocabulary = vocabulary
        self._rated = rated
        self._constraint = None if options.schema is None else Constraint(options.schema, vocabulary)
        self._banned: Tensor | None = None
        self._seen: Tensor | None = None

    @property
    def looks_at_each_token(self) -> bool:
        """Then `prepare` holds for one step only."""
        return self._constraint is not None

    def prepare(self, drafts: Sequence[Draft | None], steps: int, device: torch.device) -> None:
        """For so many further tokens of these slots."""
        if self._constraint:
            assert steps == 1
            self._constraint.prepare(drafts, device)
        uniform = np.zeros((steps, len(drafts), 1), np.float32)
        seen = []
        for slot, draft in enumerate(drafts):
            if draft:
                numbers = draft.uniform[len(draft.ids) :][:steps]
                uniform[: len(numbers), slot, 0] = numbers
            if draft and draft.prompt_ids:
                seen += [(slot, token) for token in {*draft.prompt_ids, *draft.ids}]
        self._uniform = upload(uniform, device)
        self._seen_so_far = upload(np.array(seen), device) if seen else None
        self._seen = None

    def __call__(self, logits: Tensor, step: int) -> tuple[Tensor, list[Tensor]]:
        """(slots, vocabulary) -> their tokens. If those are drawn, also their log-probabilities and the entropies."""
        unchanged = logits.log_softmax(dim=1) if self._rated else None
        allowed = self._constraint.allowed(logits) if self._constraint else None
        if self._seen_so_far is not None:
            logits = self._penalised(logits, self._seen_so_far)
        if allowed is not None:
            logits = logits.masked_fill(~allowed, _NEVER)
        figures: list[Tensor] = []
        if self._options.temperature:
            ids, figures = self._drawn(logits, self._uniform[step])
        else:
            ids = logits.argmax(dim=1, keepdim=True)
        if self._seen is not None:
            self._seen.scatter_(1, ids, True)
        return ids[:, 0], figures if unchanged is None else [unchanged.gather(1, ids)]

    def _penalised(self, logits: Tensor, seen_so_far: Tensor) -> Tensor:
        if self._seen is None:
            self._seen = torch.zeros_like(logits, dtype=torch.bool)
            self._seen.view(-1).index_fill_(0, seen_so_far[:, 0] * logits.shape[1] + seen_so_far[:, 1], True)
        penalty = self._options.repetition_penalty
        return torch.where(self._seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)

    def _drawn(self, logits: Tensor, uniform: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Overwrites the logits. The log-probabilities are as training has them: with no token left out."""
        options = self._options
        if self._banned is None:
            self._banned = upload(np.flatnonzero(self._vocabulary.banned(logits.shape[1])), logits.device)
        if options.temperature != 1:
            logits /= options.temperature
        of_banned = logits.index_select(1, self._banned)
        largest = logits.index_fill_(1, self._banned, _NEVER).amax(dim=1, keepdim=True)
        weights = logits.sub_(largest).exp()
        total = weights.sum(dim=1, keepdim=True)
        with torch.autocast(logits.device.type, enabled=False):
            entropies = total.log() - torch.bmm(weights[:, None], logits[:, :, None])[:, 0] / total
        ids = _at_quantile(self._likeliest(weights), uniform)
        log_total = torch.logaddexp(total.log(), of_banned.logsumexp(dim=1, keepdim=True) - largest)
        return ids, [logits.gather(1, ids) - log_total, entropies]

    def _likeliest(self, weights: Tensor) -> Tensor:
        options = self._options
        if options.top_k:
            least = weights.topk(min(options.top_k, weights.shape[1])).values[:, -1:]
            weights = weights.masked_fill(weights < least, 0)
        if options.top_p < 1:
            ordered, order = weights.sort(dim=1, descending=True)
            cumulative = ordered.cumsum(dim=1)
            is_past = cumulative - ordered >= options.top_p * cumulative[:, -1:]
            weights = weights.scatter(1, order, ordered.masked_fill(is_past, 0))
        return weights


def _at_quantile(weights: Tensor, uniform: Tensor) -> Tensor:
    """(slots, vocabulary) and (slots, 1) -> (slots, 1). First among blocks, since a running sum of all ids is slow."""
    lacking = -weights.shape[1] % _BLOCK
    blocks = (F.pad(weights, (0, lacking)) if lacking else weights).unflatten(1, (-1, _BLOCK))
    sums = blocks.sum(dim=2)
    block, rest = _search(sums, uniform * sums.sum(dim=1, keepdim=True))
    within, _ = _search(blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0], rest)
    return block * _BLOCK + within


def _search(weights: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Where the running sum passes each target, and what is left of it there. Rounding never lands on a weight of 0."""
    before = weights.cumsum(dim=1) - weights
    candidates = (before <= targets) & (weights > 0)
    places = (candidates * torch.arange(1, weights.shape[1] + 1, device=weights.device)).argmax(dim=1, keepdim=True)
    return places, (targets - before.gather(1, places)).clamp(min=0)

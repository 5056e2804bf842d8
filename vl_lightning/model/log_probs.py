"""The log-probability of each label, with its gradient, from a chunk of logits at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from vl_lightning.model.lean import compute_dtype

CHUNK_LOGITS = 1 << 26


class LogProbs(nn.Module):
    """Shares the output matrix as a parameter of its own, so that ZeRO-3 gathers it once for all chunks."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(
        self,
        hidden: Tensor,
        labels: Tensor,
        rows: Tensor | None = None,
        row_ids: Tensor | None = None,
        temperature: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """(labels, hidden) -> each label's log-probability, and 1 where it is the top guess. Both are fp32.

        `rows` take the place of the matrix's rows `row_ids`.
        """
        hidden = hidden if temperature == 1 else hidden / temperature
        return _LogProbs.apply(hidden, self.weight, rows, row_ids, labels, torch.is_grad_enabled())


class _LogProbs(torch.autograd.Function):
    """A label depends on one hidden state, so forward keeps its gradient there, and backward only scales it.

    The logits are computed again only where the matrix or some of its rows train.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, matrix: Tensor, rows: Any, row_ids: Any, labels: Tensor, learns: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.dtype = dtype = compute_dtype(matrix)
        log_probs, correct = (hidden.new_empty(len(labels), dtype=torch.float32) for _ in range(2))
        directions = torch.zeros_like(hidden, dtype=torch.float32)
        weights = matrix.to(dtype)
        for chunk, logits in _logits(hidden, weights, rows, row_ids):
            wanted = labels[chunk, None]
            correct[chunk] = logits.argmax(dim=1) == labels[chunk]
            log_probs[chunk] = _softmax_in_place(logits, wanted)
            if learns and ctx.needs_input_grad[0]:
                of_matrix, of_rows = _slopes(logits, wanted, row_ids, dtype)
                directions[chunk] = of_matrix @ weights
                if rows is not None:
                    directions[chunk] += of_rows @ rows.to(dtype)
        trains_output = any(ctx.needs_input_grad[1:3])
        ctx.save_for_backward(directions, *(hidden, matrix, rows, row_ids, labels) if trains_output else ())
        ctx.mark_non_differentiable(correct)
        return log_probs, correct

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        directions, *inputs = ctx.saved_tensors
        grad_matrix = grad_rows = None
        if inputs:
            hidden, matrix, rows, row_ids, labels = inputs
            grad_matrix = torch.zeros_like(matrix, dtype=torch.float32) if ctx.needs_input_grad[1] else None
            grad_rows = torch.zeros_like(rows, dtype=torch.float32) if ctx.needs_input_grad[2] else None
            for chunk, logits in _logits(hidden, matrix.to(ctx.dtype), rows, row_ids):
                wanted = labels[chunk, None]
                _softmax_in_place(logits, wanted)
                slopes = _slopes(logits, wanted, row_ids, ctx.dtype)
                states = (hidden[chunk] * grad[chunk, None]).to(ctx.dtype)
                for total, slope in zip((grad_matrix, grad_rows), slopes, strict=True):
                    if total is not None:
                        total += slope.T @ states
        return directions * grad[:, None], grad_matrix, grad_rows, None, None, None


def _logits(hidden: Tensor, matrix: Tensor, rows: Tensor | None, row_ids: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk of the labels, with its (chunk, vocabulary) logits in fp32."""
    size = max(1, CHUNK_LOGITS // len(matrix))
    for start in range(0, len(hidden), size):
        states = hidden[start : start + size].to(matrix.dtype)
        logits = (states @ matrix.T).float()
        if rows is not None:
            logits.index_copy_(1, row_ids, (states @ rows.to(matrix.dtype).T).float())
        yield slice(start, start + size), logits


def _softmax_in_place(logits: Tensor, wanted: Tensor) -> Tensor:
    """Turns logits into probabilities, and returns log p(wanted). A second copy would set a step's peak memory."""
    logits -= logits.amax(dim=1, keepdim=True)
    of_wanted = logits.gather(1, wanted)
    totals = logits.exp_().sum(dim=1, keepdim=True)
    logits /= totals
    return (of_wanted - totals.log())[:, 0]


def _slopes(probs: Tensor, wanted: Tensor, row_ids: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """d log p(wanted) / d logits, for the matrix's logits and for those of the rows. Overwrites `probs`."""
    slopes = probs.neg_().scatter_(1, wanted, 1.0, reduce="add").to(dtype)
    if row_ids is None:
        return slopes, slopes[:, :0]
    of_rows = slopes.index_select(1, row_ids)
    return slopes.index_fill_(1, row_ids, 0), of_rows

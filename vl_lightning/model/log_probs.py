"""Each label's log-probability, and whatever else a loss reads from its logits, a chunk of logits at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vl_lightning.model.lean import compute_dtype

CHUNK_LOGITS = 1 << 26
_COPIES_IN_A_READER = 4  # its chunks are this much smaller, as autograd keeps several tensors of their size

Reader = Callable[[Tensor, slice], Tensor]
"""(the logits of a chunk of labels, which labels) -> (chunk,). Each value must follow from its own label's logits."""


@dataclass
class Logits:
    """Those of a pack's labels, without gradient. `logits[chunk]` computes some: (chunk, vocabulary), in fp32."""

    states: Tensor
    matrix: Tensor
    rows: Tensor | None = None
    row_ids: Tensor | None = None
    """`rows` take the place of these rows of the matrix."""

    def __getitem__(self, chunk: slice) -> Tensor:
        states = self.states[chunk].to(self.matrix.dtype)
        logits = (states @ self.matrix.T).float()
        if self.rows is not None and self.row_ids is not None:
            logits.index_copy_(1, self.row_ids, (states @ self.rows.to(states.dtype).T).float())
        return logits

    def chunks(self, most_logits: int) -> Iterator[tuple[slice, Tensor]]:
        size = max(1, most_logits // len(self.matrix))
        for start in range(0, len(self.states), size):
            chunk = slice(start, start + size)
            yield chunk, self[chunk]

    def log_probs(self, labels: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """As `LogProbs` gives them."""
        return _LogProbs.apply(self.states / temperature, self.matrix, self.rows, self.row_ids, labels, False)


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
        reader: Reader | None = None,
    ) -> tuple[Tensor, ...]:
        """(labels, hidden) -> each label's log-probability, and 1 where it is the top guess. Both are fp32.

        `rows` take the place of the matrix's rows `row_ids`. With a `reader`, its values come third. It is given the
        logits as they are, whatever the `temperature`.
        """
        if reader:
            learns = torch.is_grad_enabled()
            return _ReadLogits.apply(hidden, self.weight, rows, row_ids, labels, learns, temperature, reader)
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
        for chunk, logits in Logits(hidden, weights, rows, row_ids).chunks(CHUNK_LOGITS):
            wanted = labels[chunk, None]
            correct[chunk] = logits.argmax(dim=1) == labels[chunk]
            log_probs[chunk] = _softmax_in_place(logits, wanted)
            if learns and ctx.needs_input_grad[0]:
                directions[chunk] = _to_states(_parted(_slopes(logits, wanted), row_ids, dtype), weights, rows)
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
            for chunk, logits in Logits(hidden, matrix.to(ctx.dtype), rows, row_ids).chunks(CHUNK_LOGITS):
                wanted = labels[chunk, None]
                _softmax_in_place(logits, wanted)
                slopes = _parted(_slopes(logits, wanted), row_ids, ctx.dtype)
                _add_to_weights((grad_matrix, grad_rows), slopes, hidden[chunk] * grad[chunk, None])
        return directions * grad[:, None], grad_matrix, grad_rows, None, None, None


class _ReadLogits(torch.autograd.Function):
    """Likewise for a reader's values. Backward computes the logits again also if a loss uses the log-probabilities."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        matrix: Tensor,
        rows: Any,
        row_ids: Any,
        labels: Tensor,
        learns: bool,
        temperature: float,
        reader: Reader,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.dtype = compute_dtype(matrix)
        ctx.temperature = temperature
        ctx.reader = reader
        log_probs, correct, values = (hidden.new_empty(len(labels), dtype=torch.float32) for _ in range(3))
        directions = torch.zeros_like(hidden, dtype=torch.float32)
        weights = matrix.to(ctx.dtype)
        for chunk, logits in Logits(hidden, weights, rows, row_ids).chunks(CHUNK_LOGITS // _COPIES_IN_A_READER):
            if learns and ctx.needs_input_grad[0]:
                values[chunk], slopes = _read(reader, logits, chunk)
                directions[chunk] = _to_states(_parted(slopes, row_ids, ctx.dtype), weights, rows)
            else:
                values[chunk] = reader(logits, chunk)
            correct[chunk] = logits.argmax(dim=1) == labels[chunk]
            log_probs[chunk] = _softmax_in_place(logits.div_(temperature), labels[chunk, None])
        ctx.save_for_backward(directions, hidden, matrix, rows, row_ids, labels)
        ctx.mark_non_differentiable(correct)
        ctx.set_materialize_grads(False)
        return log_probs, correct, values

    @staticmethod
    def backward(ctx: Any, of_log_probs: Tensor | None, _: None, of_values: Tensor | None) -> tuple[Tensor | None, ...]:
        directions, hidden, matrix, rows, row_ids, labels = ctx.saved_tensors
        grad_hidden = torch.zeros_like(directions) if of_values is None else directions * of_values[:, None]
        grad_matrix = torch.zeros_like(matrix, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_rows = torch.zeros_like(rows, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        totals = (grad_matrix, grad_rows)
        trains_output = any(ctx.needs_input_grad[1:3])
        if trains_output or of_log_probs is not None:
            weights = matrix.to(ctx.dtype)
            for chunk, logits in Logits(hidden, weights, rows, row_ids).chunks(CHUNK_LOGITS // _COPIES_IN_A_READER):
                if trains_output and of_values is not None:
                    slopes = _parted(_read(ctx.reader, logits, chunk)[1], row_ids, ctx.dtype)
                    _add_to_weights(totals, slopes, hidden[chunk] * of_values[chunk, None])
                if of_log_probs is not None:
                    wanted = labels[chunk, None]
                    _softmax_in_place(logits.div_(ctx.temperature), wanted)
                    slopes = _parted(_slopes(logits, wanted), row_ids, ctx.dtype)
                    scales = of_log_probs[chunk, None] / ctx.temperature
                    grad_hidden[chunk] += _to_states(slopes, weights, rows) * scales
                    _add_to_weights(totals, slopes, hidden[chunk] * scales)
        return grad_hidden, grad_matrix, grad_rows, None, None, None, None, None


def _read(reader: Reader, logits: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
    """Its values, and d value / d logits."""
    with torch.enable_grad():
        tracked = logits.detach().requires_grad_()
        values = reader(tracked, chunk)
        [slopes] = torch.autograd.grad(values.sum(), tracked)
    return values.detach(), slopes


def _softmax_in_place(logits: Tensor, wanted: Tensor) -> Tensor:
    """Turns logits into probabilities, and returns log p(wanted). A second copy would set a step's peak memory."""
    logits -= logits.amax(dim=1, keepdim=True)
    of_wanted = logits.gather(1, wanted)
    totals = logits.exp_().sum(dim=1, keepdim=True)
    logits /= totals
    return (of_wanted - totals.log())[:, 0]


def _slopes(probs: Tensor, wanted: Tensor) -> Tensor:
    """d log p(wanted) / d logits. Overwrites `probs`."""
    return probs.neg_().scatter_(1, wanted, 1.0, reduce="add")


def _parted(slopes: Tensor, row_ids: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Those of the matrix's logits, and those of the rows'."""
    slopes = slopes.to(dtype).contiguous()
    if row_ids is None:
        return slopes, slopes[:, :0]
    of_rows = slopes.index_select(1, row_ids)
    return slopes.index_fill_(1, row_ids, 0), of_rows


def _to_states(slopes: tuple[Tensor, Tensor], matrix: Tensor, rows: Tensor | None) -> Tensor:
    of_matrix, of_rows = slopes
    directions = (of_matrix @ matrix).float()
    return directions if rows is None else directions + of_rows @ rows.to(matrix.dtype)


def _add_to_weights(totals: tuple[Tensor | None, Tensor | None], slopes: tuple[Tensor, Tensor], states: Tensor) -> None:
    """To the gradients of the matrix and of the rows, where those train."""
    for total, slope in zip(totals, slopes, strict=True):
        if total is not None:
            total += slope.T @ states.to(slope.dtype)

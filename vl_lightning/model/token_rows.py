"""Embedding rows that train while their matrix stays frozen."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vl_lightning.families.backbone import wrap_forward


class TokenRows(nn.Module):
    ids: Tensor

    def __init__(self, ids: list[int], rows: Tensor) -> None:
        super().__init__()
        self.rows = nn.Parameter(rows)  # (ids, hidden)
        self.register_buffer("ids", torch.tensor(ids), persistent=False)

    def forward(self) -> Tensor:
        """Through a call, so that a sharded parameter is gathered."""
        return self.rows.clone()


def replace_rows(model: PreTrainedModel, inputs: TokenRows, outputs: TokenRows | None) -> None:
    wrap_forward(model.get_input_embeddings(), _embed, inputs)
    if outputs is not None:
        wrap_forward(model.lm_head, _logits, outputs)


def _embed(rows: TokenRows, forward: Callable[[Tensor], Tensor], input_ids: Tensor) -> Tensor:
    embeddings = forward(input_ids)
    is_new, place = (input_ids[..., None] == rows.ids).max(dim=-1)
    return torch.where(is_new[..., None], nn.functional.embedding(place, rows()).to(embeddings.dtype), embeddings)


def _logits(rows: TokenRows, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    logits = forward(hidden)
    return logits.index_copy(-1, rows.ids, (hidden @ rows().to(hidden.dtype).T).to(logits.dtype))

"""The decoder of a family whose attention cannot run over a pack."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from vl_lightning.families.backbone import Backbone
from vl_lightning.model.decoding import Draft, Prompts
from vl_lightning.model.history import History
from vl_lightning.pack import upload


class PaddedDecoder:
    """One pack's rows, padded, with the stock cache. It keeps no history."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._lines: dict[Draft, int] = {}
        """Each one's place in the batch."""

    def has_room(self) -> bool:
        return all(draft.is_done for draft in self._lines)

    def start(self, prompts: Prompts, drafts: list[Draft]) -> Tensor:
        pack = prompts.pack
        embeddings = prompts.embeddings
        rows = pack.visibility.rows()
        longest = max(map(len, rows))
        tokens = np.stack([np.pad(row, (longest - len(row), 0), constant_values=-1) for row in rows])
        places = upload(tokens.clip(min=0), embeddings.device)
        self._mask = upload(tokens >= 0, embeddings.device).long()
        self._cache = DynamicCache(config=self._backbone.language.config)
        self._positions = pack.positions[:, places]
        self._lines = {draft: draft.row for draft in drafts}
        return self._run(embeddings[0][places], pack.input_ids[places])

    def arrange(self, steps: int) -> list[Draft | None]:
        going = {draft: line for draft, line in self._lines.items() if not draft.is_done}
        lines = list(going.values()) or [0]
        if lines != list(range(len(self._mask))):
            kept = upload(np.array(lines), self._mask.device)
            self._positions = self._positions[:, kept]
            self._mask = self._mask[kept]
            self._cache.reorder_cache(kept)
        self._lines = {draft: line for line, draft in enumerate(going)}
        return [*going] or [None]

    def step(self, ids: Tensor) -> Tensor:
        self._positions = self._positions[..., -1:] + 1
        self._mask = F.pad(self._mask, (0, 1), value=1)
        return self._run(self._backbone.language.embed_tokens(ids[:, None]), ids[:, None])

    def claim(self, draft: Draft) -> History | None:
        return None

    def release(self, history: History) -> None:
        pass

    def _run(self, embeddings: Tensor, ids: Tensor) -> Tensor:
        return self._backbone.padded_hidden(embeddings, ids, self._positions, self._mask, self._cache)[:, -1]

"""Draws answers to packs of prompts: for validation, prediction, `ask` and GRPO."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vl_lightning.data.vocabulary import Vocabulary
from vl_lightning.families.backbone import Backbone
from vl_lightning.model import memory
from vl_lightning.model.choosing import Chooser
from vl_lightning.model.decoding import Decoder, Draft, Prompts
from vl_lightning.model.lean import compute_dtype
from vl_lightning.model.padded import PaddedDecoder
from vl_lightning.model.paged import PagedDecoder
from vl_lightning.model.pages import PAGE, page_dtype
from vl_lightning.model.token_step import Speedups, TokenStep
from vl_lightning.options import Generation
from vl_lightning.pack import Generated, Pack, upload

_TOKENS_BETWEEN_LOOKS = {"cpu": 1}  # elsewhere, a look at which samples have ended waits for the device
_USUAL_TOKENS_BETWEEN_LOOKS = 8
_MOST_SLOTS = 256


@dataclass
class Request:
    vocabulary: Vocabulary
    options: Generation
    seeds: list[list[int]]
    """For each pack, one for each of its rows' `place`s. With its copy's number, it decides a sample's draws."""
    copies: int = 1
    """Samples for each row."""
    all_ranks: Callable[[Any], list[Any]] | None = None
    """Given with sharded weights, where all ranks must make the same calls: exchanges a value."""
    rated: bool = False
    """The answers' log-probabilities are the model's own, for their confidence. Greedy answers have them too."""


class Sampler:
    """One request. Packs of prompts are taken up as there is room, and all their samples grow in one batch."""

    def __init__(self, backbone: Backbone, speedups: Speedups, request: Request, device: torch.device) -> None:
        self._backbone = backbone
        self._request = request
        self._options = request.options
        self._device = device
        self._chooser = Chooser(request.options, request.vocabulary, request.rated)
        self._pending: deque[tuple[Callable[[], Prompts], list[Draft]]] = deque()
        self.decoder: Decoder = PaddedDecoder(backbone)
        if backbone.packs_attention:
            step = TokenStep(backbone, speedups, is_sharded=request.all_ranks is not None)
            self.decoder = PagedDecoder(backbone, step, request.copies, *_limits(backbone, device))

    def answers(self, packs: Sequence[Pack], embedded: Callable[[int], Prompts]) -> list[list[list[Generated]]]:
        """By pack, row (in the order of their `place`s) and copy. `embedded` takes a pack's number."""
        by_pack = [self._drafts(pack, seeds) for pack, seeds in zip(packs, self._request.seeds, strict=True)]
        for number, drafts in enumerate(by_pack):
            self.add(partial(embedded, number), drafts)
        self.advance()
        return [self._by_place(pack, drafts) for pack, drafts in zip(packs, by_pack, strict=True)]

    def add(self, embedded: Callable[[], Prompts], drafts: list[Draft]) -> None:
        """A pack of prompts. Ranks that shard the weights must add as many."""
        self._pending.append((embedded, drafts))

    def advance(self, tokens: float = math.inf) -> None:
        """Until all drafts are done, or have grown by about so many tokens."""
        between_looks = _TOKENS_BETWEEN_LOOKS.get(self._device.type, _USUAL_TOKENS_BETWEEN_LOOKS)
        if self._chooser.looks_at_each_token:
            between_looks = 1
        while tokens > 0:
            while self._pending and all(self.on_all_ranks(self.decoder.has_room())):
                self._start(*self._pending.popleft())
            drafts = self.decoder.arrange(between_looks)
            left = max((draft.longest - len(draft.ids) for draft in drafts if draft), default=0)
            steps = max(self.on_all_ranks(min(left, between_looks)))
            if not steps:
                return
            ids = upload(np.array([draft.ids[-1] if draft else 0 for draft in drafts]), self._device)
            self._grow(drafts, steps, ids, self.decoder.step)
            tokens -= steps

    def on_all_ranks(self, value: Any) -> list[Any]:
        return self._request.all_ranks(value) if self._request.all_ranks else [value]

    def _drafts(self, pack: Pack, seeds: list[int]) -> list[Draft]:
        options = self._options
        ids = pack.input_ids.tolist() if options.repetition_penalty != 1 else []
        drafts = []
        for number, (row, tokens) in enumerate(zip(pack.rows, pack.visibility.rows(), strict=False)):
            prompt_ids = [ids[token] for token in tokens] if ids else []
            for copy in range(self._request.copies):
                uniform = random_numbers(seeds[row.place], copy, options)
                drafts.append(Draft(number, copy, uniform, prompt_ids, opening=row.opening, longest=options.longest))
        return drafts

    def _start(self, embedded: Callable[[], Prompts], drafts: list[Draft]) -> None:
        hidden = self.decoder.start(embedded(), drafts)
        rows = upload(np.array([draft.row for draft in drafts] or [0]), self._device)
        self._grow([*drafts] or [None], 1, rows, lambda rows: hidden.index_select(0, rows))

    def _grow(self, drafts: list[Draft | None], steps: int, ids: Tensor, step: Callable[[Tensor], Tensor]) -> None:
        """Waits for the device once, at the end. What a draft draws after its own end is dropped."""
        chooser = self._chooser
        chooser.prepare(drafts, steps, self._device)
        drawn = []
        for number in range(steps):
            ids, figures = chooser(self._backbone.model.lm_head(step(ids)).float(), number)
            # fp32 holds every id exactly
            drawn.append(torch.cat([ids[:, None].float(), *figures], dim=1))
        for draft, of_draft in zip(drafts, torch.stack(drawn, dim=1).tolist(), strict=True):
            for token, *log_prob_and_entropy in of_draft:
                if draft is None or draft.is_done:
                    break
                draft.ids.append(int(token))
                draft.log_probs += log_prob_and_entropy[:1]
                draft.entropies += log_prob_and_entropy[1:]
                is_full = len(draft.ids) == draft.longest
                draft.is_done = is_full or self._request.vocabulary.has_ended(draft.ids, self._options.stop)

    def _by_place(self, pack: Pack, drafts: list[Draft]) -> list[list[Generated]]:
        answers: list[list[Generated]] = [[] for _ in pack.rows]
        for draft in drafts:
            row = pack.rows[draft.row]
            drawn = (draft.ids, draft.log_probs, draft.entropies)
            answers[row.place].append(self._request.vocabulary.answer(*drawn, row.opening, self._options.stop))
        return answers


def random_numbers(seed: int, copy: int, options: Generation) -> np.ndarray:
    """All that a sample may need. They are drawn on the host from its own seed, so that no batch decides them."""
    return np.random.default_rng([seed, copy]).random(options.longest if options.temperature else 0, np.float32)


def _limits(backbone: Backbone, device: torch.device) -> tuple[int, int]:
    """The most slots and pages. Merged weights may take the last third of the memory."""
    room = memory.USABLE * memory.free_bytes(device)
    value_bytes = page_dtype(compute_dtype(backbone.language.embed_tokens.weight), device).itemsize
    of_slot = memory.sampling_bytes(backbone, 0, 1, 0, value_bytes)
    of_page = memory.sampling_bytes(backbone, 0, 1, PAGE, value_bytes) - of_slot
    return min(_MOST_SLOTS, max(1, int(room / 6 / of_slot))), int(room / 2 / max(of_page, 1))

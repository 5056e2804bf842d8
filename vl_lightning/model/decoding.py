"""Which samples grow together, and what the device holds of them."""

from collections import deque
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from vl_lightning.families.backbone import Backbone
from vl_lightning.families.passes import Kept, PackPass
from vl_lightning.model.pages import BLANK, PAGE, LayerPages, Pool, Routes, lane_routes, rounded_up
from vl_lightning.model.token_step import Slots, TokenStep
from vl_lightning.pack import Pack, upload


class Prompts(NamedTuple):
    """A pack of prompts, with its media in place."""

    pack: Pack
    embeddings: Tensor
    deeper_features: list[Tensor]


@dataclass(eq=False)
class Draft:
    """A sample in the making."""

    row: int
    """Of its prompt, in its pack."""
    copy: int
    uniform: np.ndarray
    """A random number for each token."""
    prompt_ids: list[int]
    """Only where a repetition penalty needs them."""
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    is_done: bool = False


class Decoder(Protocol):
    def has_room(self) -> bool:
        """For another pack of prompts."""

    def start(self, prompts: Prompts, drafts: list[Draft]) -> Tensor:
        """Returns the (rows, hidden) final states that the drafts' first tokens follow from."""

    def arrange(self, steps: int) -> list[Draft | None]:
        """Who is in each slot for so many steps. There is at least one slot, and no finished draft."""

    def step(self, ids: Tensor) -> Tensor:
        """Each slot's last token -> (slots, hidden) final states."""


@dataclass(eq=False)
class _Prompt:
    tokens: np.ndarray
    """Their places in its pack."""
    position: int
    """Of its last token. Text has the same on every axis."""
    states: dict[int, tuple[Tensor, ...]]
    keys_and_values: dict[int, tuple[Tensor, Tensor]] | None
    """Both are those of its whole pack, where rows share prefixes. The second go once it has pages."""
    pages: list[int] = field(default_factory=list)
    unfinished: int = 0

    @property
    def lacking(self) -> int:
        return -(-len(self.tokens) // PAGE) - len(self.pages)


@dataclass(eq=False)
class _Sample:
    draft: Draft
    prompt: _Prompt
    pages: list[int] = field(default_factory=list)


class PagedDecoder:
    """A finished sample frees its slot and pages for one that waits.

    No pages are reserved. If they would exceed `most_pages`, the youngest sample gives its own up, and begins again.
    """

    _routes: Routes

    def __init__(self, backbone: Backbone, step: TokenStep, copies: int, most_slots: int, most_pages: int) -> None:
        self._backbone = backbone
        self._step = step
        self._copies = copies
        self._most_slots = most_slots
        self._most_pages = most_pages
        self._pool = Pool()
        self._waiting: deque[_Sample] = deque()
        self._seated: dict[_Sample, int] = {}
        """Each one's slot, the oldest first."""
        self._size = 0
        self._states: dict[int, tuple[Tensor, ...]] = {}
        self._slots: Slots | None = None
        self._tables: list[Tensor] = []

    def has_room(self) -> bool:
        self._drop_finished()
        samples = len(self._seated) + len(self._waiting)
        pages = self._pool.used + sum(prompt.lacking for prompt in {sample.prompt for sample in self._waiting})
        return not samples or samples < self._most_slots and pages <= self._most_pages // 2

    def start(self, prompts: Prompts, drafts: list[Draft]) -> Tensor:
        pack, embeddings, deeper = prompts
        self._device = embeddings.device
        self._axes = len(pack.positions)
        kept = Kept()
        pack_pass = PackPass(pack, deeper, kept, is_pruned=True)
        hidden = self._backbone.hidden(embeddings, pack.positions, pack_pass=pack_pass)[0]
        ends = pack.visibility.own_bounds[1:] - 1
        positions = pack.positions[0].index_select(0, ends).tolist()
        rows = zip(pack.visibility.rows(), positions, strict=True)
        held = [_Prompt(tokens, position, kept.states, kept.keys_and_values) for tokens, position in rows]
        if not self._pool.layers:
            self._pool.shape_like(kept.keys_and_values)
        if not self._states:
            self._states = {layer: tuple(item[:0] for item in states) for layer, states in kept.states.items()}
        for draft in drafts:
            held[draft.row].unfinished += 1
            self._waiting.append(_Sample(draft, held[draft.row]))
        return hidden.index_select(0, ends)

    def arrange(self, steps: int) -> list[Draft | None]:
        self._drop_finished()
        coming: list[_Sample] = []
        prompts: dict[_Prompt, int] = {}  # the pages that each lacks
        while self._waiting and len(self._seated) + len(coming) < self._most_slots:
            prompt = self._waiting[0].prompt
            pages = self._pool.used + sum((prompts | {prompt: prompt.lacking}).values()) + len(coming)
            if (self._seated or coming) and pages > self._most_pages * 3 // 4:
                break
            prompts[prompt] = prompt.lacking
            coming.append(self._waiting.popleft())
        self._seat(coming)
        self._write_prompts([prompt for prompt, lacking in prompts.items() if lacking], spare=len(coming))
        self._give_pages(steps)
        self._upload()
        drafts: list[Draft | None] = [None] * self._size
        for sample, slot in self._seated.items():
            drafts[slot] = sample.draft
        return drafts

    def step(self, ids: Tensor) -> Tensor:
        slots = self._slots
        assert slots is not None
        pages, prompt_lengths, first_sampled, cursors = self._tables
        tokens = torch.arange(pages.shape[1] * PAGE, device=self._device)
        in_a_gap = (tokens >= prompt_lengths[:, None]) & (tokens < first_sampled[:, None])
        self._routes.mask.copy_(torch.where(in_a_gap | (tokens > cursors[:, None]), -torch.inf, 0.0)[:, None])
        self._routes.writes.copy_(pages.gather(1, cursors[:, None] // PAGE)[:, 0] * PAGE + cursors % PAGE)
        slots.ids.copy_(ids)
        hidden = self._step(slots)
        slots.positions.add_(1)
        cursors.add_(1)
        return hidden

    def _take_pages(self, count: int, spare: int = 0) -> deque[int]:
        if not self._pool.suits(count + spare):
            self._let_go()
            self._pool.resize(count + spare)
        return deque(self._pool.take(count))

    def _write_prompts(self, prompts: list[_Prompt], spare: int) -> None:
        """`spare` pages will be needed at once, for the first tokens."""
        if not prompts:
            return
        pages = self._take_pages(sum(prompt.lacking for prompt in prompts), spare)
        for _, neighbours in groupby(prompts, lambda prompt: id(prompt.keys_and_values)):
            of_pack = list(neighbours)
            keys_and_values = of_pack[0].keys_and_values or {}
            places = []
            for prompt in of_pack:
                prompt.pages = [pages.popleft() for _ in range(prompt.lacking)]
                prompt.keys_and_values = None
                in_pool = np.array(self._pool.places(prompt.pages))[:, None] * PAGE + np.arange(PAGE)
                places.append(np.stack([prompt.tokens, in_pool.ravel()[: len(prompt.tokens)]]))
            sources, targets = upload(np.concatenate(places, axis=1), self._device)
            for layer, states in keys_and_values.items():
                self._pool.write(layer, targets, [item.index_select(0, sources) for item in states])

    def _drop_finished(self) -> None:
        for sample in [sample for sample in (*self._seated, *self._waiting) if sample.draft.is_done]:
            self._seated.pop(sample, None)
            self._pool.release(sample.pages)
            sample.prompt.unfinished -= 1
            if not sample.prompt.unfinished:
                self._pool.release(sample.prompt.pages)
        self._waiting = deque(sample for sample in self._waiting if not sample.draft.is_done)

    def _seat(self, coming: list[_Sample]) -> None:
        size = rounded_up(max(1, len(self._seated) + len(coming)))
        if size > self._size or size <= self._size * 2 // 3:
            self._let_go()
            old = upload(np.array(list(self._seated.values()), np.int64), self._device)
            for layer, states in self._states.items():
                self._states[layer] = tuple(_with_rows(item.index_select(0, old), size) for item in states)
            self._seated = {sample: slot for slot, sample in enumerate(self._seated)}
            self._size = size
        free = sorted(set(range(self._size)) - set(self._seated.values()))
        self._seated |= zip(coming, free, strict=False)
        for of_pack in {id(sample.prompt.states): sample.prompt.states for sample in coming}.values():
            pairs = [(self._seated[sample], sample.draft.row) for sample in coming if sample.prompt.states is of_pack]
            slots, rows = upload(np.array(pairs).T, self._device)
            for layer, states in of_pack.items():
                for held, item in zip(self._states[layer], states, strict=True):
                    held.index_copy_(0, slots, item.index_select(0, rows))

    def _give_pages(self, steps: int) -> None:
        def lacking(sample: _Sample) -> int:
            return -(-(len(sample.draft.ids) - 1 + steps) // PAGE) - len(sample.pages)

        while len(self._seated) > 1 and self._pool.used + sum(map(lacking, self._seated)) > self._most_pages:
            youngest, _ = self._seated.popitem()
            self._pool.release(youngest.pages)
            for drawn in (youngest.draft.ids, youngest.draft.log_probs, youngest.draft.entropies):
                del drawn[1:]
            self._waiting.appendleft(youngest)
        pages = self._take_pages(sum(map(lacking, self._seated)))
        for sample in self._seated:
            sample.pages += [pages.popleft() for _ in range(lacking(sample))]

    def _let_go(self) -> None:
        """Of tensors that are about to be replaced, and of the graph that reads them."""
        self._slots = None
        self._step.forget_shapes()

    def _upload(self) -> None:
        """Into the tensors that the step has been reading, while they have the right shapes."""
        longest = max((len(sample.prompt.pages) + len(sample.pages) for sample in self._seated), default=1)
        pages = np.full((self._size, rounded_up(longest + 1)), BLANK)
        facts = np.zeros((5, self._size), np.int64)
        for sample, slot in self._seated.items():
            prompt = sample.prompt
            places = self._pool.places(prompt.pages + sample.pages)
            pages[slot, : len(places)] = places
            first = len(prompt.pages) * PAGE
            drawn = len(sample.draft.ids)
            facts[:, slot] = len(prompt.tokens), first, first + drawn - 1, prompt.position + drawn, sample.draft.copy
        config = self._backbone.language.config
        sharers = config.num_attention_heads // config.num_key_value_heads
        routes = lane_routes(pages, facts[4], self._pool.size, self._copies, sharers)
        readers, table, inverse, by_slot, facts_there = (upload(item, self._device) for item in (*routes, pages, facts))
        self._tables = [by_slot, *facts_there[:3]]
        positions = facts_there[3].repeat(self._axes, 1)
        if self._slots is not None and self._routes.table.shape == table.shape:
            self._routes.readers.copy_(readers)
            self._routes.table.copy_(table)
            self._routes.inverse.copy_(inverse)
            self._slots.positions.copy_(positions)
            return
        self._let_go()
        mask = table.new_zeros(self._size, 1, pages.shape[1] * PAGE, dtype=torch.float32)
        is_key = upload(np.array([[[True]], [[False]]]), self._device)
        self._routes = Routes(readers, table, inverse, table.new_zeros(self._size), mask, is_key)
        self._slots = Slots(table.new_zeros(self._size), positions, {}, self._states)
        for layer, held in self._pool.layers.items():
            self._slots.attentions[layer] = LayerPages(held, self._routes)


def _with_rows(tensor: Tensor, count: int) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(count - len(tensor), *tensor.shape[1:])])


class PaddedDecoder:
    """For a family whose attention cannot run over a pack: one pack's rows, padded, with the stock cache."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._lines: dict[Draft, int] = {}
        """Each one's place in the batch."""

    def has_room(self) -> bool:
        return all(draft.is_done for draft in self._lines)

    def start(self, prompts: Prompts, drafts: list[Draft]) -> Tensor:
        pack, embeddings, _ = prompts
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

    def _run(self, embeddings: Tensor, ids: Tensor) -> Tensor:
        return self._backbone.padded_hidden(embeddings, ids, self._positions, self._mask, self._cache)[:, -1]

"""Which samples grow together, and what the device holds of them."""

from collections import deque
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from vl_lightning.families.backbone import Backbone
from vl_lightning.families.passes import Kept, PackPass
from vl_lightning.model.decoding import Draft, Prompts
from vl_lightning.model.history import History, past_of
from vl_lightning.model.pages import BLANK, PAGE, LayerPages, Pool, Routes, lane_routes, rounded_up
from vl_lightning.model.token_step import Slots, TokenStep
from vl_lightning.pack import upload


@dataclass(eq=False)
class _Prompt:
    tokens: np.ndarray
    """Their places in its pack."""
    position: int
    """Of its last token. Text has the same on every axis."""
    states: dict[int, tuple[Tensor, ...]]
    keys_and_values: dict[int, tuple[Tensor, Tensor]] | None
    """Both are those of its whole pack, where rows share prefixes. The second go once it has pages."""
    history: History
    """What comes before `tokens`. Its pages are shared or copied when the prompt gets its own."""
    pages: list[int] = field(default_factory=list)
    unfinished: int = 0

    @property
    def length(self) -> int:
        return len(self.history) + len(self.tokens)

    @property
    def lacking(self) -> int:
        return 0 if self.pages else -(-self.length // PAGE) - self.history.whole_pages


@dataclass(eq=False)
class _Sample:
    draft: Draft
    prompt: _Prompt
    pages: list[int] = field(default_factory=list)


class PagedDecoder:
    """A finished sample frees its slot and pages for one that waits.

    No pages are reserved. If they would exceed `most_pages`, histories are dropped, and then the youngest sample gives
    its own up, and begins again.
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
        self._histories: dict[Draft, History] = {}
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
        pack, embeddings, deeper, histories = prompts
        self._device = embeddings.device
        self._axes = len(pack.positions)
        kept = Kept()
        pack_pass = PackPass(pack, deeper, kept, is_pruned=True)
        positions = pack.positions
        if histories:
            pack_pass.past = past_of(histories, pack.visibility, self._pool)
            offsets = np.repeat([history.position for history in histories], pack.visibility.row_lengths)
            positions = positions + upload(offsets, self._device)
        hidden = self._backbone.hidden(embeddings, positions, pack_pass=pack_pass)[0]
        ends = pack.visibility.own_bounds[1:] - 1
        held = []
        for row, (tokens, position) in enumerate(
            zip(pack.visibility.rows(), positions[0].index_select(0, ends).tolist(), strict=True)
        ):
            history = histories[row] if histories else History()
            held.append(_Prompt(tokens, position, kept.states, kept.keys_and_values, history))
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

    def claim(self, draft: Draft) -> History | None:
        self._drop_finished()
        return self._histories.pop(draft, None)

    def release(self, history: History) -> None:
        self._pool.release(history.pages)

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
            written = []
            copied = []
            for prompt in of_pack:
                history = prompt.history
                further = [pages.popleft() for _ in range(prompt.lacking)]
                prompt.pages = self._pool.share(history.pages[: history.whole_pages]) + further
                prompt.keys_and_values = None
                in_pool = self._pool.token_places(prompt.pages)
                written.append(np.stack([prompt.tokens, in_pool[len(history) : prompt.length]]))
                unshared = slice(history.whole_pages * PAGE, len(history))
                copied.append(np.stack([history.places(self._pool)[unshared], in_pool[unshared]]))
                self.release(history)
            if any(places.size for places in copied):
                self._pool.copy(*upload(np.concatenate(copied, axis=1), self._device))
            sources, targets = upload(np.concatenate(written, axis=1), self._device)
            for layer, states in keys_and_values.items():
                self._pool.write(layer, targets, [item.index_select(0, sources) for item in states])

    def _drop_finished(self) -> None:
        for sample in [sample for sample in (*self._seated, *self._waiting) if sample.draft.is_done]:
            prompt = sample.prompt
            if sample.draft.goes_on:
                self._write_prompts([prompt] if prompt.lacking else [], spare=0)  # it has ended with its first token
                self._histories[sample.draft] = self._history_of(sample)
            self._seated.pop(sample, None)
            self._pool.release(sample.pages)
            prompt.unfinished -= 1
            if not prompt.unfinished:
                self._pool.release(prompt.pages)
                self.release(prompt.history)
        self._waiting = deque(sample for sample in self._waiting if not sample.draft.is_done)
        while self._histories and self._pool.used > self._most_pages * 3 // 4:
            self.release(self._histories.popitem()[1])

    def _history_of(self, sample: _Sample) -> History:
        """A slot's recurrent states run on past its sample's end, so with those the history ends with the prompt."""
        prompt = sample.prompt
        sampled = 0 if self._states else len(sample.draft.ids) - 1  # the last token has not been through the model
        pages = self._pool.share(prompt.pages + sample.pages[: -(-sampled // PAGE)])
        tokens = np.append(np.arange(prompt.length), len(prompt.pages) * PAGE + np.arange(sampled))
        row = slice(sample.draft.row, sample.draft.row + 1)
        states = {layer: tuple(item[row] for item in of_layer) for layer, of_layer in prompt.states.items()}
        return History(pages, tokens, prompt.length // PAGE, prompt.position + 1 + sampled, states)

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
            facts[:, slot] = prompt.length, first, first + drawn - 1, prompt.position + drawn, sample.draft.copy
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

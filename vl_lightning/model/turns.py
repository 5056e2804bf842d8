"""Draws the turns of episodes as they ask. Only what is new in a turn goes through the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from vl_lightning.batching.feature_cache import FeatureCache
from vl_lightning.batching.repacking import Repacker
from vl_lightning.data.sample import Sample
from vl_lightning.model.attention import require_within_window
from vl_lightning.model.decoding import Draft, Prompts
from vl_lightning.model.history import History
from vl_lightning.model.network import Network
from vl_lightning.model.sampling import Request, Sampler, random_numbers
from vl_lightning.pack import IGNORE, Pack
from vl_lightning.rollouts.engine import Drawn
from vl_lightning.rollouts.local import Call

_ROUND = 16  # tokens. The episodes that have asked meanwhile share a pass.
_HISTORY_TOKENS_FOR_ONE = 8  # a pass holds one layer of a history at a time


@dataclass
class _Row:
    """What is to go through the model, for one call or for the copies of a prompt."""

    sample: Sample
    history: History
    calls: list[Call] = field(default_factory=list)


class TurnSampler:
    """The `Drawer` of one set of episodes. With `keep`, the repacker gets the vision features, for later passes."""

    def __init__(
        self,
        network: Network,
        repacker: Repacker,
        cache: FeatureCache | None,
        keep: bool,
        request: Request,
        goes_on: bool,
    ) -> None:
        self._network = network
        self._repacker = repacker
        self._prompts: Callable[[Pack], Prompts] = partial(network.prompts, cache=cache, keep=keep)
        self._request = request
        self._goes_on = goes_on
        self._sampler = Sampler(network.backbone, network.speedups, request, repacker.device)
        self._growing: dict[Call, Draft] = {}
        self._last: dict[int, tuple[Call, Draft]] = {}
        """By episode."""

    def on_any_rank(self, is_so: bool) -> bool:
        return any(self._sampler.on_all_ranks(is_so))

    def forget(self, episode: int) -> None:
        if history := self._claim(episode):
            self._sampler.decoder.release(history)

    def grow(self, calls: Sequence[Call]) -> list[tuple[Call, Drawn]]:
        if self.on_any_rank(bool(calls)):
            self._take_up(calls)
        if self.on_any_rank(bool(self._growing)):
            self._network.advance(self._sampler, _ROUND)
        ended = []
        for call in [call for call, draft in self._growing.items() if draft.is_done]:
            draft = self._growing.pop(call)
            self._last[call.episode] = call, draft
            ended.append((call, Drawn(draft.ids, draft.log_probs, draft.entropies)))
        return ended

    def _take_up(self, calls: Sequence[Call]) -> None:
        whole: dict[object, _Row] = {}
        continued = []
        for call in sorted(calls, key=lambda call: (call.seed, call.copy)):
            prompt = call.prompt
            longest = len(prompt.input_ids) + call.options.longest
            require_within_window(self._network.model.config, longest, "A prompt with max_new_tokens")
            if history := self._history_for(call):
                continued.append(_Row(self._after(history, prompt), history, [call]))
                continue
            group = call.episode // self._request.copies
            same = (group, prompt.input_ids.tobytes(), *(item.key for item in prompt.media))
            whole.setdefault(same, _Row(self._after(History(), prompt), History())).calls.append(call)
        self._add([*whole.values()], self._repacker, self._request.options.longest)
        unshared = replace(self._repacker, packer=replace(self._repacker.packer, share_prefixes=False))
        past = max((len(row.history) for row in continued), default=0)
        self._add(continued, unshared, self._request.options.longest + past // _HISTORY_TOKENS_FOR_ONE)

    def _claim(self, episode: int) -> History | None:
        return self._sampler.decoder.claim(self._last.pop(episode)[1]) if episode in self._last else None

    def _history_for(self, call: Call) -> History | None:
        """If its prompt goes on from its last turn."""
        if call.episode not in self._last:
            return None
        earlier, draft = self._last[call.episode]
        ids = np.append(earlier.prompt.input_ids, draft.ids)
        if np.array_equal(call.prompt.input_ids[: len(ids)], ids):
            return self._claim(call.episode)
        self.forget(call.episode)
        return None

    def _after(self, history: History, prompt: Sample) -> Sample:
        spans = self._repacker.packer.frontend.media_spans(prompt)
        media = [item for item, first, _ in spans if first >= len(history)]
        ids = prompt.input_ids[len(history) :]
        return Sample(ids, np.full(len(ids), IGNORE), media, prompt_length=len(ids))

    def _add(self, rows: list[_Row], repacker: Repacker, further_tokens: int) -> None:
        copies = max((len(row.calls) for row in rows), default=1)
        for pack, places in repacker.to_answer([row.sample for row in rows], copies, further_tokens):
            in_pack = [rows[places[packed.place]] for packed in pack.rows]
            drafts = [self._draft(call, number) for number, row in enumerate(in_pack) for call in row.calls]
            histories = [row.history for row in in_pack if row.history]
            self._sampler.add(partial(self._embedded, pack, histories), drafts)

    def _draft(self, call: Call, row: int) -> Draft:
        options = call.options
        self._growing[call] = Draft(
            row,
            call.episode % self._request.copies,
            random_numbers(call.seed, call.copy, options),
            call.prompt.input_ids.tolist() if options.repetition_penalty != 1 else [],
            opening=call.prompt.opening,
            longest=options.longest,
            goes_on=self._goes_on,
        )
        return self._growing[call]

    def _embedded(self, pack: Pack, histories: list[History]) -> Prompts:
        prompts = self._prompts(pack)
        self._repacker.take_media(pack)
        return prompts._replace(histories=histories)

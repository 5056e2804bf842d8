"""Draws answers to packs of prompts: for validation, prediction, `ask` and GRPO."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from vl_lightning.data.frontend import Markers
from vl_lightning.data.vocabulary import Vocabulary
from vl_lightning.families.backbone import Backbone
from vl_lightning.model.decoding import Decoder, PackedDecoder, PaddedDecoder, Prompts
from vl_lightning.model.memory import full_shape
from vl_lightning.options import Generation
from vl_lightning.pack import Generated, upload

_TOKENS_BETWEEN_LOOKS = {"cpu": 1}  # elsewhere, a look at which samples have ended waits for the device
_USUAL_TOKENS_BETWEEN_LOOKS = 8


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


def generation_arguments(tokenizer: PreTrainedTokenizerBase, markers: Markers, options: Generation) -> dict[str, Any]:
    """For stock `generate`. Every setting is given, because the published configs sample and penalise by default."""
    samples = options.temperature > 0
    end_ids = tokenizer.convert_tokens_to_ids(list(markers.ends))
    return {
        "max_new_tokens": options.longest,
        "do_sample": samples,
        "temperature": options.temperature if samples else 1.0,
        "top_p": options.top_p if samples else 1.0,
        "top_k": options.top_k if samples else None,
        "repetition_penalty": options.repetition_penalty,
        "eos_token_id": end_ids,
        "pad_token_id": end_ids[-1],
        "use_cache": True,
    }


def draw(
    backbone: Backbone, prompts: Sequence[Prompts], seeds: Sequence[int | None], request: Request
) -> list[Generated]:
    """`seeds` has one for each segment of the packs, and None for a filler's. Each gets `copies` samples."""
    copies = request.copies
    steps = request.options.longest
    count = len(seeds) * copies
    device = prompts[0].embeddings.device
    decoder: Decoder = (PackedDecoder if backbone.packs_attention else PaddedDecoder)(backbone, prompts, copies, steps)
    chooser = _Chooser(request, prompts, seeds, full_shape(backbone.model.lm_head.weight)[0])
    ends = upload(np.array(request.vocabulary.ends), device)
    tokens = torch.zeros(steps, count, dtype=torch.long, device=device)
    figures = torch.zeros(steps, count, 2, device=device)  # log-probability and entropy
    live = torch.arange(count, device=device)
    ended = upload(np.repeat([seed is None for seed in seeds], copies), device)
    between_looks = _TOKENS_BETWEEN_LOOKS.get(device.type, _USUAL_TOKENS_BETWEEN_LOOKS)
    for step in range(steps):
        ids, of_ids = chooser(backbone.model.lm_head(decoder.hidden).float(), live, step)
        tokens[step].index_copy_(0, live, ids)
        if of_ids is not None:
            figures[step].index_copy_(0, live, of_ids)
        ended = ended | (ids[:, None] == ends).any(dim=1)
        if step == steps - 1:
            break
        if (step + 1) % between_looks == 0:
            going = np.flatnonzero(np.logical_not(ended.tolist()))
            if not any(request.all_ranks(len(going)) if request.all_ranks else [len(going)]):
                break
            going = going if len(going) else np.arange(1)  # one stays, to keep step with the other ranks
            if len(going) < len(live):
                decoder.keep(going)
                kept = upload(going, device)
                live = live[kept]
                ended = ended[kept]
                ids = ids[kept]
        decoder.step(ids)
    openings = [opening for pack, _, _ in prompts for opening in [row.opening for row in pack.rows] or [""]]
    by_sample = figures.permute(1, 2, 0).tolist() if request.options.temperature else [((), ())] * count
    answers = []
    for sample, (drawn, (log_probs, entropies)) in enumerate(zip(tokens.T.tolist(), by_sample, strict=True)):
        answers.append(request.vocabulary.answer(drawn, log_probs, entropies, openings[sample // copies]))
    return answers


class _Chooser:
    """Logits -> tokens. All random numbers are drawn beforehand, on the host, from each sample's own seed."""

    def __init__(self, request: Request, prompts: Sequence[Prompts], seeds: Sequence[int | None], size: int) -> None:
        self._options = options = request.options
        device = prompts[0].embeddings.device
        self._seen: Tensor | None = None
        if options.temperature:
            generators = [np.random.default_rng([seed or 0, copy]) for seed in seeds for copy in range(request.copies)]
            uniform = np.stack([generator.random(options.longest, np.float32) for generator in generators])
            self._uniform = upload(uniform, device)
            self._banned = upload(request.vocabulary.banned(size), device)
        if options.repetition_penalty != 1:
            rows = [
                row
                for pack, _, _ in prompts
                for row in pack.input_ids[pack.visibility.visible].split(pack.visibility.row_lengths)
            ]
            self._seen = torch.zeros(len(rows), size, dtype=torch.bool, device=device)
            for seen, row in zip(self._seen, rows, strict=True):
                seen.index_fill_(0, row, True)
            self._seen = self._seen.repeat_interleave(request.copies, dim=0)

    def __call__(self, logits: Tensor, live: Tensor, step: int) -> tuple[Tensor, Tensor | None]:
        """(live samples, vocabulary) -> their tokens. If those are drawn, also their log-probability and entropy."""
        if self._seen is not None:
            penalty = self._options.repetition_penalty
            logits = torch.where(self._seen[live], torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        figures = None
        if self._options.temperature:
            ids, figures = self._drawn(logits, self._uniform[:, step][live])
        else:
            ids = logits.argmax(dim=1)
        if self._seen is not None:
            self._seen.view(-1).index_fill_(0, live * logits.shape[1] + ids, True)
        return ids, figures

    def _drawn(self, logits: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        options = self._options
        scaled = logits / options.temperature
        logits = scaled.masked_fill(self._banned, -torch.inf)
        if options.top_k:
            least = logits.topk(min(options.top_k, logits.shape[1])).values[:, -1:]
            logits = logits.masked_fill(logits < least, -torch.inf)
        probabilities = logits.softmax(dim=1)
        if options.top_p < 1:
            ordered, order = probabilities.sort(dim=1, descending=True)
            ordered = ordered.masked_fill(ordered.cumsum(dim=1) - ordered >= options.top_p, 0)
            probabilities = probabilities.scatter(1, order, ordered / ordered.sum(dim=1, keepdim=True))
        cumulative = probabilities.cumsum(dim=1)
        ids = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
        ids = ids.clamp(max=logits.shape[1] - 1)
        # Rounding in the sum could land on a token that has no probability.
        ids = torch.where(probabilities.gather(1, ids)[:, 0] > 0, ids[:, 0], probabilities.argmax(dim=1))
        log_probs = scaled.log_softmax(dim=1).gather(1, ids[:, None])  # as training has them: with no token left out
        return ids, torch.cat([log_probs, torch.special.entr(probabilities).sum(dim=1, keepdim=True)], dim=1)

"""Rows -> lines of predictions, in batches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from vl_lightning.batching.packing import Loaded, Packer
from vl_lightning.data.sample import Sample
from vl_lightning.errors import RowError
from vl_lightning.inference.acting import played
from vl_lightning.inference.voice import Voice
from vl_lightning.metrics.predictions import prediction_record
from vl_lightning.model.network import Network
from vl_lightning.model.sampling import Request
from vl_lightning.options import Generation
from vl_lightning.pack import Generated, Pack, moved
from vl_lightning.rollouts import Rollouts

Line = dict[str, Any]

_PACK_TOKENS = 8192
_TOKENS_ANSWERED_TOGETHER = 8 * _PACK_TOKENS


@contextmanager
def inferring(network: Network, dtype: torch.dtype) -> Iterator[None]:
    """Afterwards a live module trains on as before."""
    was_training = network.training
    autocast = torch.autocast(network.model.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)
    try:
        with torch.no_grad(), autocast:
            network.eval()
            yield
    finally:
        network.train(was_training)


@contextmanager
def naming_row(place: int | None) -> Iterator[None]:
    """Says which row of a list is bad. None is for a row that came alone."""
    try:
        yield
    except RowError as error:
        if place is None:
            raise
        raise RowError(f"rows[{place}]: {error.kind}", error.detail, error.remedy) from error


def runs_of(samples: Iterable[Sample], most_tokens: int) -> Iterator[list[Sample]]:
    """In their order. Each counts as long as the longest of its run, since some families pad them to that."""
    run: list[Sample] = []
    longest = 0
    for sample in samples:
        length = len((sample.prompt or sample).input_ids)
        if run and max(longest, length) * (len(run) + 1) > most_tokens:
            yield run
            run = []
            longest = 0
        run.append(sample)
        longest = max(longest, length)
    if run:
        yield run


def packs_of(samples: Sequence[Sample], packer: Packer, device: torch.device, is_list: bool = True) -> Iterator[Pack]:
    """Each is decoded when it is asked for. A sample's `number` is its place in the caller's list."""
    for run in runs_of(samples, _PACK_TOKENS):
        yield moved(packer.pack(run, _decoded(run, is_list)), device)


def _decoded(samples: list[Sample], is_list: bool) -> Loaded:
    loaded = {}
    for sample in samples:
        with naming_row(sample.number if is_list else None):
            for item in sample.media:
                if item.key not in loaded:
                    loaded[item.key] = (item.load(), False)
    return loaded


def answered(
    network: Network,
    voice: Voice,
    samples: Sequence[Sample],
    options: Generation,
    rollouts: Rollouts | None,
    is_list: bool,
) -> list[Line]:
    """Within `inferring`. Only the pixels of the rows that grow together are held at a time."""
    encoder = voice.encoder
    shares_prefixes = is_list and network.backbone.packs_attention
    packer = Packer(encoder.frontend, shares_prefixes, encoder.head_tokens, True, with_prompts=encoder.token_loss)
    numbered = [replace(sample, number=place) for place, sample in enumerate(samples)]
    rater = voice.rater(options, rollouts.agent.names if rollouts and rollouts.agent else None)
    lines = []
    for together in runs_of(numbered, _TOKENS_ANSWERED_TOGETHER):
        packs = list(packs_of(together, packer, network.model.device, is_list)) if network.heads or not rollouts else []
        answers: dict[int, Generated] = {}
        if rollouts:
            answers = played(network, voice, rollouts, together, options)
        elif encoder.token_loss:
            answers = _drawn(network, voice, packs, options)
        of_heads = _head_predictions(network, packs) if network.heads else {}
        for sample in together:
            assert sample.exchange is not None
            answer = answers.get(sample.number)
            line = {} if sample.exchange.id is None else {"id": sample.exchange.id}
            line |= prediction_record(sample.exchange, answer, of_heads.get(sample.number, {}))
            rater.rate(line, answer)
            lines.append(line)
    return lines


def _head_predictions(network: Network, packs: list[Pack]) -> dict[int, dict[str, Any]]:
    """By the rows' numbers, and then by head."""
    predictions = {}
    for pack in packs:
        by_head = network(pack=pack, predict=True, with_hidden=False).head_predictions
        for place, row in enumerate(pack.rows):
            predictions[row.number] = {name: values[place] for name, values in by_head.items()}
    return predictions


def _drawn(network: Network, voice: Voice, packs: list[Pack], options: Generation) -> dict[int, Generated]:
    """By the rows' numbers. Seeds come from torch's generator, one for each row in turn."""
    seeds = [[int(torch.randint(1 << 62, ())) if options.temperature else 0 for _ in pack.rows] for pack in packs]
    request = Request(voice.encoder.vocabulary, options, seeds, options.answers, rated=True)
    answers = {}
    for pack, by_place in zip(packs, network.sample(packs, None, request, keep=True), strict=True):
        for row in pack.rows:
            first, *others = by_place[row.place]
            answers[row.number] = first._replace(others=others)
    return answers

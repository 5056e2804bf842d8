"""The model and the run, as an objective sees them when it prepares a step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vl_lightning.batching.pace import run_seed
from vl_lightning.batching.sampler import Splitter
from vl_lightning.data.index import COLUMNS
from vl_lightning.data.sample import Sample
from vl_lightning.datamodule import VLDataModule
from vl_lightning.files import seed_of
from vl_lightning.model.network import Network
from vl_lightning.model.sampling import Request, Vocabulary
from vl_lightning.options import Generation
from vl_lightning.pack import Batch, Generated, Pack, moved
from vl_lightning.strategies.placement import from_every_rank, placement_of
from vl_lightning.strategies.reference import Reference
from vl_lightning.training.gallery import write_samples
from vl_lightning.training.output import Output
from vl_lightning.training.settings import Settings
from vl_lightning.training.tally import Tally

_STEPS_BETWEEN_SAMPLES = 25


class RunPolicy:
    """The `Policy` of one split."""

    from_every_rank = staticmethod(from_every_rank)

    def __init__(
        self,
        split: str,
        network: Network,
        settings: Settings,
        data: VLDataModule,
        tally: Tally,
        reference: Reference | None,
        state: dict[str, Tensor],
    ) -> None:
        self._split = split
        self._network = network
        self._objective = settings.objective
        self._data = data
        self._tally = tally
        self._reference = reference
        self._placement = placement_of(data.trainer.strategy)
        self._dataset = data.dataset(split)
        self._cache = data.feature_caches[split]
        self.is_training = split == "train"
        self.rank = data.trainer.global_rank
        self.seed = run_seed()
        self.step = data.trainer.global_step if self.is_training else tally.step
        self.step_in_epoch = data.pace.position()[1] if self.is_training else 0
        self.total_steps = data.pace.total_steps if data.trainer.state.fn == "fit" else 0
        self.state = state
        self.rows = len(self._dataset)
        self.rows_change = self.is_training and data.transform is not None
        self.has_other_losses = bool(network.heads or settings.router_loss_weight)
        # Features serve the later passes too, unless those need a gradient, or other weights, in the tower.
        self._keeps_features = self._network.tower.is_frozen or not (self.is_training or reference)

    def prepare(self, batches: list[Batch]) -> None:
        """Generates the answers of an evaluation, and lets the objective prepare."""
        was_training = self._network.training
        try:
            with torch.no_grad():
                self._network.eval()
                if batches[0].pack.prompts:
                    self._answer(batches)
                if self._split != "predict":
                    self._objective.prepare(batches, self)
        finally:
            self._network.train(was_training)
            torch.clear_autocast_cache()  # its copies of the weights have no gradient

    def _answer(self, batches: list[Batch]) -> None:
        seeds = [[seed_of(self.seed, number) for number in _numbers(batch.pack)] for batch in batches]
        for batch, answers in zip(batches, self.sample(batches, self._data.generation, 1, seeds), strict=True):
            batch.answers = [answer for [answer] in answers]

    def sample(
        self, batches: Sequence[Batch], options: Generation, copies: int, seeds: list[list[int]]
    ) -> list[list[list[Generated]]]:
        data, is_sharded = self._data, self._placement.shards_weights
        vocabulary = Vocabulary(data.encoder.chat.tokenizer, data.frontend.markers)
        request = Request(vocabulary, options, seeds, copies, from_every_rank if is_sharded else None)
        return self._network.sample([batch.pack for batch in batches], self._cache, request, self._keeps_features)

    def log_probs(self, batches: Sequence[Batch], reference: bool = False) -> list[Tensor]:
        options = {"cache": self._cache, "temperature": self._objective.temperature}
        with self._reference_weights() if reference else nullcontext():
            return [self._network(pack=it.pack, keep=self._keeps_features, **options).log_probs for it in batches]

    @contextmanager
    def _reference_weights(self) -> Iterator[None]:
        assert self._reference is not None, "An objective that asks for the reference must set uses_reference."
        self._reference.swap(self._placement)
        try:
            yield
        finally:
            self._reference.swap(self._placement)

    def repack(self, batches: Sequence[Batch], groups: Sequence[Sequence[tuple[int, Sample]]]) -> list[list[int]]:
        data, samples = self._data, [item for group in groups for item in group]
        columns = np.zeros(len(samples), COLUMNS)
        columns["tokens"] = [len(sample.input_ids) for _, sample in samples]
        columns["prefix_tokens"] = [sample.prompt_length for _, sample in samples]
        columns["prefix_key"] = np.repeat(np.arange(len(groups)) + 1, [len(group) for group in groups])
        splitter = Splitter(columns, data.max_pack_tokens, 1, data.shares_prefixes, data.prefix_cost)
        loaded = {key: entry for batch in batches for key, entry in _loaded(batch.pack).items()}
        packer, places = data.packer(data.encoder), []
        for batch, (_, held) in zip(batches, splitter.split(np.arange(len(samples)), len(batches)), strict=True):
            batch.pack = moved(packer.pack([samples[place] for place in held], loaded), batch.pack.input_ids.device)
            places.append([held[row.place] for row in batch.pack.rows])
        return places

    def where(self, number: int) -> str:
        return self._dataset.where(number)

    def log(self, figures: dict[str, float]) -> None:
        self._tally.figures |= figures

    def show(self, groups: list[dict[str, Any]]) -> None:
        output = Output(self._data.trainer)
        is_last = self.step + self._objective.updates >= self.total_steps
        if output.writes and (is_last or self.step % _STEPS_BETWEEN_SAMPLES < self._objective.updates):
            write_samples(output.folder, self.step, groups, self._dataset)


def _numbers(pack: Pack) -> list[int]:
    return [number for _, number in sorted({(row.place, row.number) for row in pack.rows})]


def _loaded(pack: Pack) -> dict[str, tuple[Tensor, bool]]:
    """A pack's media, as the packer takes them."""
    decoded = [item for item in pack.media if item.features is None]
    patches = () if pack.pixels is None else pack.pixels.split([prod(item.grid) for item in decoded])
    loaded = {item.key: (own, False) for item, own in zip(decoded, patches, strict=True)}
    return loaded | {item.key: (item.features, True) for item in pack.media if item.features is not None}

"""Packs samples that came about within a step, from the media that its loaded packs hold already."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np
import torch
from torch import Tensor

from vl_lightning.batching.packing import Packer
from vl_lightning.batching.sampler import Splitter
from vl_lightning.data.sample import Sample
from vl_lightning.data.scanning import COLUMNS, key_of
from vl_lightning.pack import IGNORE, Pack, moved, upload

Placed = tuple[Pack, list[int]]
"""A pack, and for each `place` in it the sample's place among all."""


@dataclass
class Repacker:
    """`largest` gives the largest of a number over the ranks that must run as many packs."""

    packer: Packer
    max_tokens: int
    prefix_cost: float
    device: torch.device
    largest: Callable[[int], int]
    _loaded: dict[str, tuple[Tensor, bool]] = field(default_factory=dict)

    def take_media(self, pack: Pack) -> None:
        """Its features, or else its patches."""
        decoded = [item for item in pack.media if item.features is None]
        patches = () if pack.pixels is None else pack.pixels.split([prod(item.grid) for item in decoded])
        for item, of_item in zip(decoded, patches, strict=True):
            self._loaded.setdefault(item.key, (of_item, False))
        self._loaded |= {item.key: (item.features, True) for item in pack.media if item.features is not None}

    def take_features(self, other: "Repacker") -> None:
        self._loaded |= {key: loaded for key, loaded in other._loaded.items() if loaded[1]}

    def give_features(self, pack: Pack) -> None:
        """In place of its patches, if all of them are known."""
        known = [self._loaded.get(item.key) for item in pack.media]
        features = [loaded[0] for loaded in known if loaded and loaded[1]]
        if len(features) == len(pack.media):
            pack.pixels = None
            for item, of_item in zip(pack.media, features, strict=True):
                item.features = of_item

    def pack(self, samples: Sequence[Sample]) -> Pack:
        for item in (item for sample in samples for item in sample.media):
            if item.key not in self._loaded:  # only a teacher or an episode was shown it
                values, are_features = item.loaded or (item.load(), False)
                self._loaded[item.key] = upload(values, self.device), are_features
        return moved(self.packer.pack(samples, self._loaded), self.device)

    def to_score(self, samples: Sequence[Sample], least: int = 0, most: int | None = None) -> list[Placed]:
        """As few packs as fit, within these bounds. The samples of a row share its prompt."""
        columns = np.zeros(len(samples), COLUMNS)
        columns["tokens"] = [len(sample.input_ids) for sample in samples]
        columns["prefix_tokens"] = [sample.prompt_length for sample in samples]
        columns["prefix_key"] = [sample.number + 1 for sample in samples]
        return self._split(samples, columns, least, most)

    def to_read(self, samples: Sequence[Sample]) -> list[Placed]:
        """As few packs as fit. Samples that are the same through their prompt's last picture share that."""
        columns = np.zeros(len(samples), COLUMNS)
        for place, sample in enumerate(samples):
            first_label = int((sample.labels != IGNORE).argmax()) or len(sample.labels)
            spans = [span for span in self.packer.frontend.media_spans(sample) if span[2] <= first_label]
            shared = spans[-1][2] if spans else sample.prompt_length
            columns["tokens"][place] = len(sample.input_ids)
            columns["prefix_tokens"][place] = shared
            columns["prefix_key"][place] = key_of(repr([span[0].key for span in spans]), sample.input_ids[:shared])
        return self._split(samples, columns, 0, None)

    def to_answer(self, prompts: Sequence[Sample], copies: int, longest: int) -> list[Placed]:
        """Each pack has room for what will be drawn. Prompts about the same media stay together."""
        columns = np.zeros(len(prompts), COLUMNS)
        lengths = np.array([len(prompt.input_ids) for prompt in prompts])
        columns["tokens"] = lengths * (1 + (copies - 1) * self.prefix_cost) + copies * longest
        columns["prefix_key"] = [key_of(prompt.media[0].key) if prompt.media else 0 for prompt in prompts]
        return self._split(prompts, columns, 0, None)

    def _split(self, samples: Sequence[Sample], columns: np.ndarray, least: int, most: int | None) -> list[Placed]:
        splitter = Splitter(columns, self.max_tokens, 1, self.packer.share_prefixes, self.prefix_cost)
        places = np.arange(len(samples))
        count = splitter.fewest_packs(places) if len(samples) else 0
        count = max(least, self.largest(count))
        count = count if most is None else min(count, most)
        return [(self.pack([samples[place] for place in held]), held) for _, held in splitter.split(places, count)]

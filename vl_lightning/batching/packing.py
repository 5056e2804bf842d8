"""Samples -> Pack: rows end to end, with each common prefix and each image or video once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from vl_lightning.data.frontend import Frontend
from vl_lightning.data.sample import Media, Sample
from vl_lightning.pack import IGNORE, Pack, PackedMedia, PackedRow, PixelStats, Segment, Visibility, normalize

_LEAST_SHARED_TEXT = 32  # a shorter prefix saves less than its separate attention costs

Loaded = Mapping[str, tuple[Tensor, bool]]
"""By media key: the cached features and True, or the patches and False."""


@dataclass
class _Placed:
    place: int
    number: int
    sample: Sample
    identity: np.ndarray
    """(tokens, 1 + axes): the token's id, or for media a negative number of its own, then its positions."""
    in_pack: np.ndarray = field(init=False)


@dataclass
class Packer:
    frontend: Frontend
    share_prefixes: bool = True
    head_tokens: dict[str, int] = field(default_factory=dict)
    with_frames: bool = False
    with_prompts: bool = False

    def pack(self, samples: Sequence[Sample], loaded: Loaded) -> Pack:
        """No samples give a filler."""
        media = {item.key: item for sample in samples for item in sample.all_media}
        pack = self._of_text(samples, media)
        pack.pixels, pack.pixel_stats = _pixels([item for item in media.values() if not loaded[item.key][1]], loaded)
        for key, item in media.items():
            tokens = self.frontend.tokens(item.grid)
            features = loaded[key][0] if loaded[key][1] else None
            pack.media.append(PackedMedia(key, item.is_video, item.grid, tokens, item.seconds_per_step, features))
        if self.with_prompts:  # also for a filler, since sharded ranks generate together
            pack.prompts = self._of_text([sample.prompt or sample for sample in samples], media)
        return pack

    def _of_text(self, samples: Sequence[Sample], media: dict[str, Media]) -> Pack:
        sizes = [self.frontend.tokens(item.grid) for item in media.values()]
        first_source = dict(zip(media, np.cumsum([0, *sizes]).tolist(), strict=False))
        filler = [Sample(np.zeros(2, np.int64), np.full(2, IGNORE), [])]
        rows = [
            _Placed(place, sample.number, variant, self._identity(variant, first_source))
            for place, sample in enumerate(samples or filler)
            for variant in (sample, *sample.others)
        ]
        if self.share_prefixes:
            rows.sort(key=lambda row: row.identity.tobytes())  # rows that share the most become neighbours
        visibility, identity, input_ids = self._lay_out(rows)

        labelled = [row.sample.label_places for row in rows]
        pairs = list(zip(rows, labelled, strict=True))
        label_positions = np.concatenate([row.in_pack[places - 1] for row, places in pairs])
        weights = [np.ones(len(at)) if row.sample.weights is None else row.sample.weights[at] for row, at in pairs]
        packed_rows = [self._packed_row(row, len(places)) for row, places in pairs if samples]
        last_positions = np.array([row.in_pack[-1] for row in rows])
        read = [label_positions, last_positions, *([row.end, *row.tokens.values()] for row in packed_rows)]
        read += [row.frames.flatten().numpy() for row in packed_rows if row.frames is not None]
        media_positions = np.flatnonzero(identity[:, 0] < 0)
        return Pack(
            input_ids=torch.from_numpy(input_ids),
            positions=torch.from_numpy(identity[:, 1:].T.copy()),
            visibility=visibility,
            rows=packed_rows,
            media=[],
            pixels=None,
            pixel_stats=None,
            media_positions=torch.from_numpy(media_positions),
            media_sources=torch.from_numpy(-1 - identity[media_positions, 0]),
            label_positions=torch.from_numpy(label_positions),
            label_ids=torch.from_numpy(np.concatenate([row.sample.labels[places] for row, places in pairs])),
            label_weights=torch.from_numpy(np.concatenate(weights)).float(),
            label_rows=torch.from_numpy(np.repeat(np.arange(len(rows)), [len(places) for places in labelled])),
            last_positions=torch.from_numpy(last_positions[: len(packed_rows)]),
            read_positions=torch.from_numpy(np.unique(np.concatenate([[0], *read]))),
            extras=_named_values([row.sample for row in rows]),
        )

    def _identity(self, sample: Sample, first_source: dict[str, int]) -> np.ndarray:
        content = sample.input_ids.copy()
        if sample.media:
            sources = [first_source[item.key] + np.arange(self.frontend.tokens(item.grid)) for item in sample.media]
            content[self.frontend.media_positions(sample.input_ids)] = -1 - np.concatenate(sources)
        return np.column_stack([content, self.frontend.positions(sample).T])

    def _lay_out(self, rows: list[_Placed]) -> tuple[Visibility, np.ndarray, np.ndarray]:
        """Sets each row's `in_pack`. Returns the visibility, and the identity and id of each token in the pack."""
        segments = []
        identities = []
        ids = []
        length = 0
        for previous, row in zip([None, *rows], rows, strict=False):
            shared = _shared_length(previous.identity, row.identity) if previous and self.share_prefixes else 0
            added = np.arange(length, length + len(row.identity) - shared)
            row.in_pack = np.concatenate([previous.in_pack[:shared], added]) if previous else added
            segments.append(Segment(len(added), shared))
            identities.append(row.identity[shared:])
            ids.append(row.sample.input_ids[shared:])
            length += len(added)
        visibility = Visibility(
            segments,
            visible=torch.from_numpy(np.concatenate([row.in_pack for row in rows])),
            own_bounds=torch.tensor([0, *(segment.length for segment in segments)]).cumsum(0).int(),
            row_bounds=torch.tensor([0, *(len(row.in_pack) for row in rows)]).cumsum(0).int(),
        )
        return visibility, np.concatenate(identities), np.concatenate(ids)

    def _packed_row(self, row: _Placed, labels: int) -> PackedRow:
        sample = row.sample
        prompt = sample.input_ids[: sample.prompt_length]
        found = {token: np.flatnonzero(prompt == token_id) for token, token_id in self.head_tokens.items()}
        tokens = {token: int(row.in_pack[places[-1]]) for token, places in found.items() if len(places)}
        end = int(row.in_pack[sample.prompt_length - 1])
        packed = PackedRow(
            row.number,
            labels,
            sample.targets,
            end,
            tokens,
            exchange=sample.exchange,
            opening=sample.opening,
            place=row.place,
            variant=sample.variant,
            columns=sample.columns,
            values=sample.values,
        )
        if not self.with_frames:
            return packed
        slots = row.in_pack[self.frontend.media_positions(sample.input_ids)]
        for item in sample.media:
            of_item, slots = np.split(slots, [self.frontend.tokens(item.grid)])
            if item.is_video:
                frames = torch.from_numpy(of_item.reshape(item.grid[0], -1))
                return replace(packed, frames=frames, times=item.times, interval=item.interval)
        return packed


def _named_values(samples: list[Sample]) -> dict[str, Tensor]:
    """In the order of the pack's rows and labels. A sample that lacks a name has NaN, which stops the run."""
    named = {}
    for name in {name: None for sample in samples for name in sample.values}:
        named[name] = np.array([sample.values.get(name, np.nan) for sample in samples])
    for name in {name: None for sample in samples for name in sample.token_values}:
        parts = []
        for sample in samples:
            by_token = sample.token_values.get(name, np.full(len(sample.labels), np.nan))
            parts.append(by_token[sample.label_places])
        named[name] = np.concatenate(parts)
    return {name: torch.from_numpy(values).float() for name, values in named.items()}


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    limit = min(len(first), len(second) - 1)  # every row keeps a token of its own
    differences = np.flatnonzero((first[:limit] != second[:limit]).any(axis=1))
    length = int(differences[0]) if len(differences) else limit
    return length if length >= _LEAST_SHARED_TEXT or (second[:length, 0] < 0).any() else 0


def _pixels(media: list[Media], loaded: Loaded) -> tuple[Tensor | None, PixelStats | None]:
    if not media:
        return None, None
    if all(item.stats == media[0].stats for item in media):
        return torch.cat([loaded[item.key][0] for item in media]), media[0].stats
    return torch.cat([normalize(loaded[item.key][0], item.stats) for item in media]), None

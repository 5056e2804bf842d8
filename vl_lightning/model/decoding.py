"""The state of samples that grow a token at a time. A prompt's keys and values are held once for all its samples."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from vl_lightning.families.backbone import Backbone, Kept, PackPass
from vl_lightning.pack import Pack, upload


class Prompts(NamedTuple):
    """A pack of prompts, with its media in place."""

    pack: Pack
    embeddings: Tensor
    deeper_features: list[Tensor]


class Decoder(Protocol):
    """Sample s continues row s // copies of the packs."""

    hidden: Tensor
    """(samples, hidden): the final states that the next tokens follow from."""

    def step(self, ids: Tensor) -> None: ...

    def keep(self, places: np.ndarray) -> None:
        """The other samples leave the batch."""


class _Tree(NamedTuple):
    """Prompts that begin alike."""

    start: int
    length: int
    """Its tokens among those of all packs."""
    first_row: int
    rows: list[np.ndarray]
    """What each prompt sees, counted from `start`."""


class _Forest:
    """Trees of about one size, padded to the largest. Each has a slot for each of its samples.

    A tree's line of keys is its prompts' tokens, and then for each step one token of each slot.
    """

    def __init__(self, trees: list[_Tree], copies: int, steps: int, device: torch.device) -> None:
        self.device = device
        self.layers = dict[int, Tensor]()
        self.start = max(tree.length for tree in trees)
        slots = copies * max(len(tree.rows) for tree in trees)
        self.columns = upload(np.stack([tree.start + np.arange(self.start) % tree.length for tree in trees]), device)
        self.samples = np.full((len(trees), slots), -1)
        """Each slot's place in the batch, or -1."""
        width = -(-(self.start + steps * slots) // 16) * 16  # CUDA's kernels need aligned lines
        sees = np.zeros((len(trees), slots, width), bool)
        sees[:, :, self.start : self.start + steps * slots] = np.tile(np.eye(slots, dtype=bool), steps)
        for place, tree in enumerate(trees):
            count = copies * len(tree.rows)
            self.samples[place, :count] = copies * tree.first_row + np.arange(count)
            for number, row in enumerate(tree.rows):
                sees[place, number * copies : (number + 1) * copies, row] = True
        self.sees = upload(sees, device)
        self.mask = torch.empty(0)
        self.renumber(np.arange(self.samples.max() + 1))

    def store(self, layer: int, keys_and_values: Tensor) -> None:
        """(2, tokens of all packs, heads, size)."""
        _, _, heads, size = keys_and_values.shape
        self.layers[layer] = lines = keys_and_values.new_empty(2, len(self.sees), heads, self.sees.shape[2], size)
        lines[:, :, :, : self.start] = keys_and_values[:, self.columns].transpose(2, 3)

    def renumber(self, places: np.ndarray) -> None:
        """`places` gives each sample's new place in the batch, or -1."""
        self.samples = np.where(self.samples < 0, -1, places[self.samples])
        live = np.flatnonzero((self.samples >= 0).any(axis=1))
        if len(live) <= len(self.samples) // 2:  # rarely, as it copies all keys and values
            kept = upload(live, self.device)
            self.samples = self.samples[live]
            self.sees = self.sees[kept]
            self.mask = torch.empty(0)
            for layer, lines in self.layers.items():
                self.layers[layer] = lines[:, kept]
        self.picks = upload(self.samples.clip(min=0), self.device)  # an empty slot repeats a sample, unseen

    def attend(self, layer: int, step: int, query: Tensor, key_and_value: Tensor, scale: float) -> Tensor:
        """(samples, heads, size) and (2, samples, key heads, size) -> (trees x slots, heads, size)."""
        lines = self.layers[layer]
        slots = self.samples.shape[1]
        stop = self.start + (step + 1) * slots
        key_heads = key_and_value.shape[2]
        lines[:, :, :, stop - slots : stop] = key_and_value[:, self.picks].transpose(2, 3)
        # The heads that share a key head become further queries of it: (trees, key heads, slots x sharers, size).
        queries = query[self.picks].unflatten(2, (key_heads, -1)).transpose(1, 2).flatten(2, 3)
        if not self.mask.numel():
            additive = torch.where(self.sees, 0.0, -torch.inf).to(query.dtype)
            self.mask = additive.repeat_interleave(query.shape[1] // key_heads, dim=1)[:, None]
        keys, values = lines[:, :, :, :stop]
        output = F.scaled_dot_product_attention(queries, keys, values, self.mask[..., :stop], scale=scale)
        return output.unflatten(2, (slots, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)


class PackedDecoder:
    """One pass over each pack of prompts, and then one for each token of all samples."""

    def __init__(self, backbone: Backbone, prompts: Sequence[Prompts], copies: int, steps: int) -> None:
        self._backbone = backbone
        self._step = 0
        self._device = prompts[0].embeddings.device
        kept = [Kept() for _ in prompts]
        hidden = []
        positions = []
        for (pack, embeddings, deeper), of_pack in zip(prompts, kept, strict=True):
            ends = pack.visibility.own_bounds[1:] - 1
            states = backbone.hidden(
                embeddings, pack.positions, pack_pass=PackPass(pack, deeper, of_pack, is_pruned=True)
            )
            hidden.append(states[0].index_select(0, ends))
            positions.append(pack.positions.index_select(1, ends))

        def for_each_sample(of_packs: Sequence[Tensor], dim: int = 0) -> Tensor:
            return torch.cat(list(of_packs), dim).repeat_interleave(copies, dim)

        self.hidden = for_each_sample(hidden)
        self._positions = for_each_sample(positions, dim=1)
        self.states = {
            layer: tuple(map(for_each_sample, zip(*(of_pack.states.pop(layer) for of_pack in kept), strict=True)))
            for layer in list(kept[0].states)
        }
        self._forests = [_Forest(trees, copies, steps, self._device) for trees in _by_size(prompts)]
        for layer in list(kept[0].keys_and_values):
            joined = torch.cat([torch.stack(of_pack.keys_and_values.pop(layer)) for of_pack in kept], dim=1)
            for forest in self._forests:
                forest.store(layer, joined)
        self._find_slots()

    def step(self, ids: Tensor) -> None:
        self._positions = self._positions + 1
        embeddings = self._backbone.language.embed_tokens(ids[None])
        self.hidden = self._backbone.hidden(embeddings, self._positions, token_pass=self)[0]
        self._step += 1

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        both = torch.stack([key, value])
        outputs = [forest.attend(layer, self._step, query, both, scale) for forest in self._forests]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, self._slots)

    def keep(self, places: np.ndarray) -> None:
        renumbered = np.full(len(self.hidden), -1)
        kept = upload(places, self._device)
        renumbered[places] = np.arange(len(places))
        self.hidden = self.hidden[kept]
        self._positions = self._positions[:, kept]
        self.states = {layer: tuple(item[kept] for item in states) for layer, states in self.states.items()}
        for forest in self._forests:
            forest.renumber(renumbered)
        self._forests = [forest for forest in self._forests if forest.samples.size]
        self._find_slots()

    def _find_slots(self) -> None:
        samples = np.concatenate([forest.samples.ravel() for forest in self._forests])
        self._slots = upload(np.argsort(samples)[np.count_nonzero(samples < 0) :], self._device)


def _by_size(prompts: Sequence[Prompts]) -> list[list[_Tree]]:
    """Padding less than doubles a tree's tokens."""
    alike = defaultdict(list)
    tokens = 0
    rows = 0
    for pack, _, _ in prompts:
        seen = pack.visibility.rows()
        for members in pack.visibility.trees():
            start = int(seen[members[0]][0])
            stop = int(seen[members[-1]][-1]) + 1
            tree = _Tree(tokens + start, stop - start, rows + members.start, [seen[row] - start for row in members])
            alike[max(tree.length, 64).bit_length(), len(members).bit_length()].append(tree)
        tokens = tokens + len(pack.input_ids)
        rows = rows + len(seen)
    return list(alike.values())


class PaddedDecoder:
    """For a family whose attention cannot run over a pack: one pack's rows, padded, with the stock cache."""

    hidden: Tensor

    def __init__(self, backbone: Backbone, prompts: Sequence[Prompts], copies: int, steps: int) -> None:
        [(pack, embeddings, _)] = prompts
        rows = pack.visibility.rows()
        self._device = embeddings.device
        longest = max(map(len, rows))
        tokens = np.stack([np.pad(row, (longest - len(row), 0), constant_values=-1) for row in rows])
        places = upload(tokens.clip(min=0), self._device)
        self._mask = upload(tokens >= 0, self._device).long()
        self._backbone = backbone
        self._cache = DynamicCache(config=backbone.language.config)
        self._positions = pack.positions[:, places]
        self._run(embeddings[0][places], pack.input_ids[places])
        self.keep(np.arange(len(rows)).repeat(copies))

    def step(self, ids: Tensor) -> None:
        self._positions = self._positions[..., -1:] + 1
        self._mask = F.pad(self._mask, (0, 1), value=1)
        self._run(self._backbone.language.embed_tokens(ids[:, None]), ids[:, None])

    def keep(self, places: np.ndarray) -> None:
        kept = upload(places, self._device)
        self.hidden = self.hidden[kept]
        self._positions = self._positions[:, kept]
        self._mask = self._mask[kept]
        self._cache.reorder_cache(kept)

    def _run(self, embeddings: Tensor, ids: Tensor) -> None:
        self.hidden = self._backbone.padded_hidden(embeddings, ids, self._positions, self._mask, self._cache)[:, -1]

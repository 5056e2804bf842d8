"""The keys and values of samples that grow, in pages. Attention reads each page in place, once for all readers.

A page of a prompt is read by all its copies, in all their turns, and any other page by one sample.
A page has a lane for each copy and for each query head that shares its key head, so one batched matmul serves the pool.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vl_lightning.pack import upload

PAGE = 64
BLANK = 0
"""The page that pads every table, and that empty slots write to."""


def rounded_up(count: int) -> int:
    """To one of four sizes for each doubling, so that a step has few shapes."""
    unit = 1 << max(count.bit_length() - 3, 0)
    return -(-count // unit) * unit


@dataclass
class Routes:
    """A query is one head of one slot, among those that share a key head."""

    readers: Tensor  # (pages x lanes,) each lane's query
    table: Tensor  # (queries x width,) each query's lane in each of its pages
    inverse: Tensor  # (pages x lanes,) each lane's place in `table`
    writes: Tensor  # (slots,) where the step's token goes, among the tokens of all pages
    mask: Tensor  # (slots, 1, width x PAGE): 0, or -inf for a token that is not seen
    is_key: Tensor  # (2, 1, 1): True and False


def lane_routes(pages: np.ndarray, copies: np.ndarray, pool: int, group: int, sharers: int) -> list[np.ndarray]:
    """`readers`, `table` and `inverse`, from each slot's (slots, width) pages and its copy's number in its `group`.

    The last page of each slot must be blank: the lanes of the blank page take their weights, which are 0, from there.
    """
    slots, width = pages.shape
    lanes = (copies[:, None] * sharers + np.arange(sharers))[:, :, None]  # (slots, sharers, 1)
    table = (pages[:, None] * group * sharers + lanes).ravel()
    inverse = np.zeros(pool * group * sharers, np.int64)
    inverse[table] = np.arange(slots * sharers * width)
    inverse[: group * sharers] = width - 1
    return [inverse // width, table, inverse]


@dataclass
class LayerPages:
    held: Tensor  # (2 x key heads, pages x PAGE, size): the keys, and then the values
    routes: Routes

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """(slots, heads, size) each -> the same. The keys and values are kept."""
        routes = self.routes
        slots, heads, size = query.shape
        key_heads = key.shape[1]
        by_head = (key_heads, slots, heads // key_heads)
        both = torch.where(routes.is_key, key[:, None], value[:, None])  # compiled, a `cat` would be two more kernels
        self.held[:, routes.writes] = both.flatten(1, 2).transpose(0, 1).to(self.held.dtype)
        keys, values = self.held.view(2, -1, PAGE, size)  # (key heads x pages, PAGE, size) each
        queries = query.unflatten(1, (key_heads, -1)).transpose(0, 1)
        queries = queries.to(keys.dtype, memory_format=torch.contiguous_format).reshape(key_heads, -1, size)
        with torch.autocast(query.device.type, enabled=False):
            by_lane = _products(queries.index_select(1, routes.readers).view(keys.shape[0], -1, size), keys.mT)
            scores = by_lane.view(key_heads, -1, PAGE).index_select(1, routes.table).view(*by_head, -1)
            weights = torch.add(routes.mask, scores, alpha=scale).softmax(dim=-1).to(values.dtype)
            weights = weights.view(key_heads, -1, PAGE).index_select(1, routes.inverse)
            by_lane = torch.bmm(weights.view(keys.shape[0], -1, PAGE), values)
            output = by_lane.view(key_heads, -1, size).index_select(1, routes.table).view(*by_head, -1, size).sum(dim=3)
        return output.transpose(0, 1).to(value.dtype, memory_format=torch.contiguous_format).reshape(query.shape)


def _products(queries: Tensor, keys: Tensor) -> Tensor:
    """In fp32: some published models have scores in the thousands, which 16 bits would round by whole units."""
    if queries.dtype == torch.float32:
        return torch.bmm(queries, keys)
    return torch.bmm(queries, keys, out_dtype=torch.float32)


def page_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Only CUDA multiplies 16-bit values into fp32."""
    return dtype if device.type == "cuda" else torch.float32


class Pool:
    """Pages go by numbers that last, whatever their place in the tensors. The tensors follow the pages in use."""

    def __init__(self) -> None:
        self.layers: dict[int, Tensor] = {}
        self.size = 1
        self._places = {BLANK: 0}
        self._free: list[int] = []
        self._count = 0
        self._holders: Counter[int] = Counter()

    @property
    def used(self) -> int:
        return len(self._places)

    def shape_like(self, keys_and_values: Mapping[int, tuple[Tensor, Tensor]]) -> None:
        """By layer, (tokens, key heads, size) each."""
        for layer, (_, values) in keys_and_values.items():
            _, heads, size = values.shape
            dtype = page_dtype(values.dtype, values.device)
            self.layers[layer] = values.new_zeros(2 * heads, PAGE, size, dtype=dtype)

    def suits(self, further: int) -> bool:
        """Whether so many more pages fit, and fill it well: attention goes through the free ones too."""
        return self.size // 2 < self.used + further <= self.size

    def take(self, count: int) -> list[int]:
        pages = list(range(self._count + 1, self._count + 1 + count))
        self._count += count
        for page in pages:
            self._places[page] = self._free.pop()
        return self.share(pages)

    def share(self, pages: list[int]) -> list[int]:
        """For a further holder. A page is free once all have released it."""
        self._holders.update(pages)
        return list(pages)

    def release(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._free.append(self._places.pop(page))
        pages.clear()

    def places(self, pages: list[int]) -> list[int]:
        return [self._places[page] for page in pages]

    def token_places(self, pages: list[int]) -> np.ndarray:
        """(pages x PAGE,): among the tokens of all pages. They hold until the next `resize`."""
        return (np.array(self.places(pages), np.int64)[:, None] * PAGE + np.arange(PAGE)).ravel()

    def read(self, places: Tensor, layer: int) -> Tensor:
        """(2, tokens, key heads, size): the keys and values."""
        return self.layers[layer].index_select(1, places).unflatten(0, (2, -1)).transpose(1, 2)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for held in self.layers.values():
            held.index_copy_(1, targets, held.index_select(1, sources))

    def write(self, layer: int, places: Tensor, states: list[Tensor]) -> None:
        """The (tokens, key heads, size) keys and values, at these places among the tokens of all pages."""
        held = self.layers[layer]
        held.index_copy_(1, places, torch.cat(states, dim=1).transpose(0, 1).to(held.dtype))

    def resize(self, further: int) -> None:
        """One tensor at a time, so that two whole pools never exist. New pages begin as copies of the blank one."""
        size = rounded_up(self.used + further)
        sources = np.zeros(size, np.int64)
        sources[: self.used] = list(self._places.values())
        for layer in self.layers:
            held = self.layers[layer].unflatten(1, (-1, PAGE))
            self.layers[layer] = held.index_select(1, upload(sources, held.device)).flatten(1, 2)
        self._places = {page: place for place, page in enumerate(self._places)}
        self._free = list(range(size - 1, self.used - 1, -1))
        self.size = size

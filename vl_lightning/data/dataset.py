"""The usable rows of several sources, numbered from 0, with their index."""

import copy
from collections import Counter
from dataclasses import dataclass

import numpy as np
import xxhash
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vl_lightning.data.index import MODALITIES, Index
from vl_lightning.data.sample import Sample, SampleSource
from vl_lightning.errors import require
from vl_lightning.pack import Problem


@dataclass
class IndexedFile:
    """One file of a source."""

    name: str
    weight: float
    type: str | None
    source: SampleSource
    index: Index


class Dataset:
    def __init__(self, files: list[IndexedFile], max_length: int) -> None:
        self.files = files
        self._starts = np.cumsum([0] + [len(file.source) for file in files])
        columns = np.concatenate([file.index.rows for file in files]) if len(files) > 1 else files[0].index.rows
        self.problems: dict[int, Problem] = {
            int(start) + number: problem
            for start, file in zip(self._starts, files, strict=False)
            for number, problem in file.index.problems.items()
        }
        """By input row: the place among all rows of all sources, usable or not."""
        self.input_rows = np.arange(len(columns))
        for number in np.flatnonzero(columns["tokens"] > max_length).tolist():
            self.problems[number] = Problem(
                self.where(number),
                "row too long",
                f"it has {columns['tokens'][number]} tokens, and data.max_length is {max_length}",
                "Raise data.max_length; lower data.max_pixels, data.video_max_pixels or data.video_max_frames; "
                "or shorten the text.",
            )
        self.problems = dict(sorted(self.problems.items()))
        self.input_rows = np.flatnonzero((columns["tokens"] > 0) & (columns["tokens"] <= max_length))
        self.columns = columns[self.input_rows] if self.problems else columns
        self.notes: Counter[str] = sum((file.index.notes for file in files), Counter())
        self.unused: dict[str, set[str]] = {}
        """By source: the keys that nothing read."""
        for file in files:
            self.unused.setdefault(file.name, set()).update(file.index.unused)
        self.source_names = list(dict.fromkeys(file.name for file in files))
        self.type_names = list(dict.fromkeys([*MODALITIES, *(file.type for file in files if file.type)]))

    def __len__(self) -> int:
        return len(self.input_rows)

    def sample(self, number: int) -> Sample:
        file, place = self._locate(number)
        return file.source.sample(place)

    def where(self, number: int) -> str:
        file, place = self._locate(number)
        return file.source.where(place)

    def source_name(self, number: int) -> str:
        return self._locate(number)[0].name

    @property
    def sources(self) -> np.ndarray:
        """Each row's place in `source_names`."""
        return self._per_row([self.source_names.index(file.name) for file in self.files])

    @property
    def types(self) -> np.ndarray:
        """Each row's place in `type_names`."""
        named = self._per_row([self.type_names.index(file.type) if file.type else -1 for file in self.files])
        return np.where(named < 0, self.columns["modality"], named)

    @property
    def weights(self) -> np.ndarray:
        return self._per_row([file.weight for file in self.files])

    @property
    def fingerprint(self) -> str:
        """Of what the rows hold and how they are mixed, wherever their files lie."""
        arrays = (self.columns["content"], self.weights.astype(float), self.types)
        return xxhash.xxh3_128_hexdigest(b"".join(array.tobytes() for array in arrays))

    @property
    def repeats_media(self) -> bool:
        """Whether two rows show the same media."""
        keys = self.columns["media_key"]
        return bool(len(np.unique(keys[keys != 0])) < np.count_nonzero(keys))

    def origins(self) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a row's number and a file or blob that it shows."""
        starts = zip(self._starts, self.files, strict=False)
        input_rows = np.concatenate([file.index.origins["row"] + start for start, file in starts])
        origins = np.concatenate([file.index.origins["origin"] for file in self.files])
        usable = np.isin(input_rows, self.input_rows)
        return np.searchsorted(self.input_rows, input_rows[usable]), origins[usable]

    def split(self, fraction: float) -> tuple["Dataset", "Dataset"]:
        """Holds out about `fraction` of the rows, the same ones in every run. Rows linked by media stay together."""
        if not len(self):
            return self, self._held_out(np.zeros(0, bool))
        group = _linked_groups(len(self), *self.origins())
        groups, sizes = np.unique(group, return_counts=True)
        order = np.random.default_rng(0).permutation(len(groups))
        wanted = max(1, round(fraction * len(self)))
        order = order[sizes[order] <= max(2 * wanted, sizes.min())]  # a logo in most rows must not take them all
        held = np.isin(group, groups[order[: np.searchsorted(sizes[order].cumsum(), wanted) + 1]])
        require(
            not held.all(),
            f"data.val_fraction {fraction} leaves no training row, as rows that share media stay together. "
            "Lower it, or give data.val.",
        )
        return self._subset(~held), self._held_out(held)

    def _held_out(self, chosen: np.ndarray) -> "Dataset":
        """Problems and notes are counted once, with the training rows."""
        subset = self._subset(chosen)
        subset.problems, subset.notes, subset.unused = {}, Counter(), {}
        return subset

    def _subset(self, chosen: np.ndarray) -> "Dataset":
        subset = copy.copy(self)
        subset.input_rows, subset.columns = self.input_rows[chosen], self.columns[chosen]
        return subset

    def _locate(self, number: int) -> tuple[IndexedFile, int]:
        input_row = self.input_rows[number]
        place = np.searchsorted(self._starts, input_row, side="right") - 1
        return self.files[place], int(input_row - self._starts[place])

    def _per_row(self, per_file: list[int] | list[float]) -> np.ndarray:
        return np.repeat(per_file, np.diff(self._starts))[self.input_rows]


def _linked_groups(count: int, rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Each row's group: the rows that a chain of shared media leads to. They are numbered by their first rows."""
    names, origins = np.unique(origins, return_inverse=True)
    nodes = count + len(names)  # the rows, then the media
    links = coo_array((np.ones(len(rows), bool), (rows, count + origins)), shape=(nodes, nodes))
    return connected_components(links, directed=False)[1][:count]

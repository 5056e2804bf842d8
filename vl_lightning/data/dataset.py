"""The usable rows of several sources, numbered from 0, with their index."""

import copy
from collections import Counter
from dataclasses import dataclass

import numpy as np
import xxhash

from vl_lightning.data.encoding import ChatSource
from vl_lightning.data.holdout import held_out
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
    def __init__(self, files: list[IndexedFile], max_length: int, to_sample: int = 0) -> None:
        """`to_sample` tokens will be added to each row."""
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
        fits = columns["longest"] + to_sample <= max_length
        too_long = np.flatnonzero(~fits & (columns["tokens"] > 0)).tolist()
        self.too_long = [self._file_row(number) for number in too_long]
        """Their files, and their places in those."""
        for number in too_long:
            with_samples = f" and up to {to_sample} to sample" * bool(to_sample)
            self.problems[number] = Problem(
                self.where(number),
                "row too long",
                f"it has {columns['longest'][number]} tokens{with_samples}, and data.max_length is {max_length}",
                "Raise data.max_length; lower data.max_pixels, data.video_max_pixels or data.video_max_frames; "
                "or shorten the text.",
            )
        self.problems = dict(sorted(self.problems.items()))
        self.input_rows = np.flatnonzero((columns["tokens"] > 0) & fits)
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

    @property
    def media_fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.columns["media_content"].tobytes())

    def origins(self) -> np.ndarray:
        """The index's entries for each file or blob that a row shows, under the row's number here."""
        origins = np.concatenate([file.index.origins for file in self.files])
        origins["row"] += np.repeat(self._starts[:-1], [len(file.index.origins) for file in self.files])
        origins = origins[np.isin(origins["row"], self.input_rows)]
        origins["row"] = np.searchsorted(self.input_rows, origins["row"])
        return origins

    def repeats_of(self, other: "Dataset") -> tuple[int, int]:
        """How many of these rows ask what one of `other` asks about the same media, and how many show its media."""
        origins = self.origins()
        seen = origins["row"][np.isin(origins["content"], other.origins()["content"])]
        return int(np.isin(self.columns["question"], other.columns["question"]).sum()), len(np.unique(seen))

    def input_id(self, input_row: int) -> str | int | None:
        """Of a row that may be bad: its own id, else its place."""
        file, number = self._file_row(input_row)
        source = file.source
        return source.id_of(number, default=input_row) if isinstance(source, ChatSource) else input_row

    def split(self, fraction: float, rule: int) -> tuple["Dataset", "Dataset"]:
        """The training rows, and about `fraction` of all that are held out."""
        if not len(self):
            return self, self._held_out(np.zeros(0, bool))
        held = held_out(self.columns, self.origins(), fraction, rule)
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
        return self._file_row(self.input_rows[number])

    def _file_row(self, input_row: int) -> tuple[IndexedFile, int]:
        place = np.searchsorted(self._starts, input_row, side="right") - 1
        return self.files[place], int(input_row - self._starts[place])

    def _per_row(self, per_file: list[int] | list[float]) -> np.ndarray:
        return np.repeat(per_file, np.diff(self._starts))[self.input_rows]

"""The usable rows of several sources, numbered from 0, with their index."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from vl_lightning.data import mapped
from vl_lightning.data.encoding import ChatSource
from vl_lightning.data.holdout import held_out
from vl_lightning.data.index import Index, joined
from vl_lightning.data.mapped import among, in_blocks
from vl_lightning.data.media import download
from vl_lightning.data.media.identity import remembering_in
from vl_lightning.data.sample import Sample, SampleSource
from vl_lightning.data.scanning import COLUMNS, MODALITIES, ORIGINS
from vl_lightning.errors import require
from vl_lightning.pack import Problem

InputRows = Sequence[int] | np.ndarray
"""Places among all rows of all sources, usable or not."""
_SHRINK_MEDIA = (
    "Raise data.max_length; lower data.max_pixels, data.video_max_pixels or data.video_max_frames; or shorten the "
    "text. A size that the row sets itself (resized_width, min_pixels, nframes) wins over those."
)


@dataclass
class IndexedFile:
    """One file of a source."""

    name: str
    weight: float
    type: str | None
    source: SampleSource
    index: Index


class Dataset:
    """Its arrays have an entry for each usable row. They may be mapped from the cache: never write to them."""

    def __init__(
        self, files: list[IndexedFile], max_length: int, to_sample: int = 0, unfetched: InputRows | None = None
    ) -> None:
        """`to_sample` tokens will be added to each row.

        A run that goes on gives the `unfetched` that it began with, and has the same rows whichever URLs fail now.
        """
        self.files = files
        self._starts = np.cumsum([0] + [len(file.source) for file in files])
        self._all_columns, self._all_origins = joined([file.index for file in files], self._starts)
        self._table = mapped.path_of(self._all_columns)
        self._choice: list[object] = [self._starts.tolist()]
        """All that decides which of that table's rows these are."""
        self.problems: dict[int, Problem] = {
            int(start) + number: problem
            for start, file in zip(self._starts, files, strict=False)
            for number, problem in file.index.findings.problems.items()
        }
        """By input row."""
        if unfetched is not None:
            self._keep_to(unfetched)
        self.unfetched = sorted(row for row, problem in self.problems.items() if problem.kind == download.FAILED)
        """The input rows that are left out because a download failed."""
        self._refuse_long_rows(max_length, to_sample)
        self.problems = dict(sorted(self.problems.items()))
        bad_rows = np.array(list(self.problems), np.int64)
        self._choice.append(_digest([bad_rows]))
        self.input_rows = self._derived("input rows", np.int64, lambda: self._rows_but(bad_rows))
        self.columns = self._chosen_columns() if self.problems else self._all_columns
        self.notes: Counter[str] = Counter()
        self.unused: dict[str, set[str]] = {}
        """By source: the keys that nothing read."""
        for file in files:
            self.notes += file.index.findings.notes
            self.unused.setdefault(file.name, set()).update(file.index.findings.unused)
        self.source_names = list(dict.fromkeys(file.name for file in files))
        self.type_names = list(dict.fromkeys([*MODALITIES, *(file.type for file in files if file.type)]))

    def __len__(self) -> int:
        return len(self.input_rows)

    def sample(self, number: int) -> Sample:
        return replace(self.input_sample(self.input_rows[number]), number=int(number))

    def input_sample(self, input_row: int) -> Sample:
        file, place = self._file_row(input_row)
        with remembering_in(file.index.cache):
            return file.source.sample(place)

    def where(self, number: int) -> str:
        return self._input_where(self.input_rows[number])

    def source_name(self, number: int) -> str:
        return self._file_row(self.input_rows[number])[0].name

    def input_id(self, input_row: int) -> str | int | None:
        """Of a row that may be bad: its own id, else its place."""
        file, number = self._file_row(input_row)
        source = file.source
        return source.id_of(number, default=input_row) if isinstance(source, ChatSource) else input_row

    @property
    def input_count(self) -> int:
        return int(self._starts[-1])

    @property
    def sources(self) -> np.ndarray:
        """Each row's place in `source_names`."""
        places = [self.source_names.index(file.name) for file in self.files]
        return self._derived(["sources", places], np.int32, lambda: self._per_row(places))

    @property
    def types(self) -> np.ndarray:
        """Each row's place in `type_names`."""
        places = [self.type_names.index(file.type) if file.type else -1 for file in self.files]

        def types() -> Iterator[np.ndarray]:
            for named, modality in zip(self._per_row(places), in_blocks(self.columns["modality"]), strict=True):
                yield np.where(named < 0, modality, named)

        return self._derived(["types", places], np.int32, types)

    @property
    def weights(self) -> np.ndarray:
        weights = [file.weight for file in self.files]
        return self._derived(["weights", weights], float, lambda: self._per_row(weights))

    @property
    def fingerprint(self) -> str:
        """Of what the rows hold and how they are mixed, wherever their files lie."""
        typed = ((self.columns["content"], np.uint64), (self.weights, float), (self.types, np.int64))
        return _digest(block.astype(dtype) for array, dtype in typed for block in in_blocks(array))

    @property
    def media_fingerprint(self) -> str:
        return _digest(in_blocks(self.columns["media_content"]))

    @property
    def repeats_media(self) -> bool:
        """Whether two rows show the same media."""
        return bool(len(mapped.recurring(self.columns["media_key"])))

    def origins(self) -> np.ndarray:
        """An entry for each file that a row shows, under the row's number here."""

        def renumbered() -> Iterator[np.ndarray]:
            for block in in_blocks(self._all_origins):
                origins = block[among(block["row"], self.input_rows)]
                origins["row"] = np.searchsorted(self.input_rows, origins["row"])
                yield origins

        return self._derived(["origins", [file.index.origins_path.name for file in self.files]], ORIGINS, renumbered)

    def keys(self) -> np.ndarray:
        """What is seen by training on these rows, sorted: their media's contents, or without media their questions.

        The keys depend on neither the model, the order of the rows, nor where the files lie.
        """
        questions = self.columns["question"][self.columns["media_key"] == 0]
        return np.unique(np.concatenate([self.origins()["content"], questions]))

    def seen_rows(self, seen: np.ndarray) -> np.ndarray:
        """The numbers of the rows that have one of the sorted keys `seen`. `where` names each."""
        origins = self.origins()
        is_seen = (self.columns["media_key"] == 0) & among(self.columns["question"], seen)
        is_seen[origins["row"][among(origins["content"], seen)]] = True
        return np.flatnonzero(is_seen)

    def repeats_of(self, other: "Dataset") -> tuple[int, int]:
        """How many of these rows ask what one of `other` asks about the same media, and how many show its media."""
        origins = self.origins()
        showing = origins["row"][among(origins["content"], np.sort(other.origins()["content"]))]
        return int(among(self.columns["question"], np.sort(other.columns["question"])).sum()), len(np.unique(showing))

    def split(
        self, fraction: float, held: InputRows | None = None, seen: np.ndarray | None = None
    ) -> tuple["Dataset", "Dataset"]:
        """The training rows, and about `fraction` of all that are held out.

        A stored run gives the input rows that it `held` out. No row with one of the keys `seen` is held out.
        """
        seen_keys = np.zeros(0, np.uint64) if seen is None else seen
        held_rows = None if held is None else np.unique(np.asarray(held, np.int64))

        def choose() -> list[np.ndarray]:
            is_seen = np.zeros(len(self), bool)
            is_seen[self.seen_rows(seen_keys)] = True
            if held_rows is not None:
                return [among(self.input_rows, held_rows) & ~is_seen]
            return [held_out(self.columns, self.origins(), fraction, is_seen)] if len(self) else []

        choice = [fraction, held_rows is not None and _digest([held_rows]), _digest([seen_keys])]
        is_held = self._derived(["held", choice], bool, choose)
        if len(self):
            require(
                not is_held.all(),
                f"data.val_fraction {fraction} leaves no training row, as rows that share media stay together. "
                "Lower it, or give data.val.",
            )
            require(
                is_held.any() or held is not None,
                "data.val_fraction finds no row to hold out: an earlier run trained on each one, or on its media. "
                "Add new rows, give data.val, or set data.val_fraction to 0.",
            )
        training = self._subset([choice, "training"], lambda block: ~is_held[block])
        validation = self._subset([choice, "validation"], lambda block: is_held[block])
        # Problems and notes are counted once, with the training rows.
        validation.problems = {}
        validation.notes = Counter()
        validation.unused = {}
        return training, validation

    def without(self, mask: np.ndarray, note: str) -> "Dataset":
        """Leaves out the rows that `mask` marks, and counts them under `note`."""
        if not mask.any():
            return self
        subset = self._subset(_digest([mask]), lambda block: ~mask[block])
        subset.notes = self.notes + Counter({note: int(np.count_nonzero(mask))})
        return subset

    def _keep_to(self, unfetched: InputRows) -> None:
        for row, problem in list(self.problems.items()):
            if problem.kind == download.FAILED and self._all_columns["tokens"][row]:
                del self.problems[row]
        for row in map(int, unfetched):
            if row < self.input_count:
                detail = "its URL failed when this run began"
                self.problems[row] = Problem(self._input_where(row), download.FAILED, detail, "A new run tries again.")

    def _refuse_long_rows(self, max_length: int, to_sample: int) -> None:
        longest = self._all_columns["longest"]
        rows = [row for row in np.flatnonzero(longest > max_length - to_sample).tolist() if row not in self.problems]
        self.too_long = [self._file_row(row) for row in rows]
        """Their files, and their places in those."""
        with_samples = f" and up to {to_sample} to sample" if to_sample else ""
        for row in rows:
            self.problems[row] = Problem(
                self._input_where(row),
                "row too long",
                f"it has {longest[row]} tokens{with_samples}, and data.max_length is {max_length}",
                _SHRINK_MEDIA
                if self._all_columns["patches"][row]
                else "Raise data.max_length, or shorten the text. It has no media for data.max_pixels to shrink.",
            )

    def _rows_but(self, bad_rows: np.ndarray) -> Iterator[np.ndarray]:
        for block in mapped.blocks(self.input_count):
            rows = np.arange(block.start, block.stop)
            yield rows[~among(rows, bad_rows)]

    def _subset(self, choice: object, mask_of: Callable[[slice], np.ndarray]) -> "Dataset":
        subset = copy.copy(self)
        subset._choice = [*self._choice, choice]
        subset.input_rows = subset._derived(
            "input rows", np.int64, lambda: (self.input_rows[part][mask_of(part)] for part in mapped.blocks(len(self)))
        )
        subset.columns = subset._chosen_columns()
        return subset

    def _chosen_columns(self) -> np.ndarray:
        return self._derived("columns", COLUMNS, lambda: map(self._all_columns.take, in_blocks(self.input_rows)))

    def _derived(self, facts: object, dtype: DTypeLike, make: mapped.Blocks) -> np.ndarray:
        return mapped.derived(self._table, [self._choice, facts], dtype, make)

    def _input_where(self, input_row: int) -> str:
        file, place = self._file_row(input_row)
        return file.source.where(place)

    def _file_row(self, input_row: int) -> tuple[IndexedFile, int]:
        place = np.searchsorted(self._starts, input_row, side="right") - 1
        return self.files[place], int(input_row - self._starts[place])

    def _per_row(self, per_file: list[int] | list[float]) -> Iterator[np.ndarray]:
        values = np.array(per_file)
        return (values[np.searchsorted(self._starts, rows, side="right") - 1] for rows in in_blocks(self.input_rows))


def _digest(arrays: Iterable[np.ndarray]) -> str:
    hasher = xxhash.xxh3_128()
    for array in arrays:
        hasher.update(array.tobytes())
    return hasher.hexdigest()

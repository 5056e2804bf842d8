"""One pass over a source's text and media headers: each row's sizes and keys, and every problem. Cached."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TextIO

import numpy as np
import xxhash

from vl_lightning.data.frontend import Frontend
from vl_lightning.data.parallel import in_chunks
from vl_lightning.data.row import Image, Row, Video
from vl_lightning.data.sample import Media, Sample, SampleSource
from vl_lightning.errors import RowError, UserError
from vl_lightning.files import atomic_folder, code_digest, digest, file_stamp, locked, read_json, remove, sampled_digest
from vl_lightning.pack import IGNORE, Problem

OPENINGS = tuple(64 << doublings for doublings in range(8))
"""The lengths at which the openings of text are compared between rows."""
MODALITIES = ("text", "image", "video")
COLUMNS = np.dtype(
    [
        ("tokens", "i4"),  # 0 for a row with a problem
        ("labels", "i4"),
        ("patches", "i4"),
        ("modality", "i1"),
        ("targets", "u8"),  # bit n: the row has a target for head n
        ("prefix_tokens", "i4"),  # through the last image or video before the first label
        ("prefix_key", "u8"),
        ("media_key", "u8"),  # 0 without media
        ("content", "u8"),  # of the tokens and targets; the same wherever the files lie, as are those below
        ("media_content", "u8"),
        ("question", "u8"),  # of all that comes before the last answer, whatever the model
        ("answer_tokens", "i4"),  # of the last answer, through its end token
        ("other_tokens", "i4"),  # of the row's further variants
        ("other_shared", "i4"),  # what those have in common with the first
        ("longest", "i4"),  # of its variants
        ("openings", "u4", len(OPENINGS)),  # of its first so many tokens; 0 where those hold media or labels
    ]
)
_ORIGINS = np.dtype([("row", "i8"), ("origin", "u8"), ("content", "u8")])


@dataclass
class Index:
    rows: np.ndarray
    origins: np.ndarray
    """One entry for each file or blob that a row shows."""
    problems: dict[int, Problem] = field(default_factory=dict)
    notes: Counter[str] = field(default_factory=Counter)
    unused: set[str] = field(default_factory=set)
    """Keys that nothing read."""


def problem_of(error: RowError, where: str) -> Problem:
    return Problem(where, error.kind, error.detail, error.remedy)


def load_index(source: SampleSource, frontend: Frontend, heads: list[str], cache: Path, deep: bool = False) -> Index:
    """Of processes that share the cache, one builds the index while the others wait on a lock with no time limit.

    With `deep`, all media are decoded as well, and the cache is passed over.
    """
    scanner = _Scanner(source, frontend, heads, deep)
    if deep or not source.fingerprint:
        return _build(scanner, None)
    folder = cache / "index" / digest(code_digest(), source.fingerprint)
    before = file_stamp(str(folder / "rows.npy"))
    if (index := _read(folder, scanner)) is not None:  # without the lock, so that ranks need not take turns
        return index
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder.with_suffix(".lock")) as is_alone:
        index = _read(folder, scanner) if before != file_stamp(str(folder / "rows.npy")) else None
        if index is None:
            remove(folder)
            with atomic_folder(folder, contested=not is_alone) as draft, (draft / "files.jsonl").open("w") as files:
                index = _build(scanner, files)
                _write(draft, index)
    return index


@dataclass
class _Scanner:
    source: SampleSource
    frontend: Frontend
    heads: list[str]
    deep: bool
    _decoded: set[int] = field(default_factory=set)

    def scan(self, numbers: Sequence[int]) -> tuple[Index, dict[str, str]]:
        """Also returns the stamp of each media file."""
        index = Index(np.zeros(len(numbers), COLUMNS), np.zeros(0, _ORIGINS))
        origins, files = [], {}
        notes: list[str] = []
        unused: list[str] = []
        contents: dict[str, int] = {}
        for place, number in enumerate(numbers):
            try:
                sample = self.source.sample(number)
                for item in sample.all_media if self.deep else []:
                    if _hash(item.key) not in self._decoded:
                        item.load()
                        self._decoded.add(_hash(item.key))
            except RowError as error:
                index.problems[number] = problem_of(error, self.source.where(number))
                continue
            names = [name for item in sample.all_media for name in item.origin.split("\n")]
            stamps = {name: file_stamp(name) for name in names if os.path.isabs(name)}
            given = {item.origin: item.content for item in sample.all_media}
            for name in set(names).difference(contents):
                contents[name] = _hash(sampled_digest(name) if stamps.get(name) else given.get(name) or name)
            origins += [(number, _hash(name), contents[name]) for name in names]
            files.update(stamps)
            sizes = [stamp.partition("-")[0] for stamp in stamps.values()]
            index.rows[place] = self._columns(sample, sizes, repr([contents[name] for name in names]))
            if sample.row:
                notes += set(sample.row.notes)
                unused += sample.row.unused
                files.update({path: file_stamp(path) for path in sample.row.paths_tried})
        index.notes.update(notes)
        index.unused.update(unused)
        index.origins = np.array(origins, _ORIGINS)
        return index, files

    def _columns(self, sample: Sample, file_sizes: list[str], media_contents: str) -> tuple[object, ...]:
        ids, media = sample.input_ids, sample.media
        prefix_tokens = prefix_key = taken = 0
        plain_text = first_label = int((sample.labels != IGNORE).argmax()) or len(ids)
        if media:
            positions, keys = self.frontend.media_positions(ids), []
            plain_text = min(first_label, int(positions[0]))
            for item in media:
                taken += self.frontend.tokens(item.grid)
                if positions[taken - 1] < min(first_label, len(ids) - 1):
                    prefix_tokens = int(positions[taken - 1]) + 1
                    keys.append(item.key)
            prefix_key = _hash(repr(keys), ids[:prefix_tokens]) if prefix_tokens else 0
        weights = [] if sample.weights is None else [sample.weights]
        others = [array for other in sample.others for array in (other.input_ids, other.labels)]
        references = repr(sample.exchange.references) if sample.exchange else ""
        taken += sum(self.frontend.tokens(item.grid) for other in sample.others for item in _new_media(sample, other))
        return (
            len(ids),
            sample.label_count,
            taken * self.frontend.merge**2,
            MODALITIES.index(sample.modality),
            sum(1 << place for place, name in enumerate(self.heads) if name in sample.targets),
            prefix_tokens,
            prefix_key,
            _hash("".join(item.key for item in media)) if media else 0,
            _hash(repr((sample.targets, file_sizes)) + references, ids, sample.labels, *weights, *others),
            _hash(media_contents),
            _hash(media_contents + _question(sample.row))
            if sample.row
            else _hash(media_contents, ids[: sample.prompt_length]),
            int(np.count_nonzero(sample.labels[sample.prompt_length : -1] != IGNORE)),
            sum(len(other.input_ids) for other in sample.others),
            sum(0 if _new_media(sample, other) else _in_common(ids, other.input_ids) for other in sample.others),
            max([len(ids), *(len(other.input_ids) for other in sample.others)]),
            [_hash("", ids[:length]) >> 32 if length < plain_text else 0 for length in OPENINGS],
        )


def _new_media(first: Sample, other: Sample) -> list[Media]:
    return [item for item in other.media if all(item.key != known.key for known in first.media)]


def _in_common(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _question(row: Row) -> str:
    turns = row.turns[:-1] if row.turns[-1].role == "assistant" else row.turns
    return repr([part for turn in turns for part in turn.parts if not isinstance(part, (Image, Video))])


def _hash(text: str, *arrays: np.ndarray) -> int:
    content = text.encode(errors="replace")
    for array in arrays:
        content += array.tobytes()
    return xxhash.xxh3_64_intdigest(content)


def _build(scanner: _Scanner, files: TextIO | None) -> Index:
    """Lists the media in `files`, as lines of JSON that each map a chunk's paths to their stamps."""
    index = Index(np.zeros(len(scanner.source), COLUMNS), np.zeros(0, _ORIGINS))
    origins, done = [index.origins], 0
    for part, stamps in in_chunks(scanner.scan, range(len(index.rows))):
        index.rows[done : done + len(part.rows)] = part.rows
        done += len(part.rows)
        origins.append(part.origins)
        index.problems |= part.problems
        index.notes += part.notes
        index.unused |= part.unused
        if files:
            files.write(json.dumps(stamps) + "\n")
    index.origins = np.concatenate(origins)
    return index


def _write(folder: Path, index: Index) -> None:
    np.save(folder / "rows.npy", index.rows)
    np.save(folder / "origins.npy", index.origins)
    problems = [[number, *astuple(problem)] for number, problem in index.problems.items()]
    # In ASCII, since a file's name need not be valid Unicode.
    stored = {"problems": problems, "notes": index.notes, "unused": sorted(index.unused)}
    (folder / "problems.json").write_text(json.dumps(stored))


def _read(folder: Path, scanner: _Scanner) -> Index | None:
    """None if there is no cached index, or it is damaged, or a media file has changed or been repaired."""
    try:
        with (folder / "files.jsonl").open("rb") as files:
            spans = list(pairwise(accumulate(map(len, files), initial=0)))
            with closing(in_chunks(partial(_unchanged, files.fileno()), spans)) as verdicts:
                if not all(verdicts):
                    return None
        stored = read_json(folder / "problems.json")
        problems = {number: Problem(*values) for number, *values in stored["problems"]}
        rows, origins = (np.load(folder / name) for name in ("rows.npy", "origins.npy"))
        if len(rows) != len(scanner.source) or np.flatnonzero(rows["tokens"] == 0).tolist() != list(problems):
            return None
        notes, unused = Counter(stored["notes"]), set(stored["unused"])
    except (UserError, OSError, ValueError, KeyError, TypeError, EOFError, IndexError):
        return None

    def still_bad(numbers: Sequence[int]) -> bool:
        return scanner.scan(numbers)[0].problems == {number: problems[number] for number in numbers}

    with closing(in_chunks(still_bad, list(problems))) as verdicts:
        return Index(rows, origins, problems, notes, unused) if all(verdicts) else None


def _unchanged(descriptor: int, spans: Sequence[tuple[int, int]]) -> bool:
    lines = (os.pread(descriptor, stop - start, start) for start, stop in spans)
    return all(file_stamp(path) == stamp for line in lines for path, stamp in json.loads(line).items())

"""Reads rows for the index: each one's sizes and keys, or its problem."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from vl_lightning.data.encoding import ChatSource
from vl_lightning.data.frontend import Frontend
from vl_lightning.data.media.download import Download, download_if_changed
from vl_lightning.data.media.identity import MediaFile, identify, remembering_in
from vl_lightning.data.row import Image, Row, Video
from vl_lightning.data.sample import Media, Sample, SampleSource, modality_of
from vl_lightning.data.urls import is_url
from vl_lightning.errors import RowError
from vl_lightning.files import file_stamp
from vl_lightning.pack import IGNORE, Problem

OPENINGS = tuple(64 << doublings for doublings in range(8))
"""The lengths at which the openings of text are compared between rows."""
MODALITIES = ("text", "image", "video")
COLUMNS = np.dtype(
    [
        ("tokens", "i4"),  # 0 for a row that could never be read
        ("labels", "i4"),
        ("patches", "i4"),
        ("modality", "i1"),
        ("targets", "u8"),  # bit n: the row has a target for head n
        ("prefix_tokens", "i4"),  # through the last image or video before the first label
        ("prefix_key", "u8"),
        ("media_key", "u8"),  # 0 without media
        ("content", "u8"),  # of the tokens and targets
        ("media_content", "u8"),  # of the files' bytes, and of which pages and seconds are taken
        ("question", "u8"),  # of all that comes before the last answer, whatever the model
        ("answer_tokens", "i4"),  # of the last answer, through its end token
        ("other_tokens", "i4"),  # of the row's further variants
        ("others", "i4"),
        ("other_labels", "i4"),
        ("other_shared", "i4"),  # what those have in common with the first
        ("longest", "i4"),  # of its variants
        ("openings", "u4", len(OPENINGS)),  # of its first so many tokens; 0 where those hold media or labels
    ]
)
"""No column depends on where the files lie."""
ORIGINS = np.dtype([("row", "i8"), ("content", "u8")])
"""One entry for each file that a row shows."""


@dataclass
class Findings:
    problems: dict[int, Problem] = field(default_factory=dict)
    notes: Counter[str] = field(default_factory=Counter)
    unused: set[str] = field(default_factory=set)
    """Keys that nothing read."""

    def add(self, other: "Findings") -> None:
        self.problems |= other.problems
        self.notes += other.notes
        self.unused |= other.unused


@dataclass
class Chunk:
    """Some rows in a run, and the state of the media that they were read from."""

    start: int
    stop: int
    findings: Findings = field(default_factory=Findings)
    stamps: dict[str, str] = field(default_factory=dict)
    """By path; empty where a file was looked for and not found."""
    downloads: list[tuple[int, str, str, str]] = field(default_factory=list)
    """Row, key of the URL, ETag and digest. The URL itself may be signed, and is never stored."""
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, COLUMNS))
    origins: np.ndarray = field(default_factory=lambda: np.zeros(0, ORIGINS))


def problem_of(error: RowError, where: str) -> Problem:
    return Problem(where, error.kind, error.detail, error.remedy)


def key_of(text: str, *arrays: np.ndarray) -> int:
    content = text.encode(errors="replace")
    for array in arrays:
        content += array.tobytes()
    return xxhash.xxh3_64_intdigest(content)


@dataclass
class Scanner:
    source: SampleSource
    frontend: Frontend
    heads: list[str]
    cache: Path
    deep: bool
    """All media are decoded as well."""
    _decoded: set[int] = field(default_factory=set)

    def scan(self, numbers: Sequence[int]) -> Chunk:
        chunk = Chunk(numbers[0], numbers[-1] + 1, rows=np.zeros(len(numbers), COLUMNS))
        origins = []
        for place, number in enumerate(numbers):
            sample = self._sample(number)
            if isinstance(sample, Problem):
                chunk.findings.problems[number] = sample
                continue
            files = [file for item in sample.all_media for file in item.shown_files]
            chunk.rows[place] = self._columns(sample, files)
            origins += [(number, content) for content in _origins(sample, files)]
            chunk.stamps |= {file.path: file.stamp for file in files if file.path}
            chunk.downloads += {(number, _url_key(file.url), file.stamp, file.digest) for file in files if file.url}
            if sample.row:
                chunk.findings.notes.update(set(sample.row.notes))
                chunk.findings.unused.update(sample.row.unused)
                chunk.stamps |= {path: file_stamp(path) for path in sample.row.paths_tried}
        chunk.origins = np.array(origins, ORIGINS)
        return chunk

    def is_current(self, chunk: Chunk) -> bool:
        """Whether no media file has changed, and no bad row has been repaired."""
        return (
            all(file_stamp(path) == stamp for path, stamp in chunk.stamps.items())
            and all(self._sample(number) == problem for number, problem in chunk.findings.problems.items())
            and self._downloads_are_current(chunk)
        )

    def _downloads_are_current(self, chunk: Chunk) -> bool:
        rows = {key: (number, etag, content) for number, key, etag, content in chunk.downloads}
        for key, (number, etag, content) in rows.items():
            assert isinstance(self.source, ChatSource)
            try:
                record = self.source.table.record(number)
                # Reading the row may itself download, so it comes second.
                url = _urls_in(record).get(key) or _urls_in(_sources(self.source.reader(record)))[key]
                changed = download_if_changed(url, etag)
            except (RowError, KeyError):
                return False
            if changed is not None and identify(changed).digest != content:
                return False
        return True

    def _sample(self, number: int) -> Sample | Problem:
        try:
            with remembering_in(self.cache):
                sample = self.source.sample(number)
            for item in sample.all_media if self.deep else []:
                if key_of(item.key) not in self._decoded:
                    item.load()
                    self._decoded.add(key_of(item.key))
        except RowError as error:
            return problem_of(error, self.source.where(number))
        return sample

    def _columns(self, sample: Sample, files: list[MediaFile]) -> tuple[object, ...]:
        ids = sample.input_ids
        first_label = int((sample.labels != IGNORE).argmax()) or len(ids)
        plain_text, prefix_tokens, prefix_key = self._prefix(sample, first_label)
        shown = [*sample.media, *(item for other in sample.others for item in _new_media(sample, other))]
        taken = [(item.page, item.interval) for item in sample.all_media if item.page or item.interval]
        media_content = repr([key_of(file.digest) for file in files] + taken)
        about = sample.media
        if sample.item:
            question = _query_key(sample)
            about = _matching_media(sample) or sample.all_media
        elif sample.row:
            question = key_of(media_content + question_of(sample.row))
        else:
            question = key_of(media_content, ids[: sample.prompt_length])
        return (
            len(ids),
            sample.label_count,
            sum(self.frontend.tokens(item.grid) for item in shown) * self.frontend.merge**2,
            MODALITIES.index(modality_of(about)),
            sum(1 << place for place, name in enumerate(self.heads) if name in sample.targets),
            prefix_tokens,
            prefix_key,
            key_of("".join(item.key for item in about)) if about else 0,
            _content(sample, files),
            key_of(media_content),
            question,
            int(np.count_nonzero(sample.labels[sample.prompt_length : -1] != IGNORE)),
            sum(len(other.input_ids) for other in sample.others),
            len(sample.others),
            sum(other.label_count for other in sample.others),
            sum(_shared_tokens(sample, other) for other in sample.others),
            max([len(ids), *(len(other.input_ids) for other in sample.others)]),
            [key_of("", ids[:length]) >> 32 if length < plain_text else 0 for length in OPENINGS],
        )

    def _prefix(self, sample: Sample, first_label: int) -> tuple[int, int, int]:
        """The tokens before any media or label, those through the last media before a label, and the latter's key."""
        if not sample.media:
            return first_label, 0, 0
        ids = sample.input_ids
        positions = self.frontend.media_positions(ids)
        keys = []
        length = taken = 0
        for item in sample.media:
            taken += self.frontend.tokens(item.grid)
            if positions[taken - 1] < min(first_label, len(ids) - 1):
                length = int(positions[taken - 1]) + 1
                keys.append(item.key)
        return min(first_label, int(positions[0])), length, key_of(repr(keys), ids[:length]) if length else 0


def question_of(row: Row) -> str:
    turns = row.turns[:-1] if row.turns[-1].role == "assistant" else row.turns
    texts = [part for turn in turns for part in turn.parts if not isinstance(part, (Image, Video))]
    return repr(texts) + row.situation


def _matching_media(query: Sample) -> list[Media]:
    positives = [other for other in query.others if other.values.get("positive")]
    return [item for sample in (query, *positives) for item in sample.media]


def _query_key(query: Sample) -> int:
    assert query.row is not None
    shown = [([file.digest for file in item.shown_files], item.page, item.interval) for item in query.media]
    return key_of(repr(shown) + question_of(query.row))


def _origins(sample: Sample, files: list[MediaFile]) -> list[int]:
    """What ties the row to others. Negatives would tie all rows together; the rows of one query belong together."""
    if not sample.item:
        return [key_of(file.digest) for file in files]
    contents = []
    for item in _matching_media(sample):  # a page stands for itself, since a few documents may hold all the pages
        contents += [key_of(file.digest + str(item.page or "")) for file in item.shown_files]
    return contents if sample.media or not sample.all_media else [*contents, _query_key(sample)]


def _content(sample: Sample, files: list[MediaFile]) -> int:
    """Stored runs hold a digest of these, so the recipe is fixed."""
    sizes = list({file.path: str(file.size) for file in files if file.path}.values())
    references = repr(sample.exchange.references) if sample.exchange else ""
    weights = [] if sample.weights is None else [sample.weights]
    others = [array for other in (*sample.others, *sample.teacher_samples) for array in (other.input_ids, other.labels)]
    # A prompt has all its record's keys, and most of them change nothing.
    named = [(item.values, {} if item.exchange else item.columns) for item in (sample, *sample.others)]
    for_the_loss = repr(named) if any(values or columns for values, columns in named) else ""
    text = repr((sample.targets, sizes)) + references + for_the_loss
    return key_of(text, sample.input_ids, sample.labels, *weights, *others)


def _sources(row: Row) -> list[str | bytes]:
    sources = _sources(row.rejected) if row.rejected else []
    sources += [source for document in row.documents for source in _sources(document)]
    for part in row.media:
        sources += [frame.source for frame in part.source] if isinstance(part.source, tuple) else [part.source]
    return sources


def _urls_in(value: object) -> dict[str, str]:
    """By their keys."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return {key: url for item in items for key, url in _urls_in(item).items()}
    name = value.url if isinstance(value, Download) else value
    return {_url_key(name): name} if isinstance(name, str) and is_url(name) else {}


def _url_key(url: str) -> str:
    return f"{key_of(url):x}"


def _new_media(first: Sample, other: Sample) -> list[Media]:
    return [item for item in other.media if all(item.key != known.key for known in first.media)]


def _shared_tokens(first: Sample, other: Sample) -> int:
    """A document may come to lie in another pack than its query."""
    if other.item or _new_media(first, other):
        return 0
    length = min(len(first.input_ids), len(other.input_ids))
    return int(np.append(first.input_ids[:length] != other.input_ids[:length], True).argmax())

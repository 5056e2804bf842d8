"""A source's index in the cache: two tables, and a record of the media that they were made from.

The record has a line of JSON for each chunk of rows, then one that names the tables. Only chunks whose media have
changed are read again. Nothing in the cache's folder is ever removed.
"""

import json
import os
import uuid
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import astuple, dataclass, field
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from vl_lightning.data import mapped
from vl_lightning.data.frontend import Frontend
from vl_lightning.data.media import download
from vl_lightning.data.parallel import in_chunks
from vl_lightning.data.sample import SampleSource
from vl_lightning.data.scanning import COLUMNS, ORIGINS, Chunk, Findings, Scanner, problem_of
from vl_lightning.files import atomic_file, code_digest, digest, file_digest, file_stamp, locked, naming
from vl_lightning.pack import Problem

__all__ = ["COLUMNS", "Index", "joined", "load_index", "problem_of"]
Span = tuple[int, int]


@dataclass
class Index:
    """Its tables are opened on each use, since thousands of shards cannot each keep a file open."""

    rows_path: Path
    origins_path: Path
    findings: Findings = field(default_factory=Findings)

    @property
    def rows(self) -> np.ndarray:
        return mapped.open_table(self.rows_path, COLUMNS)

    @property
    def origins(self) -> np.ndarray:
        return mapped.open_table(self.origins_path, ORIGINS)

    @property
    def cache(self) -> Path:
        return self.rows_path.parent.parent


def load_index(source: SampleSource, frontend: Frontend, heads: list[str], cache: Path, deep: bool = False) -> Index:
    """Of processes that share the cache, one builds the index while the others wait on a lock with no time limit.

    With `deep`, all media are decoded as well, and an earlier index is passed over.
    """
    scanner = Scanner(source, frontend, heads, cache.absolute(), deep)
    folder = scanner.cache / "index"
    folder.mkdir(parents=True, exist_ok=True)
    if deep or not source.fingerprint:
        return _build(folder, _all_chunks(scanner), None)
    path = folder / f"{digest(code_digest(), source.fingerprint, frontend, heads)}.jsonl"
    before = file_stamp(str(path))
    with closing(_Record(path, scanner)) as record:
        if index := record.current():  # without the lock, so that ranks need not take turns
            return index
    with locked(path.with_suffix(".lock")), closing(_Record(path, scanner)) as record:
        if before != file_stamp(str(path)) and (index := record.current()):
            return index
        with atomic_file(path) as draft, draft.open("wb") as lines:
            return _build(folder, record.renewed_chunks(), lines)


def joined(indexes: list[Index], starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their rows and their origins, end to end. `starts` are the numbers of their first rows, then the count of all."""
    if len(indexes) == 1:
        return indexes[0].rows, indexes[0].origins

    def rows() -> Iterator[np.ndarray]:
        return (block for index in indexes for block in mapped.in_blocks(index.rows))

    def origins() -> Iterator[np.ndarray]:
        for start, index in zip(starts, indexes, strict=False):
            for block in map(np.array, mapped.in_blocks(index.origins)):
                block["row"] += start
                yield block

    first = indexes[0].rows_path if starts[-1] >= mapped.WORTH_SHARING else None
    names = [[index.rows_path.name, index.origins_path.name] for index in indexes]
    all_rows = mapped.derived(first, ["rows", names], COLUMNS, rows)
    return all_rows, mapped.derived(first, ["origins", names], ORIGINS, origins)


def _all_chunks(scanner: Scanner) -> Iterator[Chunk]:
    return in_chunks(scanner.scan, range(len(scanner.source)))


def _build(folder: Path, chunks: Iterable[Chunk], lines: BinaryIO | None) -> Index:
    findings = Findings()
    with ExitStack() as stack, naming(folder):
        drafts = [folder / f".{uuid.uuid4().hex}.draft" for _ in range(2)]
        for draft in drafts:
            stack.callback(draft.unlink, missing_ok=True)
        with drafts[0].open("wb") as rows, drafts[1].open("wb") as origins:
            for chunk in chunks:
                rows.write(chunk.rows.tobytes())
                origins.write(chunk.origins.tobytes())
                findings.add(chunk.findings)
                if lines:
                    lines.write(_line(_as_json(chunk)))
        rows_path, origins_path = map(_named_by_content, drafts)
    if lines:
        lines.write(_line([rows_path.name, origins_path.name, lines.tell()]))
    return Index(rows_path, origins_path, findings)


def _named_by_content(draft: Path) -> Path:
    path = draft.with_name(f"{file_digest(draft)}.table")
    if not _is_intact(path):
        draft.replace(path)
    return path


def _is_intact(table: Path) -> bool:
    return table.is_file() and file_digest(table) == table.stem


def _line(value: object) -> bytes:
    """In ASCII, since a file's name need not be valid Unicode."""
    return json.dumps(value).encode() + b"\n"


def _as_json(chunk: Chunk) -> list[object]:
    found = chunk.findings
    problems = [[number, *astuple(problem)] for number, problem in found.problems.items()]
    return [chunk.start, chunk.stop, problems, found.notes, sorted(found.unused), chunk.stamps, chunk.downloads]


def _from_json(line: bytes) -> Chunk:
    start, stop, problems, notes, unused, stamps, downloads = json.loads(line)
    findings = Findings({number: Problem(*values) for number, *values in problems}, Counter(notes), set(unused))
    return Chunk(start, stop, findings, stamps, downloads)


class _Record:
    """What an earlier start left. A missing or damaged one has no `index`."""

    def __init__(self, path: Path, scanner: Scanner) -> None:
        self.scanner = scanner
        self.index: Index | None = None
        self._files = ExitStack()
        try:
            self._file = self._files.enter_context(path.open("rb"))
            *self._spans, last = pairwise(accumulate(map(len, self._file), initial=0))
            rows, origins, length = json.loads(self._read(last))
            index = Index(path.with_name(rows), path.with_name(origins))
            if length == last[0] and _is_intact(index.rows_path) and _is_intact(index.origins_path):
                self.index = index if len(index.rows) == len(scanner.source) else None
        except (OSError, ValueError, TypeError):
            pass

    def close(self) -> None:
        self._files.close()

    def current(self) -> Index | None:
        """The index, if it still holds."""
        if self.index is None:
            return None
        with closing(in_chunks(self._findings_if_current, self._spans)) as results:
            for findings in results:
                if findings is None:
                    return None
                self.index.findings.add(findings)
        return self.index

    def renewed_chunks(self) -> Iterator[Chunk]:
        if self.index is None or any(self._chunk(span) is None for span in self._spans):
            return _all_chunks(self.scanner)
        rows = self.index.rows
        origins = self.index.origins

        def renewed(spans: Sequence[Span]) -> list[Chunk]:
            return [self._renewed(_from_json(self._read(span)), rows, origins) for span in spans]

        return chain.from_iterable(in_chunks(renewed, self._spans, most=8))

    def _findings_if_current(self, spans: Sequence[Span]) -> Findings | None:
        findings = Findings()
        for chunk in map(self._chunk, spans):
            if chunk is None or not self.scanner.is_current(chunk):
                return None
            findings.add(chunk.findings)
        return findings

    def _renewed(self, earlier: Chunk, rows: np.ndarray, origins: np.ndarray) -> Chunk:
        first, last = (bisect_left(origins["row"], number) for number in (earlier.start, earlier.stop))
        earlier.rows = np.array(rows[earlier.start : earlier.stop])
        earlier.origins = np.array(origins[first:last])
        if self.scanner.is_current(earlier):
            return earlier
        chunk = self.scanner.scan(range(earlier.start, earlier.stop))
        # A run that began with a row can go on with it, though its server fails just now.
        failed = [number for number, problem in chunk.findings.problems.items() if problem.kind == download.FAILED]
        places = np.array(failed, int) - chunk.start
        chunk.rows[places] = earlier.rows[places]
        joined = np.concatenate([chunk.origins, earlier.origins[np.isin(earlier.origins["row"], failed)]])
        chunk.origins = joined[np.argsort(joined["row"], kind="stable")]
        return chunk

    def _chunk(self, span: Span) -> Chunk | None:
        try:
            return _from_json(self._read(span))
        except (ValueError, TypeError):
            return None

    def _read(self, span: Span) -> bytes:
        return os.pread(self._file.fileno(), span[1] - span[0], span[0])

"""From what the user named to indexed datasets."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from vl_lightning.data.containers import open_tables
from vl_lightning.data.containers.annotations.objects import ObjectsTable
from vl_lightning.data.containers.held import HeldPath, HeldTable
from vl_lightning.data.dataset import IndexedFile
from vl_lightning.data.encoding import ChatSource, Encoder
from vl_lightning.data.frontend import Frontend
from vl_lightning.data.index import load_index
from vl_lightning.data.item_encoding import ItemEncoder
from vl_lightning.data.layouts import RowReader, keys
from vl_lightning.data.layouts.matches import MatchReader
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.data.presets import is_preset, open_preset
from vl_lightning.data.row import Row
from vl_lightning.data.sample import SampleSource
from vl_lightning.data.synthetic import SyntheticSource
from vl_lightning.errors import UserError, require
from vl_lightning.options import Source, Synthetic, as_options

_USES = {"train": "train", "val": "validation", "test": "test", "predict": "predict"}
_MAX_WEIGHT = 10_000


def as_sources(value: Any, key: str) -> list[Source]:
    """Takes one source, a list of them, or a dict of them by name. Records in memory are a source."""
    if value is None:
        return []
    if isinstance(value, str | os.PathLike):
        return [Source(os.fspath(value))]
    if _holds_records(value):
        return [Source(HeldPath.of(value))]
    require(
        isinstance(value, list | tuple | Mapping | Source),
        f"{key} is a {type(value).__name__}. Give a path, or records with a length and an index: a list, a "
        "datasets.Dataset or a map-style Dataset, such as a DataLoader's .dataset.",
    )
    if isinstance(value, list | tuple):
        return [source for item in value for source in as_sources(item, key)]
    if isinstance(value, Mapping) and "path" not in value:
        return [replace(source, name=name) for name, item in value.items() for source in as_sources(item, key)]
    source = as_options(Source, value, key)
    if _holds_records(source.path):
        source = replace(source, path=HeldPath.of(source.path))
    paths = (source.path, source.media_root or "")
    require(all(isinstance(path, str | os.PathLike) for path in paths), f"{key}: path and media_root must be text.")
    require(source.weight <= _MAX_WEIGHT, f"The weight of {source.path} is {source.weight}; the most is {_MAX_WEIGHT}.")
    return [replace(source, path=os.fspath(source.path), media_root=source.media_root and os.fspath(source.media_root))]


def _holds_records(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and not _names_sources(value[0])
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and not isinstance(value, str | bytes | Mapping)


def _names_sources(item: Any) -> bool:
    """As against being a record."""
    if isinstance(item, list | tuple):
        return all(isinstance(inner, str | os.PathLike | Mapping | Source) for inner in item)
    if not isinstance(item, Mapping):
        return True
    match item.get("prompt"):
        case [{"role": _}, *_]:  # as TRL's rows have it
            return False
    of_a_record = {*keys.ALL} - {entry.name for entry in fields(Source)}
    if of_a_record.intersection(map(keys.plain, item)) or any(kind_of(value) for value in item.values()):
        return False
    named = (value for value in item.values() if not isinstance(value, Source | Mapping | list))
    return "path" in item or all(isinstance(value, str | os.PathLike) and os.path.exists(value) for value in named)


@dataclass
class SourceOpener:
    frontend: Frontend
    encoder: Callable[[], Encoder]
    """Called only for chats: the other sources need no processor."""
    heads: list[str]
    synthetic: Synthetic
    cache: Path
    allow_urls: bool
    knows_captions: bool = False
    guard: Callable[[Row], None] | None = None
    """For training rows."""

    def files(self, sources: list[Source], split: str, deep: bool = False) -> list[IndexedFile]:
        index = partial(load_index, frontend=self.frontend, heads=self.heads, cache=self.cache, deep=deep)
        try:
            self.cache.mkdir(parents=True, exist_ok=True)
            return [
                IndexedFile(name, source.weight, source.type, part, index(part))
                for place, (source, name) in enumerate(zip(sources, _names(sources), strict=True))
                for part in self._open(source, split, place)
            ]
        except OSError as error:
            raise UserError(
                f"Cannot use the cache in {self.cache}: {error}. Set data.cache_dir to another folder."
            ) from error

    def _open(self, source: Source, split: str, place: int) -> list[SampleSource]:
        if source.path == "synthetic":
            require(
                not os.path.exists(source.path),
                'The source "synthetic" makes random rows, and a file or folder here has that name too. To read that '
                'one, write "./synthetic". For random rows, start in another folder.',
            )
            return [SyntheticSource(self.synthetic, self.frontend, split, place)]
        if is_preset(source.path):
            return [open_preset(source.path, self.frontend)]
        encoder = self.encoder()
        predicting = split == "predict"
        reading = replace(source, path="", name=None, weight=1.0, type=None)  # all that decides what a row is
        settings = [reading, self.allow_urls, os.getcwd(), predicting and self.knows_captions]
        heads = [head.target for head in encoder.heads.values()]
        guard = self.guard if split == "train" else None
        sources: list[SampleSource] = []
        wanted: dict[str, Any] = {
            "takes": encoder.takes,
            "columns": encoder.objective.columns if encoder.objective else (),
            "needs_question": encoder.objective.needs_question if encoder.objective else True,
        }
        for table in open_tables(source, _USES[split], self.cache):
            where = (source, table.folder, self.allow_urls)
            if isinstance(encoder, ItemEncoder):
                reader: RowReader = MatchReader(*where, predicting)
            else:
                reader = RowReader(*where, heads, predicting, self.knows_captions, **wanted)
            sources.append(ChatSource(table, reader, encoder, predicting, settings, guard))
        return sources


def held_tables(files: list[IndexedFile]) -> list[HeldTable]:
    """Those whose records a program holds, and may change after they were indexed."""
    tables = [file.source.table for file in files if isinstance(file.source, ChatSource)]
    inner = [table.table if isinstance(table, ObjectsTable) else table for table in tables]
    return [table for table in inner if isinstance(table, HeldTable)]


def _names(sources: list[Source]) -> list[str]:
    """Sources that the user gave one name are one set; others whose files have one name are told apart."""
    stems = [source.name or Path(source.path).stem.strip("*?-_") or "data" for source in sources]
    return [
        stem if source.name or stems.count(stem) == 1 else f"{stem}-{place + 1}"
        for place, (source, stem) in enumerate(zip(sources, stems, strict=True))
    ]

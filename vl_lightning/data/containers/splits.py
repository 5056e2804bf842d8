"""Choosing a split, by the names that it usually has. Rows that are named for one split never serve as another."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from vl_lightning.data.layouts import keys
from vl_lightning.errors import UserError, require
from vl_lightning.options import Source

_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "dev", "eval"),
    "test": ("test", "testing"),
}
_SPLIT_OF = {name: split for split, names in _NAMES.items() for name in names}
_FILLERS = {"set", "data", "dataset", "split", "images", "imgs", "labels", "annotations", "obj", "seg"}
_SEVERAL = "several"


@dataclass(frozen=True)
class Request:
    """A source, and what it is opened for."""

    source: Source
    use: str
    """train, validation, test or predict."""
    cache: Path

    @property
    def predicting(self) -> bool:
        return self.use == "predict"

    @property
    def split(self) -> str:
        return self.source.split or ("test" if self.predicting else self.use)

    @property
    def settings(self) -> object:
        """All that a converted table may depend on."""
        return replace(self.source, name=None, weight=1.0, type=None), self.use

    def choose(self, available: Collection[str], owner: object) -> str:
        """Any rows can be predicted, so there the only split will do."""
        if self.predicting and not self.source.split and len(available) == 1:
            return next(iter(available))
        return choose_split(self.split, available, str(owner))

    def without_split(self) -> "Request":
        """For a file that the source's `split` has chosen, and in which it has nothing more to choose."""
        return replace(self, source=replace(self.source, split=None))

    def ignores(self, key: str) -> bool:
        return keys.plain(key) in map(keys.plain, self.source.ignore)

    @property
    def names_the_answer(self) -> bool:
        return self.source.answer is not None or any(key in keys.ANSWER for key in self.source.columns)


def choose_split(split: str, available: Collection[str], owner: str) -> str:
    by_lower_case = {name.lower(): name for name in available}
    for name in (split, *_NAMES.get(split_called(split) or "", ())):
        if name in available:
            return name
        if name.lower() in by_lower_case:
            return by_lower_case[name.lower()]
    raise UserError(f"{owner} has no split {split!r}. Set the source's `split` to one of: {', '.join(available)}.")


def split_called(name: str) -> str | None:
    """The split of which this is the whole name."""
    return _SPLIT_OF.get(name.strip().lower())


def require_no_parts(name: object, request: Request) -> None:
    """For a file that is one table, of which `records` and `split` cannot choose a part."""
    source = request.source
    require(
        not source.records,
        f"`records` is for a workbook or a JSON object of several lists, and {name} is one table. Remove it.",
    )
    if source.split:
        named = {split_named_in(part, request) for part in Path(str(name)).parts}
        require(
            (split_called(source.split) or source.split) in named,
            f"The source's `split` is {source.split!r}, and {name} is one table. Remove `split` to read all of it.",
        )


def part_to_read(names: Collection[str], request: Request, owner: object) -> str | None:
    """Of a file's lists or sheets: the one that the source names, that of the split, or the only one."""
    if request.source.records:
        return request.source.records if request.source.records in names else None
    if request.source.split or names and all(map(split_called, names)):
        return request.choose(names, owner)
    return next(iter(names)) if len(names) == 1 else None


def files_of_split(files: list[Path], folder: Path, request: Request) -> list[Path]:
    """Of a folder's data files, by the words in their paths."""
    by_split: dict[str | None, list[Path]] = defaultdict(list)
    for file in files:
        parts = file.relative_to(folder).with_suffix("").parts
        named = (split_named_in(part, request) for part in reversed(parts))
        by_split[next(filter(None, named), None)].append(file)
    if by_split.keys() == {None}:
        return _undivided(files, folder, request)
    if "train" not in by_split and None in by_split:  # beside test.jsonl, data.jsonl is what there is to train on
        by_split["train"] = by_split.pop(None)
    for file in by_split.get(None, []) + by_split.get(_SEVERAL, []):
        raise UserError(f"Cannot tell which split {file} belongs to. Give a file or a glob instead of {folder}.")
    return by_split[request.choose(list(map(str, by_split)), folder)]


def media_of_split(files: list[Path], folder: Path, request: Request) -> list[Path]:
    """Of media or their annotations, by the folders that they lie in. Those may also be classes, as test_tube is."""
    folders = {parent: parent.relative_to(folder).parts for parent in {file.parent for file in files}}
    splits = {parent: _first_split(parts, request, strict=False) for parent, parts in folders.items()}
    if None in splits.values():
        splits = {parent: _first_split(parts, request, strict=True) for parent, parts in folders.items()}
        is_flat = {len(parts) for parts in folders.values()} == {1}
        has_trains = is_flat and set(splits.values()) == {"train", None}  # beside bus/ and car/
        if has_trains or not any(splits.values()):
            return _undivided(files, folder, request)
        if "train" not in splits.values():
            splits = {parent: split or "train" for parent, split in splits.items()}
    chosen = request.choose(sorted(set(filter(None, splits.values()))), folder)
    return [file for file in files if splits[file.parent] == chosen]


def split_named_in(name: str, request: Request) -> str | None:
    """train for train-00001 and obj_train_data. The source's own `split` may have any name."""
    asked = request.source.split
    if asked and not split_called(asked) and re.search(rf"(?<![^\W_]){re.escape(asked)}(?![^\W_])", name, re.I):
        return asked
    splits = {_SPLIT_OF[word] for word in _words(name) if word in _SPLIT_OF}
    return _SEVERAL if len(splits) > 1 else next(iter(splits), None)


def _first_split(parts: tuple[str, ...], request: Request, strict: bool) -> str | None:
    for part in parts:
        split = split_named_in(part, request)
        says_more = set(_words(part)) - _FILLERS - _SPLIT_OF.keys() and part != request.source.split
        if split and split != _SEVERAL and not (strict and says_more):
            return split
    return None


def _undivided(files: list[Path], folder: Path, request: Request) -> list[Path]:
    asked = request.source.split
    require(not asked, f"Nothing in {folder} is named after the split {asked!r}. Remove the source's `split`.")
    return files


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]

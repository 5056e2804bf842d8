"""Choosing a split, by the names that it usually has."""

import re
from collections.abc import Collection
from pathlib import Path

from vl_lightning.errors import UserError

_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "dev"),
    "test": ("test", "testing"),
}
_SPLIT_OF = {name: split for split, names in _NAMES.items() for name in names}


def choose_split(split: str, available: Collection[str], owner: str) -> str:
    for name in (split, *_NAMES.get(_SPLIT_OF.get(split, ""), ())):
        if name in available:
            return name
    raise UserError(f"{owner} has no split {split!r}. Set the source's `split` to one of: {', '.join(available)}.")


def files_of_split(files: list[Path], folder: Path, split: str, asked: bool) -> list[Path]:
    """A folder whose files are named after several splits gives only one, so that test rows are never trained on."""
    by_split: dict[str, list[Path]] = {}
    for file in files:
        words = re.split("[^a-z]+", str(file.relative_to(folder).with_suffix("")).lower())
        named = [_SPLIT_OF[word] for word in words if word in _SPLIT_OF]
        if asked and split not in _SPLIT_OF and split.lower() in str(file.relative_to(folder)).lower():
            named = [split]
        if named:
            by_split.setdefault(named[-1], []).append(file)
    unnamed = sorted(set(files).difference(*by_split.values()))
    if not by_split:
        if asked:
            raise UserError(f"No file in {folder} is named after the split {split!r}. Remove the source's `split`.")
        return files
    if len(by_split) == 1 and not asked and (not unnamed or split == "train" and "train" in by_split):
        return files
    if unnamed and "train" not in by_split:  # beside test.jsonl, data.jsonl is what there is to train on
        by_split["train"], unnamed = unnamed, []
    if unnamed:
        raise UserError(f"Cannot tell which split {unnamed[0]} belongs to. Give a file or a glob instead of {folder}.")
    return by_split[choose_split(split, by_split, str(folder))]


def folder_of_split(folder: Path, split: str, asked: bool) -> Path:
    """The subfolder that is named after the split, if the folder is divided in that way."""
    named = [item.name for item in sorted(folder.iterdir()) if item.is_dir() and item.name in _SPLIT_OF]
    return folder / choose_split(split, named, str(folder)) if named or asked else folder

"""Which keys of a record hold its query, its positives and its negatives: by their names, or else by their order."""

import re
from dataclasses import dataclass, field
from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.items import PARTS, ItemReader
from vl_lightning.data.layouts.leftovers import cells_in
from vl_lightning.data.layouts.messages import as_messages
from vl_lightning.data.layouts.remedies import columns_line, ignore_line, is_about_the_row
from vl_lightning.data.layouts.values import as_dicts, is_blank, present, structure_in
from vl_lightning.data.layouts.watched import Watched, peek, watch
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.errors import RowError

QUERY = ("query", "anchor", "question")
_PART = f"(?:_(?P<part>{'|'.join(PARTS)}))?(?:_paths?|_files?)?"
_DOCUMENTS = r"(?:_?(?:passage|document|doc|ctx|context|page|example)s?)?"
_NAMES = {
    "query": re.compile(f"(?P<stem>{'|'.join(QUERY)}){_PART}"),
    "positive": re.compile(rf"(?P<stem>(?:positives?|pos){_DOCUMENTS}(?:_?\d+)?){_PART}"),
    "negative": re.compile(
        rf"(?P<stem>(?:hard_?)?(?:negatives?|negs?){_DOCUMENTS}(?:_?\d+)?|rejected_response){_PART}"
    ),
}
_NO_ITEMS = {"label", "labels", "scores", "page", "pages", "rank", "dataset_name", "title", *keys.SYSTEM, *keys.ID}


@dataclass
class Sides:
    """Each item with the name of its key."""

    query: tuple[str, Watched] | None = None
    positives: list[tuple[str, Watched]] = field(default_factory=list)
    negatives: list[tuple[str, Watched]] = field(default_factory=list)
    is_by_position: bool = False
    """Nothing but its place says that the positive is one."""


def named(known: Watched, side: str) -> dict[str, dict[str | None, str]]:
    """By stem, then by part: `positive_images` has the stem `positive` and the part `images`."""
    stems: dict[str, dict[str | None, str]] = {}
    for key in known:
        if (match := _NAMES[side].fullmatch(key)) and not _is_empty(peek(known, key)):
            stems.setdefault(match["stem"], {}).setdefault(match["part"], key)
    return stems


@dataclass
class SideFinder:
    known: Watched
    order: list[str]
    """The record's keys, with those of its empty cells."""
    items: ItemReader

    def sides(self) -> Sides:
        has_positive = any(_NAMES["positive"].fullmatch(key) for key in self.order) or named(self.known, "positive")
        sides = Sides(self.query(with_loose_parts=bool(has_positive)), is_by_position=not has_positive)
        sides.positives = self.documents("positive")
        sides.negatives = self.documents("negative")
        spare = self.spare_keys()
        taken = {}
        if sides.query is None and spare:
            taken["the query"] = key = spare.pop(0)
            sides.query = (key, self.items.as_object(self.known.get(key), key))
        if not has_positive and spare:
            taken["the positive"] = key = spare.pop(0)
            sides.positives = self._listed(key)
            others = [other for other in spare if other in self.known and not is_number(peek(self.known, other))]
            sides.negatives += [item for other in others for item in self._negatives_like(key, other)]
            taken |= {"negatives": "`, `".join(others)} if others else {}
        if taken:
            self.items.notes.append(", ".join(f"`{key}` is taken as {side}" for side, key in taken.items()))
        return sides

    def query(self, with_loose_parts: bool) -> tuple[str, Watched] | None:
        """Loose parts, such as a plain `image`, are the query's where the documents have keys of their own."""
        stem, parts = next(iter(named(self.known, "query").items()), ("query", {}))
        loose = PARTS if with_loose_parts or present(self.known, keys.CHAT) else ()
        item = self.items.as_object(self.known[parts[None]], stem) if None in parts else Watched()
        for part, key in [*parts.items(), *zip(loose, loose, strict=True)]:
            has_text = part in ("text", *keys.CHAT) and present(item, ("text", *keys.CHAT))
            if part and part not in item and not has_text and not _is_empty(peek(self.known, key)):
                item[part] = self.known[key]
                if None in parts and key in loose:
                    self.items.notes.append(f"`{key}` is taken as a part of the query")
        if not item and any(key in QUERY for key in self.order):
            raise RowError("empty item", "the query is empty", "Give it a text, an image or a video.")
        return (stem, item) if item else None

    def documents(self, side: str) -> list[tuple[str, Watched]]:
        found = []
        for stem, parts in named(self.known, side).items():
            columns = {part: self._entries(key) for part, key in parts.items()}
            counts = {len(entries) for entries in columns.values()}
            if len(counts) > 1:
                detail = " and ".join(f"`{parts[part]}` has {len(entries)}" for part, entries in columns.items())
                remedy = "Give each document an entry in each list, and [] where it has none of that kind."
                raise RowError("lists of different lengths", detail, remedy)
            for entries in zip(*columns.values(), strict=True):
                given = {part: entry for part, entry in zip(columns, entries, strict=True) if not _is_empty(entry)}
                item = self.items.as_object(given.pop(None), stem) if None in given else Watched()
                item.update(given)  # type: ignore[arg-type]
                found += [(stem, item)] if item or side == "positive" else []
        return found

    def spare_keys(self) -> list[str]:
        """Those that could be items, in their order. An empty cell keeps its place."""
        spare = []
        has_embedded_file = any(isinstance(cell, bytes | dict) and kind_of(cell) for cell in cells_in(self.known))
        for key in self.order:
            value = peek(self.known, key)
            if key in self.known.read or key in _NO_ITEMS or any(name.fullmatch(key) for name in _NAMES.values()):
                continue
            first_value = value[0] if isinstance(value, list) and value else value
            # Beside an embedded file, a name that leads nowhere is that of its original.
            is_media = kind_of(first_value) and (not has_embedded_file or self.items.exists(first_value))
            if not isinstance(first_value, int | float) and (is_media or not is_about_the_row(key)):
                spare.append(key)
        return spare

    def _entries(self, key: str) -> list[Any]:
        """One for each document."""
        value = self.known.get(key)
        if key.endswith("s") or key == "neg":
            self.known[key] = value = watch(_as_entries(value, key))
        is_one = not isinstance(value, list) or as_messages(value) or key.endswith("_video")
        return [value] if is_one else value

    def _listed(self, key: str) -> list[tuple[str, Watched]]:
        return [(key, self.items.as_object(entry, key)) for entry in self._entries(key)]

    def _negatives_like(self, positive: str, key: str) -> list[tuple[str, Watched]]:
        """A text beside a picture to find is more often an answer or a source than a negative."""
        negatives = [] if _is_empty(peek(self.known, key)) else self._listed(key)
        kinds = {bool(present(item, (*keys.IMAGES, *keys.VIDEOS))) for _, item in self._listed(positive) + negatives}
        if len(kinds) > 1:
            detail = f"by their order `{positive}` is the positive and `{key}` a negative, but only one is a picture"
            remedy = f"Name the positive, as in {columns_line({'positive': positive})}, or add {ignore_line(key)}."
            raise RowError("unclear columns", detail, remedy)
        return negatives


def is_number(value: Any) -> bool:
    """Also as a table's cell."""
    return isinstance(value, str | int | float) and bool(
        re.fullmatch(r"[-+]?\d{0,20}[.,]?\d{1,20}", str(value).strip())
    )


def _as_entries(value: Any, key: str) -> Any:
    """A list may be written as JSON text, as an object of lists, or as numbered columns."""
    if isinstance(value, str):
        return parsed if isinstance(parsed := structure_in(value), list) else value
    if not isinstance(value, dict) or kind_of(value) or "path" in value:
        return value
    if present(value, PARTS) and all(isinstance(column, list) for column in value.values()):
        return value if present(value, ("images", "videos", *keys.CHAT)) else as_dicts(value, key)
    return list(value.values()) if all(mark.isdigit() or len(mark) == 1 for mark in map(str, value)) else value


def _is_empty(value: Any) -> bool:
    return is_blank(value) or isinstance(value, list | dict) and not value

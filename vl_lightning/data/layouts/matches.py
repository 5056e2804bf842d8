"""From a record to a query with its documents, or to one item to embed. Every key ends up used, unused or refused."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from vl_lightning.data import limits
from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.items import PARTS, ItemReader
from vl_lightning.data.layouts.leftovers import NO, PAGE, cells_in
from vl_lightning.data.layouts.reader import RowReader
from vl_lightning.data.layouts.remedies import columns_line, ignore_line, is_about_the_row
from vl_lightning.data.layouts.renaming import Renamer
from vl_lightning.data.layouts.sides import QUERY, SideFinder, Sides, is_number, named
from vl_lightning.data.layouts.sizes import bound_keys
from vl_lightning.data.layouts.templates import field_names, value_at
from vl_lightning.data.layouts.values import Record, as_text, first, is_blank, present
from vl_lightning.data.layouts.watched import Unread, Watched, objects_read
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.data.media.pages import Page
from vl_lightning.data.row import Row, Video
from vl_lightning.errors import RowError, require
from vl_lightning.options import Source

HAS_NEGATIVES = "the row has hard negatives"
_VERDICTS = ("label", "score", "relevance", "relevant", "is_relevant", "similarity", "is_duplicate", "match")
_DOCUMENT = {"document", "doc", "passage", "content"}
_YES = ("1", "1.0", "true", "yes")
_ROW = '{"query": ..., "positive": ..., "negatives": [...]}'


class MatchReader(RowReader):
    """The source's `system` is the instruction of its queries, and its `prompt` their text.

    When `predicting`, a record is one item: a query if it has one, and else a document.
    """

    def __init__(self, source: Source, folder: Path | None, allow_urls: bool = False, predicting: bool = False) -> None:
        super().__init__(source, folder, allow_urls, predicting=predicting)
        require(source.answer is None, f"{source.path} has an `answer`, and rows to embed have none. Remove it.")
        self._without_templates = Renamer(replace(source, system=None, prompt=None), predicting, has_heads=False)

    def __call__(self, record: Record) -> Row:
        return self.read(record, None if self._predicting else True)

    def read(self, record: Record, is_query: bool | None) -> Row:
        """With None, its keys tell."""
        notes: list[str] = []
        self._locator.tried = []
        items = ItemReader(self._locator, notes)
        keys_tell = is_query is None
        if is_query is None:
            is_query = self._is_query(record)
        if is_query:
            self._refuse_prompt_over_media(record)
        finder, overridden = self._finder(record, self._renamer if is_query else self._without_templates, items)
        known = finder.known
        instruction = _instruction(known)
        if keys_tell and is_query:
            _refuse_part_that_may_be_the_positive(finder)
        sides = _one_item(finder, is_query) if self._predicting else finder.sides()
        if sides.query is None or not (sides.positives or self._predicting):
            raise self._lacking(record, sides)
        limits.check_count(len(sides.positives) + len(sides.negatives), limits.MAX_DOCUMENTS, "documents")

        def document(name: str, item: Watched, is_positive: bool) -> Row:
            turns = items.turns(item, name, None, known if is_positive else {})
            return Row(turns, values={"positive": float(is_positive)})

        name, query = sides.query
        turns = items.turns(query, name, instruction, known)
        documents = [document(*positive, True) for positive in sides.positives]
        documents += [document(*negative, False) for negative in sides.negatives]
        row_id = first(known, keys.ID)
        fields = Watched(record)
        row = Row(
            turns,
            id=row_id if row_id is None or isinstance(row_id, str | int) else as_text(row_id, "the id"),
            fields=record,
            group=self._group(fields),
            documents=tuple(documents),
            is_query=is_query,
        )
        for variant in (row, *documents):
            limits.check_count(len(variant.media), limits.MAX_MEDIA, "images and videos")
        known.read |= set(map(keys.plain, fields.read))
        unread = self._unread(known, sides)
        for item in unread:
            self._refuse_if_it_matters(item, row, sides, items)
        notes += [HAS_NEGATIVES] if sides.negatives else []
        unused = dict.fromkeys([*overridden, *(item.name for item in unread)])
        return replace(row, notes=tuple(notes), unused=tuple(unused), paths_tried=tuple(self._locator.tried))

    def _is_query(self, record: Record) -> bool:
        finder, _ = self._finder(record, self._without_templates, ItemReader(self._locator, []))
        known = finder.known
        shown = set(field_names(self._source.prompt)) - set(PARTS)
        if named(known, "query") or shown and shown <= known.keys():
            return True
        if present(known, PARTS):
            return bool(named(known, "positive"))
        spare = finder.spare_keys()
        return len(spare) + bool(named(known, "positive")) > 1 and spare[0] not in _DOCUMENT

    def _refuse_prompt_over_media(self, record: Record) -> None:
        if self._source.prompt is None:
            return
        for key in QUERY:
            query = value_at(record, self._source.columns.get(key, key))
            if isinstance(query, dict | list | bytes):
                remedy = "Give its text as `query` and its picture as `image`, or set the instruction as `system`."
                raise RowError("prompt over a picture", f"the source's `prompt` is text, and `{key}` is not", remedy)

    def _finder(self, record: Record, renamer: Renamer, items: ItemReader) -> tuple[SideFinder, list[str]]:
        known, overridden = renamer.renamed(record, items.notes)
        empty = {keys.plain(key) for key, value in record.items() if is_blank(value) and not renamer.ignores((key,))}
        order = [key for key in map(keys.plain, record) if key in known or key in empty]
        return SideFinder(known, order, items), overridden

    def _lacking(self, record: Record, sides: Sides) -> RowError:
        detail = f"the row's keys are {', '.join(map(limits.brief, list(record)[:20])) or 'none'}"
        if self._predicting:
            return RowError("nothing to embed", detail, "Give it `text`, `image` or `video`, or a `query`.")
        wanted = "positive" if sides.query else "query"
        remedy = f"Write it as {_ROW}, or name its key, as in {columns_line({wanted: 'your_key'})}."
        return RowError(f"no {wanted}", detail, remedy)

    def _unread(self, known: Watched, sides: Sides) -> list[Unread]:
        """An item that was written as JSON text is no part of `known`."""
        named_items = [item for item in (sides.query, *sides.positives, *sides.negatives) if item]
        owners = list(objects_read(known))
        owners += [found for name, item in named_items for found in objects_read(item, (name,))]
        unread: dict[tuple[int, str], Unread] = {}
        for path, owner in owners:
            for key, value in owner.items():
                if key not in owner.read and not is_blank(value) and value not in ([], {}):
                    unread.setdefault((id(owner), key), Unread((*path, str(key)), value))
        return [item for item in unread.values() if not self._renamer.ignores(item.path)]

    def _refuse_if_it_matters(self, item: Unread, row: Row, sides: Sides, items: ItemReader) -> None:
        key = keys.words(item.path[-1])
        shown = [part for variant in (row, *row.documents) for part in variant.media]
        detail = f"nothing reads `{item.name}`, which is {limits.brief(item.value)}"
        ignore = ignore_line(item.name)
        if self._predicting and item.is_top and _is_another_item(item, row):
            return
        for cell in filter(kind_of, cells_in(item.value)):
            is_original = is_about_the_row(key) and shown and not _is_other_file(cell, shown, items)
            if not is_original and items.media_kind(cell):
                raise RowError("unread media", detail, f"Put it in an item, as in {_ROW}, or add {ignore}.")
        if PAGE.match(key) and _has_several_pages(row):
            raise RowError("unread page", detail, f"If it counts from 1, call it `pages`. To show all, add {ignore}.")
        if item.is_top and bound_keys({key: item.value}) and any(isinstance(part, Video) for part in shown):
            remedy = f'Put it beside its video, as in {{"video": ..., "start": ..., "end": ...}}, or add {ignore}.'
            raise RowError("unread clip", detail, remedy)
        if key in _VERDICTS and item.is_top and not self._predicting and _denies(item.value, sides):
            remedy = "Keep only pairs that match, or list the others under `negatives`."
            raise RowError("pair marked as no match", detail, f"{remedy} If it is no verdict, add {ignore}.")


def _instruction(known: Watched) -> str | None:
    """The row's own wins. Where no other key could be the query, `instruction` is."""
    has_query = named(known, "query") or present(known, PARTS)
    text = first(known, keys.SYSTEM)
    if has_query and "instruction" in known:
        text = known["instruction"]
    return None if is_blank(text) else as_text(text, "the instruction")


def _refuse_part_that_may_be_the_positive(finder: SideFinder) -> None:
    """Training takes the picture of {"query", "image"} for the positive. In the query, it would find itself."""
    if named(finder.known, "positive") or not named(finder.known, "query"):
        return
    alone = finder.query(with_loose_parts=False)
    named_parts = set(alone[1]) if alone else set()  # a copy, since the next call adds to an object
    joined = finder.query(with_loose_parts=True)
    if joined and (loose := [key for key in joined[1] if key not in named_parts]):
        detail = f"`{loose[0]}` may be a part of the query, or the document to find"
        remedy = f"If it is a part, call it `query_{loose[0]}`. If it is the document, call it `positive`."
        raise RowError("unclear columns", detail, remedy)


def _one_item(finder: SideFinder, is_query: bool) -> Sides:
    """It stands in the place of the query."""
    known = finder.known
    if is_query and (query := finder.query(with_loose_parts=True)):
        return Sides(query)
    if not is_query and present(known, PARTS):
        return Sides(("the row", known))
    if not is_query and (documents := finder.documents("positive")):
        if len(documents) > 1:
            raise RowError("several documents", f"the row has {len(documents)}", "Give each a row of its own.")
        return Sides(documents[0])
    if not (spare := finder.spare_keys()):
        return Sides()
    finder.items.notes.append(f"`{spare[0]}` is taken as the {'query' if is_query else 'document'}")
    return Sides((spare[0], finder.items.as_object(known.get(spare[0]), spare[0])))


def _is_another_item(unread: Unread, row: Row) -> bool:
    """Where one item is embedded, the rest of a training row may stay beside it."""
    if row.is_query:
        return not unread.name.startswith(("query", *PARTS))
    alone = Watched({unread.name: unread.value})
    return bool(named(alone, "positive") or named(alone, "negative"))


def _is_other_file(cell: Any, shown: list[Any], items: ItemReader) -> bool:
    return items.exists(cell) and items.locator.source(cell) not in [part.source for part in shown]


def _has_several_pages(row: Row) -> bool:
    return any(sum(isinstance(part, Page) for part in variant.media) > 1 for variant in (row, *row.documents))


def _denies(value: Any, sides: Sides) -> bool:
    """Beside a pair whose names do not say that it matches, any number but 1 is a grade."""
    verdict = str(value).strip().lower()
    return verdict in NO or sides.is_by_position and is_number(value) and verdict not in _YES

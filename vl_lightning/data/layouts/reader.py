"""From a record to its row. Every key ends up used, unused or refused."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from vl_lightning.data import limits
from vl_lightning.data.layouts import keys, pairs, prompts
from vl_lightning.data.layouts.leftovers import REJECTED_UNUSED, Leftovers, is_rejected_answer
from vl_lightning.data.layouts.locate import Locator
from vl_lightning.data.layouts.messages import read_tools
from vl_lightning.data.layouts.reading import Reading
from vl_lightning.data.layouts.renaming import Renamer
from vl_lightning.data.layouts.tags import finish
from vl_lightning.data.layouts.templates import text_at, value_at
from vl_lightning.data.layouts.values import Record, as_text, first, is_blank, present
from vl_lightning.data.layouts.watched import Unread, Watched, objects_read
from vl_lightning.data.media import with_pages
from vl_lightning.data.row import Row, Takes
from vl_lightning.errors import RowError
from vl_lightning.options import Source

TEXT_AS_CAPTION = "`text` beside an image or video is learned as its caption"
TEXT_AS_QUESTION = "`text` is taken as the question; if it is the caption, set `prompt`"
NULLS_DROPPED = "null values inside an Arrow object are left out, as Arrow adds them; store it as JSON text to keep any"
DETECT = 'Locate every object. Answer as a JSON list of {"bbox_2d": [x1, y1, x2, y2], "label": name}.'


class RowReader:
    """Reads the records of one table.

    Args:
        folder: Where its data file lies.
        target_readers: The heads' `target` methods. The keys that they read count as used.
        knows_captions: The model learned `text` as the answer, so it is no question when predicting either.
        columns: Keys that the objective reads.
    """

    def __init__(
        self,
        source: Source,
        folder: Path | None,
        allow_urls: bool = False,
        target_readers: Sequence[Callable[[Row], object]] = (),
        predicting: bool = False,
        knows_captions: bool = False,
        takes: Takes = "answers",
        columns: Sequence[str] = (),
        needs_question: bool = True,
    ) -> None:
        self._source = source
        self._renamer = Renamer(source, predicting, has_heads=bool(target_readers))
        self._locator = Locator(source.media_root, folder, allow_urls)
        self._target_readers = target_readers
        self._predicting = predicting
        self._knows_captions = knows_captions
        self._takes = takes
        self._needs_question = needs_question
        self._columns = frozenset(map(keys.plain, columns))

    def __call__(self, record: Record) -> Row:
        for key in keys.CHAT:  # before anything walks through them
            if isinstance(turns := record.get(key), list):
                limits.check_count(len(turns), limits.MAX_TURNS, "turns")
        if self._takes == "pairs" and pairs.is_pair(self._known(record, [])[0]):
            return pairs.as_pair(self._read(record, "chosen"), self._read(record, "rejected"))
        return self._read(record, None)

    def _known(self, record: Record, notes: list[str]) -> tuple[Watched, list[str]]:
        known, overridden = self._renamer(record, notes)
        if self._takes == "pairs":
            pairs.adopt_ranking(known, notes)
        return known, overridden

    def _read(self, record: Record, side: str | None) -> Row:
        notes: list[str] = []
        self._locator.tried = []
        known, overridden = self._known(record, notes)
        names = dict(self._source.columns)
        has_side = side is not None and pairs.keep_side(known, rejected=side == "rejected")
        if self._takes == "prompts":
            if not self._predicting:
                prompts.refuse_tools(known, lambda path: self._renamer.ignores(path) or path[0] in self._columns)
            if reference := prompts.adopt_prompt_keys(known):
                names["answer"] = reference
        self._settle_text(known, notes)
        if "detections" in known and not present(known, (*keys.CHAT, *keys.QUESTION, *keys.ANSWER, "texts")):
            known["question"] = DETECT
        reading = Reading(
            record,
            known,
            self._locator,
            self._takes,
            self._predicting,
            notes,
            names,
            answer_is_named=self._renamer.names_the_answer,
            answer_is_template=self._source.answer is not None and not has_side,
            side=side if has_side else None,
            kept_back=self._columns,
            needs_question=self._needs_question,
        )
        reading.read()

        row_id = first(known, keys.ID)
        fields = Watched(record)
        row = Row(
            with_pages(tuple(map(finish, reading.drafts)), known),
            tools=read_tools(known["tools"]) if "tools" in known else (),
            id=row_id if row_id is None or isinstance(row_id, (str, int)) else as_text(row_id, "the id"),
            answers=reading.answers,
            spans=reading.spans,
            fields=fields,
            group=self._group(fields),
            options=reading.options,
            answer_key=reading.answer_key,
        )
        limits.check_count(len(row.media), limits.MAX_MEDIA, "images and videos")
        unused = self._account(row, reading, fields, is_whole_side=side is not None and not has_side)
        tried = tuple(self._locator.tried)
        return replace(row, fields=record, notes=tuple(notes), unused=(*overridden, *unused), paths_tried=tried)

    def _group(self, fields: Watched) -> str | None:
        name = self._source.score_by
        if not name or self._predicting and is_blank(value_at(fields, name)):
            return None
        return text_at(fields, name, "score_by").strip()

    def id_of(self, record: Record) -> str | int | None:
        """Also of a record that is no usable row."""
        name = next((theirs for ours, theirs in self._source.columns.items() if ours in keys.ID), None)
        found = (value_at(record, key) for key in ([name] if name else keys.ID))
        value = next((value for value in found if not is_blank(value)), None)
        return value if value is None or isinstance(value, str | int) else as_text(value, "the id")

    def _account(self, row: Row, reading: Reading, fields: Watched, is_whole_side: bool) -> list[str]:
        """Returns the names of the unused keys."""
        unread = []
        for path, owner in objects_read(reading.known):
            if owner.lost_nulls:
                reading.notes.append(NULLS_DROPPED)
            for key, value in owner.items():
                if key not in owner.read and value not in (None, "", [], {}):
                    unread.append(Unread((*path, str(key)), value))
        for read_target in self._target_readers if unread else ():
            try:
                read_target(row)
            except RowError:
                if not self._predicting:
                    raise
        read_elsewhere = self._columns.union(map(keys.plain, fields.read))
        unread = [item for item in unread if not (item.is_top and item.name in read_elsewhere)]
        unread = [item for item in unread if not self._renamer.ignores(item.path)]
        leftovers = Leftovers(
            row, unread, self._locator, self._takes, self._predicting, reading.question_key, is_whole_side
        )
        for item in unread:
            leftovers.check(item)
            if is_rejected_answer(item) and not self._predicting:
                reading.notes.append(REJECTED_UNUSED)
        return [item.name for item in unread]

    def _settle_text(self, known: Watched, notes: list[str]) -> None:
        """Beside media, with no answer and no head, `text` is the caption."""
        if "text" not in known or not present(known, (*keys.IMAGES, *keys.VIDEOS)) or self._target_readers:
            return
        if present(known, (*keys.ANSWER, *keys.CHAT, *keys.SPANS, "answers", "texts", "detections")):
            return
        question = present(known, keys.QUESTION)
        is_spare = "text" not in known.read if self._source.prompt is not None else question == "text"
        if not is_spare or self._renamer.names_the_question:
            return
        if self._predicting and self._source.prompt is None and not self._knows_captions:
            notes.append(TEXT_AS_QUESTION)
            return
        known["caption"] = known.pop("text")
        if not self._predicting:
            notes.append(TEXT_AS_CAPTION)

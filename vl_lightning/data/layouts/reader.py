"""Telling a record's layout from its keys, and building the row. Every key ends up used, unused or refused."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vl_lightning.data.layouts import keys, leftovers, post_training
from vl_lightning.data.layouts.choices import place_options, read_options
from vl_lightning.data.layouts.content import read_content
from vl_lightning.data.layouts.draft import Draft
from vl_lightning.data.layouts.flat import read_answer, read_answers, read_flat
from vl_lightning.data.layouts.locate import Locator, media_options
from vl_lightning.data.layouts.messages import read_messages, read_pair, read_tools
from vl_lightning.data.layouts.renaming import Renamer
from vl_lightning.data.layouts.tags import detections_answer, finish, place_media, place_named_images, place_objects
from vl_lightning.data.layouts.templates import text_at, value_at
from vl_lightning.data.layouts.temporal import Span, is_temporal, read_spans, read_temporal
from vl_lightning.data.layouts.values import Record, as_text, first, objects_at, present
from vl_lightning.data.layouts.watched import Unread, Watched, objects_read, peek
from vl_lightning.data.limits import brief
from vl_lightning.data.row import Image, Row, Takes, Video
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
    ) -> None:
        self._takes, self._columns = takes, columns
        self._source, self._renamer = source, Renamer(source)
        self._locator = Locator(source.media_root, folder, allow_urls)
        self._target_readers, self._predicting, self._knows_captions = target_readers, predicting, knows_captions

    def __call__(self, record: Record) -> Row:
        if self._takes == "pairs" and post_training.is_pair(self._renamer(record, [])[0]):
            return post_training.as_pair(self._read(record, "chosen"), self._read(record, "rejected"))
        return self._read(record, None)

    def _read(self, record: Record, side: str | None) -> Row:
        notes: list[str] = []
        self._locator.tried = []
        known, overridden = self._renamer(record, notes)
        replaces_answer = side is not None and post_training.keep_side(known, rejected=side == "rejected")
        if self._takes == "prompts":
            post_training.adopt_prompt_keys(known)
        media, answers = self._media(known), read_answers(known)
        spans: tuple[Span, ...] = ()
        if key := present(known, keys.CHAT):
            drafts = read_messages(objects_at(known, key, "the messages"), self._locator)
            if replaces_answer and drafts and drafts[-1].role == "assistant":
                drafts.pop()
            has_answer_key = replaces_answer or self._renamer.names_the_answer or self._takes == "prompts"
            if has_answer_key and drafts and drafts[-1].role != "assistant":
                drafts += read_answer(known, answers, self._locator, notes)
        elif "texts" in known:
            drafts = [draft for pair in objects_at(known, "texts", "texts") for draft in read_pair(pair)]
        elif "detections" in known and not present(known, keys.ANSWER):
            question = as_text(first(known, keys.QUESTION) or DETECT, "the question")
            drafts = [Draft("user", [question]), detections_answer(known)]
        elif is_temporal(known):
            spans = read_spans(first(known, keys.SPANS), media.get("video", ()), notes)
            drafts = read_temporal(known, spans)
        else:
            self._settle_text(known, notes)
            drafts = read_flat(known, answers, self._locator, notes)
        if not any(draft.role == "user" for draft in drafts):
            roles = brief([draft.role for draft in drafts])
            raise RowError("no user turn", f"the row's roles are {roles}", "Add the user's message.")

        if drafts[0].role != "system" and (system := first(known, keys.SYSTEM)):
            drafts.insert(
                0,
                read_content(
                    system if isinstance(system, list) else as_text(system, "system"), "system", self._locator
                ),
            )
        if options := read_options(known):
            is_number = isinstance(peek(known, present(known, keys.ANSWER) or ""), int | float)
            letters = place_options(drafts, options, is_number, notes)
            answers = tuple(letters.get(answer, answer) for answer in answers)
        self._place_media(known, drafts, media, notes)
        place_objects(drafts, known)
        turns = tuple(map(finish, drafts))
        videos = [part for turn in turns for part in turn.parts if isinstance(part, Video)]
        if not spans and videos and present(known, keys.SPANS):  # Text has spans of other kinds.
            spans = read_spans(first(known, keys.SPANS), videos, notes)

        row_id, score_by = first(known, keys.ID), self._source.score_by
        fields = Watched(record)
        row = Row(
            turns,
            tools=read_tools(known["tools"]) if "tools" in known else (),
            id=row_id if row_id is None or isinstance(row_id, (str, int)) else as_text(row_id, "the id"),
            answers=answers,
            spans=spans,
            fields=fields,
            group=text_at(fields, score_by, "score_by").strip() if score_by else None,
        )
        unused = self._account(row, known, fields, notes)
        tried = tuple(self._locator.tried)
        return replace(row, fields=record, notes=tuple(notes), unused=(*overridden, *unused), paths_tried=tried)

    def id_of(self, record: Record) -> str | int | None:
        """Also of a record that is no usable row."""
        name = next((theirs for ours, theirs in self._source.columns.items() if ours in keys.ID), None)
        found = (value_at(record, key) for key in ([name] if name else keys.ID))
        value = next((value for value in found if value is not None and value == value), None)
        return value if value is None or isinstance(value, str | int) else as_text(value, "the id")

    def _account(self, row: Row, known: Watched, fields: Watched, notes: list[str]) -> list[str]:
        """Returns the names of the unused keys."""
        unread = []
        for path, owner in objects_read(known):
            notes += [NULLS_DROPPED] * owner.lost_nulls
            for key, value in owner.items():
                if key not in owner.read and value not in (None, "", [], {}):
                    unread.append(Unread((*path, str(key)), value))
        for read_target in self._target_readers if unread else ():
            try:
                read_target(row)
            except RowError:
                if not self._predicting:
                    raise
        of_heads, names = set(map(keys.plain, [*fields.read, *self._columns])), []
        for item in unread:
            if item.path[0] in of_heads and len(item.path) == 1 or self._renamer.ignores(item.path):
                continue
            if error := leftovers.refusal(item, row, self._locator, self._predicting):
                raise error
            notes += [leftovers.REJECTED_UNUSED] * (leftovers.is_rejected_answer(item) and not self._predicting)
            names.append(".".join(item.path))
        return names

    def _settle_text(self, known: Watched, notes: list[str]) -> None:
        """Beside media, with no answer and no head, `text` is the caption."""
        has_media, question = present(known, (*keys.IMAGES, *keys.VIDEOS)), present(known, keys.QUESTION)
        if "text" not in known or not has_media or present(known, (*keys.ANSWER, "answers")) or self._target_readers:
            return
        is_spare = "text" not in known.read if self._source.prompt is not None else question == "text"
        if not is_spare or self._renamer.names_the_question:
            return
        if self._predicting and self._source.prompt is None and not self._knows_captions:
            notes.append(TEXT_AS_QUESTION)
            return
        known["caption"] = known.pop("text")
        notes += [TEXT_AS_CAPTION] * (not self._predicting)

    def _media(self, known: Record) -> dict[str, list[Any]]:
        if known.get("audios") or known.get("audio"):
            detail = brief(known.get("audios") or known["audio"])
            raise RowError("audio file", detail, "The model takes images and videos only; remove it.")
        media: dict[str, list[Any]] = {}
        for kind, names, read in (
            ("image", keys.IMAGES, self._locator.images),
            ("video", keys.VIDEOS, self._locator.videos),
        ):
            for name in names:
                if name in known and not media.get(kind):
                    media[kind] = read(known[name])
        if "vid" in known and not media.get("video"):
            media["video"] = [self._locator.video_named(as_text(known["vid"], "vid"))]
        return media

    def _place_media(self, known: Record, drafts: list[Draft], media: dict[str, list[Any]], notes: list[str]) -> None:
        if not media.get("image"):
            names = [match for key in known if (match := keys.NUMBERED_IMAGE.fullmatch(key))]
            numbered = {int(name[1]): Image(self._locator.source(known[name[0]])) for name in names}
            if unnamed := place_named_images(drafts, self._locator, dict(sorted(numbered.items()))):
                media["image"] = unnamed
        place_media(drafts, media, notes)
        # ms-swift's sizes for all media of a row. A part's own win.
        if isinstance(shared := known.get("chat_template_kwargs"), dict):
            for draft in drafts:
                draft.parts = [
                    _sized(part, shared) if isinstance(part, Image | Video) else part for part in draft.parts
                ]


def _sized(part: Image | Video, settings: Record) -> Image | Video:
    options = media_options("image" if isinstance(part, Image) else "video", settings)
    return replace(part, **{name: value for name, value in options.items() if getattr(part, name) is None})

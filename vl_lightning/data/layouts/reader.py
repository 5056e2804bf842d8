"""Telling a record's layout from its keys, and building the row."""

from pathlib import Path
from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.flat import read_answers, read_flat, read_pairs
from vl_lightning.data.layouts.locate import Locator
from vl_lightning.data.layouts.messages import Draft, read_messages, read_tools
from vl_lightning.data.layouts.tags import finish, place_media, place_objects
from vl_lightning.data.layouts.templates import filled, text_at
from vl_lightning.data.layouts.temporal import Span, is_temporal, read_spans, read_temporal
from vl_lightning.data.layouts.values import Record, as_text, first
from vl_lightning.data.limits import brief
from vl_lightning.data.row import Row, Video
from vl_lightning.errors import RowError, did_you_mean, require
from vl_lightning.options import Source

COLUMN_ABSENT = "a key named in `columns` is absent"


class RowReader:
    """Reads the records of one table. `folder` is where its data file lies."""

    def __init__(self, source: Source, folder: Path | None, allow_urls: bool = False) -> None:
        for ours, theirs in source.columns.items():
            require(
                ours in keys.ALL and isinstance(theirs, str),
                f"The columns of {source.path} map {ours!r} to {theirs!r}.{did_you_mean(str(ours), keys.ALL)} "
                f"Write {{our key: your name}}, where our key is one of: {', '.join(keys.ALL)}.",
            )
        self._columns = dict(source.columns)
        # A mapped column wins over the record's own keys of the same meaning.
        self._hidden = {*self._columns, *map(keys.plain, self._columns.values())}
        self._hidden.update(key for group in keys.GROUPS if self._columns.keys() & group for key in group)
        self._source = source
        self._locator = Locator(source.media_root, folder, allow_urls)

    def __call__(self, record: Record) -> Row:
        notes: list[str] = []
        known = self._under_our_keys(record, notes)
        self._apply_templates(record, known)
        media, answers = self._media(known), read_answers(known)
        spans: tuple[Span, ...] = ()
        if (messages := first(known, keys.CHAT)) is not None:
            drafts = read_messages(messages, self._locator)
        elif "texts" in known:
            drafts = read_pairs(known["texts"])
        elif is_temporal(known):
            spans = read_spans(first(known, keys.SPANS), media.get("video", ()), notes)
            drafts = read_temporal(known, spans)
        else:
            drafts = read_flat(known, answers, self._locator)

        if not any(draft.role == "user" for draft in drafts):
            roles = brief([draft.role for draft in drafts])
            raise RowError("no user turn", f"the row's roles are {roles}", "Add the user's message.")
        if known.get("system") and drafts[0].role != "system":
            drafts.insert(0, Draft("system", [as_text(known["system"], "system")]))
        place_media(drafts, media, notes)
        if "objects" in known:
            place_objects(drafts, known["objects"])
        turns = tuple(map(finish, drafts))
        if not spans and (listed := first(known, keys.SPANS)) is not None:
            videos = [part for turn in turns for part in turn.parts if isinstance(part, Video)]
            spans = read_spans(listed, videos, notes) if videos else ()  # Text has spans of other kinds.

        row_id = first(known, keys.ID)
        return Row(
            turns,
            tools=read_tools(known["tools"]) if "tools" in known else (),
            id=row_id if row_id is None or isinstance(row_id, (str, int)) else as_text(row_id, "the id"),
            answers=answers,
            spans=spans,
            fields=record,
            notes=tuple(notes),
            group=text_at(record, score_by, "score_by").strip() if (score_by := self._source.score_by) else None,
        )

    def _under_our_keys(self, record: Record, notes: list[str]) -> Record:
        """The record without null values. pandas writes a null as NaN, which differs from itself."""
        present = {key: value for key, value in record.items() if value is not None and value == value}
        spelled = {keys.plain(key): value for key, value in present.items()} | present
        if not self._columns:
            return spelled
        known = {key: value for key, value in spelled.items() if key not in self._hidden}
        for ours, theirs in self._columns.items():
            if (value := first(spelled, (theirs, keys.plain(theirs)))) is not None:
                known[ours] = value
            elif COLUMN_ABSENT not in notes:
                notes.append(COLUMN_ABSENT)
        return known

    def _apply_templates(self, record: Record, known: Record) -> None:
        source = self._source
        chat = next((key for key in (*keys.CHAT, "texts") if key in known), None)
        for setting, template, replaced in [
            ("prompt", source.prompt, keys.QUESTION),
            ("answer", source.answer, keys.ANSWER),
            ("system", source.system, ("system",)),
        ]:
            if template is None:
                continue
            if chat and setting != "system":
                detail = f"the row has `{chat}`, and the source's `{setting}` is for rows without turns"
                raise RowError("template on a chat", detail, f"Remove `{setting}`, or put such rows in another source.")
            for key in replaced:
                known.pop(key, None)
            known[replaced[0]] = filled(template, record, setting)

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

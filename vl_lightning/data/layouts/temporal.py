"""Temporal grounding rows: a video, a query, and when it happens."""

from collections.abc import Iterable
from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.draft import Draft
from vl_lightning.data.layouts.values import Record, as_list, as_number, as_text, first, present, wrong
from vl_lightning.data.media import probe_video
from vl_lightning.data.row import Image, Video
from vl_lightning.errors import RowError

Span = tuple[float, float]
INSTRUCTION = "When does this happen in the video? {query}"
CLAMPED = "span clamped to the video's duration"


def is_temporal(record: Record) -> bool:
    """Whether a record without messages asks when something happens. Test rows have no spans to tell by."""
    if present(record, keys.ANSWER) or "answers" in record:
        return False
    return bool(present(record, keys.SPANS)) or ("query" in record and ("vid" in record or "video" in record))


def read_temporal(record: Record, spans: tuple[Span, ...]) -> list[Draft]:
    query = first(record, keys.QUESTION)
    if query is None:
        raise RowError("no question", "the row has spans but no `query`", "Add it, or map it with `columns`.")
    user = Draft("user", [INSTRUCTION.format(query=as_text(query, "the query").strip())])
    return [user, Draft("assistant", [spans_text(spans)])] if spans else [user]


def spans_text(spans: Iterable[Span]) -> str:
    return " ".join(f"From {round(start, 2)} to {round(end, 2)} seconds." for start, end in spans)


def read_spans(value: Any, media: Iterable[Image | Video], notes: list[str]) -> tuple[Span, ...]:
    videos = [item for item in media if isinstance(item, Video)]
    if len(videos) != 1:
        raise RowError("spans need one video", f"the row has {len(videos)}", "Give one video under `video` or `vid`.")
    entries = as_list(value, "spans")
    if entries and not isinstance(entries[0], (list, tuple, dict)):
        entries = [entries]
    given = tuple(map(_span, entries))
    if not given:
        return ()
    duration = round(probe_video(videos[0]).duration, 6)
    spans = tuple((max(0.0, start), min(end, duration)) for start, end in given)
    for (start, end), original in zip(spans, given, strict=True):
        if start >= end:
            detail = f"{original[0]:g} to {original[1]:g} s, in a video of {duration:g} s"
            raise RowError("span outside the video", detail, "Give times in seconds from the video's start.")
    if spans != given:
        notes.append(CLAMPED)
    return spans


def _span(entry: Any) -> Span:
    pair = [entry.get("start"), entry.get("end")] if isinstance(entry, dict) else as_list(entry, "a span")
    times = [as_number(time, "a span's time") for time in pair]
    if len(times) != 2 or times[0] >= times[1]:
        raise wrong("a span", entry, "[start, end] in seconds, with the start first")
    return times[0], times[1]

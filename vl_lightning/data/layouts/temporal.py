"""Times in a row: the clip of a video that it is about, and when something happens."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.draft import Draft
from vl_lightning.data.layouts.remedies import columns_line, ignore_line
from vl_lightning.data.layouts.sizes import as_seconds, bound_keys, read_bounds
from vl_lightning.data.layouts.values import Record, as_list, as_text, present, wrong
from vl_lightning.data.layouts.watched import peek
from vl_lightning.data.media import probe_video
from vl_lightning.data.row import Image, Video
from vl_lightning.errors import RowError

Span = tuple[float, float]
INSTRUCTION = "When does this happen in the video? {query}"
CLAMPED = "span clamped to the video's duration"
_MOST_OVERSHOOT = 5  # durations. Published spans run past a video's end, but this far only in another unit.
_CLIP_SLACK_SECONDS = 0.5
_END_SLACK_SECONDS = 1.0


def is_temporal(record: Record) -> bool:
    """Whether a record without messages asks when something happens. Test rows have no spans to tell by."""
    if present(record, keys.ANSWER) or "answers" in record:
        return False
    return bool(present(record, keys.SPANS)) or ("query" in record and ("vid" in record or "video" in record))


def temporal_question(record: Record) -> Draft:
    """A `query` describes an event, and gets our wording around it. A question or a `prompt` has its own."""
    key = present(record, keys.QUESTION)
    if key is None:
        raise RowError("no question", "the row has spans but no `query`", "Add it, or map it with `columns`.")
    text = as_text(record[key], "the query")
    is_event = key in ("query", "text") and not text.rstrip().endswith(("?", "\N{FULLWIDTH QUESTION MARK}"))
    return Draft("user", [INSTRUCTION.format(query=text.strip()) if is_event else text])


def adopt_span(record: Record) -> None:
    """Where a query has no other answer, `start` and `end` are its span."""
    names = bound_keys(record)
    if len(names) == 2 and not present(record, keys.SPANS) and not names["start"].startswith(("video_", "clip_")):
        record["spans"] = [[record.pop(names["start"]), record.pop(names["end"])]]


def place_clip(drafts: list[Draft], record: Record) -> None:
    """Cuts a row's one video to the row's `start` and `end`."""
    places = [(draft, place) for draft in drafts for place, part in enumerate(draft.parts) if isinstance(part, Video)]
    if len(places) != 1 or not (names := bound_keys(record)):
        return
    [(draft, place)] = places
    video = draft.parts[place]
    assert isinstance(video, Video)
    if video.start is not None or video.end is not None:
        return
    bounds = read_bounds(record)
    given = " and ".join(f"`{key}` is {peek(record, key)}" for key in names.values())
    ignore = ignore_line(*names.values())
    duration = probe_video(video).duration
    if bounds.get("start", 0) >= duration or bounds.get("end", 0) > duration + _END_SLACK_SECONDS:
        remedy = f"Give seconds from the file's start. If the file is cut already, add {ignore}."
        raise RowError("clip outside the video", f"{given}, in a video of {duration:g} s", remedy)
    is_named_clip = all(key.startswith(("video_", "clip_")) for key in names.values())
    if not is_named_clip and len(bounds) == 2 and set(bounds.values()) <= _times_in(drafts[-1]):
        clip = columns_line({f"video_{bound}": key for bound, key in names.items()})
        remedy = f"To show the whole video, add {ignore}. To show only that clip, add {clip}."
        raise RowError("clip or answer", f"{given}, and the answer gives the same times", remedy)
    draft.parts[place] = replace(video, start=bounds.get("start"), end=bounds.get("end"))


def _times_in(answer: Draft) -> set[float]:
    written = re.findall(r"(?:\d{1,2}:[0-5]\d:[0-5]\d|\d{1,2}:[0-5]\d|\d{1,9})(?:\.\d{1,9})?", answer.text)
    return {as_seconds(time, "a time") for time in written} if answer.role == "assistant" else set()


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
    spans = tuple(_inside(span, videos[0], duration) for span in given)
    if spans != given:
        notes.append(CLAMPED)
    return spans


def _inside(span: Span, video: Video, duration: float) -> Span:
    first = video.start or 0.0
    last = min(video.end or duration, duration)
    is_clip = first > 0 or last < duration
    slack = _CLIP_SLACK_SECONDS if is_clip else _MOST_OVERSHOOT * duration
    start = max(first, span[0])
    end = min(span[1], last)
    if start < end and start - span[0] <= slack and span[1] - end <= slack:
        return start, end
    given = f"{span[0]:g} to {span[1]:g} s"
    if is_clip:
        remedy = "Give times in seconds from the start of the file, not of the clip; or widen the clip."
        raise RowError("span outside the clip", f"{given}, in a clip from {first:g} to {last:g} s", remedy)
    remedy = "Give times in seconds from the video's start."
    raise RowError("span outside the video", f"{given}, in a video of {duration:g} s", remedy)


def _span(entry: Any) -> Span:
    pair = [entry.get("start"), entry.get("end")] if isinstance(entry, dict) else as_list(entry, "a span")
    times = [as_seconds(time, "a span's time") for time in pair]
    if len(times) != 2 or times[0] >= times[1]:
        raise wrong("a span", entry, "[start, end] in seconds, with the start first")
    return times[0], times[1]

"""What a record says of how to show its media: their size, and the part of a video."""

import re
from dataclasses import replace
from typing import Any

from vl_lightning.data import limits
from vl_lightning.data.layouts.values import Record, as_number, is_blank, present, wrong
from vl_lightning.data.layouts.watched import peek
from vl_lightning.data.row import Image, Video
from vl_lightning.errors import RowError

_FORMS = ("video_{}", "clip_{}", "segment_{}", "{}", "{}_time", "{}time", "{}_sec", "{}_seconds", "{}_s", "time_{}")
_STARTS = [form.format(word) for word in ("start", "begin") for form in _FORMS]
_ENDS = [form.format(word) for word in ("end", "stop") for form in _FORMS]
_CLOCK = re.compile(r"(?:(\d{1,3}):)?(\d{1,3}):([0-5]?\d(?:[.,]\d{1,9})?)")


def media_options(kind: str, part: Record) -> dict[str, Any]:
    """The settings on a content part, as arguments of `Image` or `Video`."""
    options: dict[str, Any] = {}
    if part.get("max_pixels") is not None:
        options["max_pixels"] = int(as_number(part["max_pixels"], "max_pixels", minimum=1))
    return options | (_image_options(part) if kind == "image" else _video_options(part))


def with_options(part: Image | Video, settings: Record) -> Image | Video:
    """A part's own settings win."""
    options = media_options("image" if isinstance(part, Image) else "video", settings)
    return replace(part, **{name: value for name, value in options.items() if getattr(part, name) is None})


def bound_keys(record: Record) -> dict[str, str]:
    """The keys that hold a clip's "start" and "end", as far as the record has them."""
    names = {"start": present(record, _STARTS), "end": present(record, _ENDS)}
    return {bound: key for bound, key in names.items() if key and not is_blank(peek(record, key))}


def read_bounds(record: Record) -> dict[str, float]:
    names = bound_keys(record)
    bounds = {bound: as_seconds(record[key], key) for bound, key in names.items()}
    if bounds.get("start", 0) < 0:
        raise wrong(names["start"], record[names["start"]], "0 or more")
    if "end" in bounds and bounds["end"] <= bounds.get("start", 0):
        raise wrong(names["end"], record[names["end"]], f"later than {names.get('start', '0')}")
    return bounds


def as_seconds(value: Any, what: str) -> float:
    if not isinstance(value, int | float) and (clock := _CLOCK.fullmatch(str(value).strip())):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    try:
        return as_number(value, what)
    except RowError:
        raise wrong(what, value, "seconds, or a time such as 00:01:30.5") from None


def _image_options(part: Record) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if (pages := part.get("pages")) is not None:
        options["pages"] = ",".join(map(str, pages)) if isinstance(pages, list) else str(pages)
    if part.get("min_pixels") is not None:
        options["min_pixels"] = _count(part, "min_pixels", limits.MAX_RESIZED_PIXELS)
    sides = ("resized_width", "resized_height")
    if all(present(part, [side]) for side in sides):
        width, height = (_count(part, side, limits.MAX_RESIZED_SIDE) for side in sides)
        if width * height > limits.MAX_RESIZED_PIXELS:
            raise _too_large(" x ".join(sides), width * height, limits.MAX_RESIZED_PIXELS)
        options["size"] = (width, height)
    return options


def _video_options(part: Record) -> dict[str, Any]:
    options: dict[str, Any] = read_bounds(part)
    if part.get("nframes") is not None:
        options["frames"] = _count(part, "nframes", limits.MAX_LISTED_FRAMES)
    has_listed_rate = isinstance(peek(part, "video"), list) and present(part, ["sample_fps"])
    rate = "sample_fps" if has_listed_rate else "fps"
    if part.get(rate) is not None:
        options["fps"] = as_number(part[rate], rate, minimum=1e-6)
    return options


def _count(part: Record, key: str, limit: int) -> int:
    count = int(as_number(part[key], key, minimum=1))
    if count > limit:
        raise _too_large(key, count, limit)
    return count


def _too_large(key: str, value: int, limit: int) -> RowError:
    return RowError("size too large", f"{key} is {value:,} and the limit is {limit:,}", f"Lower {key}, or remove it.")

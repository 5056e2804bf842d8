"""Limits far above real use. Past them comes a quick refusal instead of a hang or a full memory."""

import json
import reprlib
from typing import Any

from vl_lightning.data.urls import without_signatures
from vl_lightning.errors import RowError, require

MAX_ROW_BYTES = 128 << 20
MAX_NESTING = 64
MAX_TEXT = 2_000_000  # characters in a row
MAX_TURNS = 10_000
MAX_MEDIA = 2_000
MAX_DOCUMENTS = 2_000  # of one query
MAX_BOXES = 10_000
MAX_MEDIA_TOKENS = 8_000_000
MAX_RESIZED_PIXELS = 64_000_000
MAX_RESIZED_SIDE = 65_536
MAX_UNPACKED_BYTES = 64 << 30
MAX_UNPACKED_RATIO = 200
ALWAYS_UNPACKED_BYTES = 64 << 20
MAX_PIXELS = 150_000_000
MAX_VIDEO_FRAMES = 5_000_000
MAX_LISTED_FRAMES = 20_000
MAX_DOWNLOAD_BYTES = 512 << 20
MAX_SILENT_SECONDS = 30.0
MAX_DOWNLOAD_SECONDS = 600.0


class _Brief(reprlib.Repr):
    def repr_str(self, text: str, level: int) -> str:
        shown = text if len(text) < 10_000 else f"{text[:5000]} ..."
        return super().repr_str(without_signatures(shown), level)

    def repr_instance(self, value: Any, level: int) -> str:
        """Our own kinds of dict are shortened like any other."""
        return (
            self.repr_dict(dict(value.items()), level)
            if isinstance(value, dict)
            else super().repr_instance(value, level)
        )


_BRIEF = _Brief()
_BRIEF.maxlevel = 2
_BRIEF.maxstring = _BRIEF.maxother = 80


def brief(value: Any) -> str:
    """A user's value, short enough for a message."""
    return _BRIEF.repr(value)


def check_row_size(size: int) -> None:
    if size > MAX_ROW_BYTES:
        raise RowError(
            "row too large",
            f"it has {size:,} bytes and the limit is {MAX_ROW_BYTES:,}",
            "Keep media in files of their own and give their paths.",
        )


def check_count(count: int, limit: int, things: str) -> None:
    """Of what one row holds."""
    if count > limit:
        raise RowError(f"too many {things}", f"the row has {count:,} and the limit is {limit:,}", "Split the row.")


def check_text(length: int) -> None:
    if length > MAX_TEXT:
        detail = f"the row's text has {length:,} characters and the limit is {MAX_TEXT:,}"
        raise RowError("text too long", detail, "Shorten it, or split the row.")


def check_unpacked(size: int, packed: int, name: str) -> None:
    """`size` bytes have come, or are declared to come, out of `packed` bytes."""
    limit = min(MAX_UNPACKED_BYTES, max(ALWAYS_UNPACKED_BYTES, MAX_UNPACKED_RATIO * packed))
    require(size <= limit, f"{name} unpacks to more than the limit of {limit:,} bytes. If that is right, unpack it.")


def check_pixels(width: int, height: int, name: str) -> None:
    if width * height > MAX_PIXELS:
        raise RowError(
            "too many pixels", f"{name} is {width}x{height} and the limit is {MAX_PIXELS:,} pixels", "Scale it down."
        )


def check_frames(count: int, limit: int, name: str) -> None:
    if count > limit:
        raise RowError("too many frames", f"{name} has over {limit:,} frames", "Cut it into shorter clips.")


def too_deep() -> RowError:
    return RowError("row too deep", f"lists and objects nest over {MAX_NESTING} levels", "Flatten the row.")


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = [item for item in level if isinstance(item, (dict, list, tuple))]
        if not nested:
            return
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep()


def parse_json(text: str) -> Any:
    """`json.loads` within the limits."""
    try:
        value = json.loads(text, strict=False)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()  # Tokenizers crash on half of a surrogate pair.
    except RecursionError:
        raise too_deep() from None
    except UnicodeEncodeError:
        raise RowError(
            "broken character", "the text holds half of a surrogate pair, such as a cut emoji", "Remove it."
        ) from None
    except ValueError as error:
        cause = f"{error.msg} (character {error.pos + 1})" if isinstance(error, json.JSONDecodeError) else error
        raise RowError("invalid JSON", f"{cause} in {brief(text)}", "Correct the JSON.") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    return value

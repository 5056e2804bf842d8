"""The verdict on a key that nothing has read: unused, or refused because it could change what the row means."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from vl_lightning.data.layouts.locate import Locator
from vl_lightning.data.layouts.watched import Unread
from vl_lightning.data.limits import brief
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.data.row import Row
from vl_lightning.errors import RowError

REJECTED_UNUSED = "the row has a rejected answer too; only the chosen one is learned, unless model.objective is DPO"

# Each is matched against a key in lower case, with "_" between its words.
_MEDIA = re.compile(r"(?:^|_)(?:image|img|photo|picture|video|frames|audio|screenshot)")
_OPTIONS = re.compile(r"(?:^|_)(?:choices|options|candidates|distractors|alternatives)(?:_|$)")
_ONE_OPTION = re.compile(r"(?:option|choice|distractor)_?\w$")
_CHOSEN = re.compile(r"(?:^|_)(?:chosen|preferred|accepted)(?:_response|_answer|_messages)?$")
_REJECTED = re.compile(r"(?:^|_)(?:rejected|dispreferred)")
_VERDICT = re.compile(r"(?:label|kto_tag|kto_label|desirable|is_desirable|thumbs_up)$")
_SOLUTION = re.compile(r"(?:answer|response|completion|output|solution|ground_truth|reward_model)$")
_CALL = re.compile(r"(?:^|_)(?:(?:tool|function)_?(?:calls?|use)|functions|tools|arguments)$")
_SIZE = re.compile(r"(?:min|max|total)_pixels|resized_|nframes|(?:min|max)_frames|sample_fps|video_(?:start|end)$")
_WEIGHT = re.compile(r"(?:loss|train|training|trainable|mask|masked)(?:_|$)")


def refusal(item: Unread, row: Row, locator: Locator, predicting: bool) -> RowError | None:
    name, key = ".".join(item.path), _words(item.path[-1])
    is_top, is_answered = len(item.path) == 1, row.turns[-1].role == "assistant"
    ignore = f"`ignore: [{name}]`"

    def refused(kind: str, remedy: str) -> RowError:
        return RowError(kind, f"nothing reads `{name}`, which is {brief(item.value)}", remedy)

    if _REJECTED.search(key) or key == "id":
        return None
    if kind := _media_kind(key, item.value, row, locator):
        if kind == "audio":
            return refused("audio file", f"The model takes images and videos only. Go without it by {ignore}.")
        use = (
            f"`columns: {{{kind}: {_path_to_media(name, item.value)}}}`" if is_top else f"a content part of type {kind}"
        )
        return refused("unread media", f"Show it to the model with {use}, or leave it out with {ignore}.")
    if _OPTIONS.search(key) and isinstance(item.value, list | dict) or _ONE_OPTION.match(key):
        use = f"`columns: {{choices: {name}}}`" if isinstance(item.value, list | dict) else f"{{{name}}} in `prompt`"
        return refused("unread options", f"Show them with {use}, or leave them out with {ignore}.")
    if _CALL.search(key) and item.value is not True:
        return refused("unread tool call", f"Put it in `tools` or an assistant turn's `tool_calls`, or add {ignore}.")
    if _SIZE.search(key):
        return refused("unread size", f"Set the size in the `data` settings, and add {ignore}.")
    if predicting:
        return None
    if is_top and is_answered and _VERDICT.match(key) and _is_no(item.value, numbers_too=key != "label"):
        remedy = (
            f"Set data.on_error to skip to learn only the good rows. If it is no verdict on the answer, add {ignore}."
        )
        return refused("answer marked bad", remedy)
    if is_top and _CHOSEN.search(key):
        remedy = f"For pairs, set model.objective to DPO. To learn this answer, add `columns: {{answer: {name}}}`."
        return refused("unread preference", remedy)
    if is_top and not is_answered and _SOLUTION.match(key):
        remedy = f"To reward it, set model.objective to GRPO. To learn it, add `columns: {{answer: {name}}}`."
        return refused("unread answer", remedy)
    if not is_top and _WEIGHT.match(key) and key not in ("loss", "loss_weight", "loss_scale"):
        return refused("unread loss setting", f"Write it as `loss` or `loss_weight` on the turn, or add {ignore}.")
    return None


def is_rejected_answer(item: Unread) -> bool:
    return bool(_REJECTED.search(_words(item.path[-1])))


@functools.lru_cache(maxsize=1024)
def _words(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", key.strip()).lower()


def _is_no(value: Any, numbers_too: bool) -> bool:
    return str(value).strip().lower() in ("false", *["0"] * numbers_too)


def _media_kind(key: str, value: Any, row: Row, locator: Locator) -> str | None:
    """Beside the row's own media, the name or address of their original is harmless."""
    named, sources = _MEDIA.search(key), [item.source for item in row.media]
    for cell in _cells(value):
        if (kind := kind_of(cell)) and (not sources or _is_other_media(cell, sources, locator, bool(named))):
            return kind
    if named and not sources and value and not isinstance(value, bool):
        return "video" if "video" in key or "frames" in key else "audio" if "audio" in key else "image"
    return None


def _is_other_media(cell: Any, sources: list[Any], locator: Locator, is_named: bool) -> bool:
    with suppress(RowError):  # such as for a URL
        source = locator.source(cell)
        if isinstance(source, bytes):
            return source not in sources
        paths = [own for own in sources if isinstance(own, str)]
        if os.path.isfile(source):
            return source not in paths
        return is_named and bool(paths) and os.path.basename(source) not in map(os.path.basename, paths)
    return False


def _path_to_media(name: str, value: Any) -> str:
    if not isinstance(value, dict) or value.keys() & {"bytes", "path", "url"}:
        return name
    inner = next((key for key, item in value.items() if any(map(kind_of, _cells(item)))), None)
    return name if inner is None else _path_to_media(f"{name}.{inner}", value[inner])


def _cells(value: Any) -> Iterator[Any]:
    if isinstance(value, list) or isinstance(value, dict) and "bytes" not in value:
        for item in value if isinstance(value, list) else value.values():
            yield from _cells(item)
    else:
        yield value

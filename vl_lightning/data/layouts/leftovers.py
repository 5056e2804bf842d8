"""The verdict on a key that nothing has read: unused, or refused because it could change what the row means."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vl_lightning.data.layouts import keys, pairs
from vl_lightning.data.layouts.choices import option_columns
from vl_lightning.data.layouts.locate import Locator
from vl_lightning.data.layouts.messages import as_messages
from vl_lightning.data.layouts.remedies import columns_line, ignore_line, naming_remedy, template_line
from vl_lightning.data.layouts.watched import Unread
from vl_lightning.data.limits import brief
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.data.media.pages import Page
from vl_lightning.data.row import Image, Row, Takes, Turn, Video
from vl_lightning.errors import RowError

REJECTED_UNUSED = "the row has a rejected answer too; only the chosen one is learned, unless model.objective is DPO"

# Each is matched against a key in lower case, with "_" between its words.
_MEDIA = re.compile(r"(?:^|_)(?:image|img|photo|picture|video|frames|audio|screenshot)")
_OPTIONS = re.compile(r"(?:^|_)(?:choices|options|opts|candidates|distractors|alternatives|possible_answers)(?:_|$)")
_ONE_OPTION = re.compile(r"(?:option|choice|distractor)_?\w$")
_CONTEXT = re.compile(r"(?:input|hints?|clues?|contexts?|passages?|paragraph|premise|subtitles?)(?:_text)?$")
_REJECTED = re.compile(r"(?:^|_)(?:rejected|dispreferred)")
_VERDICT = re.compile(r"(?:label|kto_tag|kto_label|thumbs(?:_up)?|(?:is_)?(?:desirable|correct|good|approved|liked))$")
_SOLUTION = re.compile(r"(?:answer|response|completion|output|solution|ground_truth|reward_model)$")
_CALL = re.compile(r"(?:^|_)(?:(?:tool|function)_?(?:calls?|use)|functions|tools|arguments)$")
_SIZE = re.compile(r"(?:min|max|total)_pixels|resized_|nframes|(?:min|max)_frames|sample_fps")
_BOUND = re.compile(r"(?:^|_)(?:start|begin|end|stop)(?:_|$|time|frame)")
_INTERVAL = re.compile(r"(?:^|_)(?:timestamps?|times?|ts|segment|clip|interval|range|window|span|bounds?)$")
_TIME = re.compile(r"[\d:.,]+ ?m?s?")
PAGE = re.compile(r"page(?:_?(?:no|nr|num|number|idx|index|id|range)s?)?$")
_BOX_FORM = re.compile(r"b?box_(?:format|mode)$")
_WEIGHT = re.compile(r"(?:loss|train|training|trainable|mask|masked)(?:_|$)")
_ROW_WEIGHT = re.compile(r"(?:loss|sample)_(?:weight|scale)$")
NO = ("false", "0", "0.0", "-1", "-1.0", "no", "bad", "down", "undesirable", "rejected")


@dataclass
class Leftovers:
    """Judges the unread keys of one row."""

    row: Row
    unread: list[Unread]
    locator: Locator
    takes: Takes
    predicting: bool
    question_key: str | None
    """Of a row without turns of its own."""
    is_whole_side: bool
    """It is a side of a pair, written as a whole chat."""

    def check(self, item: Unread) -> None:
        key = keys.words(item.path[-1])
        if _REJECTED.search(key) or key == "id":
            return
        judges = [self._of_clips, self._of_media, self._of_options, self._of_question, self._of_settings]
        if not self.predicting:
            judges = [self._of_pairs, *judges, self._of_answer, self._of_loss]
        for judge in judges:
            if verdict := judge(item, key):
                kind, remedy = verdict
                raise RowError(kind, f"nothing reads `{item.name}`, which is {brief(item.value)}", remedy)

    @cached_property
    def _answer(self) -> str | None:
        last = self.row.turns[-1]
        return _text(last).strip() if last.role == "assistant" else None

    @cached_property
    def _top(self) -> dict[str, Any]:
        return {item.name: item.value for item in self.unread if item.is_top}

    def _is_shown(self, value: Any) -> bool:
        text = re.sub("<image>|<video>", "", str(value)).strip()
        return any(text in _text(turn) for turn in self.row.turns)

    def _of_media(self, item: Unread, key: str) -> tuple[str, str] | None:
        if PAGE.match(key) and item.is_top and sum(isinstance(part, Page) for part in self.row.media) > 1:
            remedy = f"If it counts from 1, show only that page with {columns_line({'pages': item.name})}."
            return "unread page", f"{remedy} Or show them all with {ignore_line(item.name)}."
        kind = _media_kind(key, item.value, self.row, self.locator)
        if kind is None:
            return None
        ignore = ignore_line(item.name)
        if kind == "audio":
            return "audio file", f"The model takes images and videos only. Go without it by {ignore}."
        use = f"a content part of type {kind}"
        if item.is_top:
            use = columns_line({kind: _path_to_media(item.name, item.value)})
        return "unread media", f"Show it to the model with {use}, or leave it out with {ignore}."

    def _of_clips(self, item: Unread, key: str) -> tuple[str, str] | None:
        if key in ("fps", "frame_rate") and item.is_top and any(map(_lacks_rate, self.row.media)):
            remedy = f"If the listed frames were taken at that rate, add {columns_line({'sample_fps': item.name})}."
            return "unread rate", f"{remedy} To take them as 2 a second, add {ignore_line(item.name)}."
        is_bound = _BOUND.search(key) and "answer" not in key and _is_time(item.value)
        is_interval = _INTERVAL.search(key) and isinstance(item.value, list | dict) and len(item.value) == 2
        if not (is_bound or is_interval) or not any(isinstance(part, Video) for part in self.row.media):
            return None
        names = [other.name for other in self.unread if _BOUND.search(keys.words(other.path[-1]))]
        use = "Give the clip in seconds, as `video_start` and `video_end` beside each video"
        if is_interval:
            names = [item.name]
            bounds = dict(item.value.items() if isinstance(item.value, dict) else enumerate(item.value))
            if self.row.spans or not all(map(_is_time, bounds.values())):
                return None
            start, end = (f"{item.name}.{bound}" for bound in bounds)
            if item.is_top:
                use = f"Show only that clip with {columns_line({'video_start': start, 'video_end': end})}"
        return "unread clip", f"{use}, or show the whole video with {ignore_line(*names)}."

    def _of_options(self, item: Unread, key: str) -> tuple[str, str] | None:
        is_listed = isinstance(item.value, list | dict)
        if _OPTIONS.search(key) and is_listed or _ONE_OPTION.match(key):
            use = columns_line({"choices": item.name}) if is_listed else f"{{{item.name}}} in `prompt`"
            return "unread options", f"Show them with {use}, or leave them out with {ignore_line(item.name)}."
        # Texts in numbered columns, where the answer is such a number or letter.
        if not item.is_top or self.row.options or not re.fullmatch("[A-H0-8]", self._answer or ""):
            return None
        top = self._top
        for stem, names in keys.series(top).items():
            columns = option_columns(names).values()
            if item.name in columns and not any(_is_time(top[name]) or kind_of(top[name]) for name in columns):
                use = columns_line({"choices": f"{stem}*"})
                return "unread options", f"Show them with {use}, or leave them out with {ignore_line(*columns)}."
        return None

    def _of_question(self, item: Unread, key: str) -> tuple[str, str] | None:
        is_rival = key in keys.QUESTION and key != "text"
        if item.is_top and is_rival and self.is_whole_side and not self.question_key and isinstance(item.value, str):
            if self._is_shown(item.value) or as_messages(item.value):
                return None
            return "two questions", f"The pair's chats do not ask it. Learn them with {ignore_line(item.name)}."
        if not (item.is_top and self.question_key and (is_rival or _CONTEXT.match(key))) or self._is_shown(item.value):
            return None
        remedy = f"Show it with the question by {columns_line({'hint': item.name})}, "
        if is_rival:
            remedy += f"ask it alone by {columns_line({'question': item.name})}, "
        return "unread text", f"{remedy}or leave it out with {ignore_line(item.name)}."

    def _of_settings(self, item: Unread, key: str) -> tuple[str, str] | None:
        ignore = ignore_line(item.name)
        if _CALL.search(key) and item.value is not True:
            return "unread tool call", f"Put it in `tools` or an assistant turn's `tool_calls`, or add {ignore}."
        if _SIZE.search(key):
            return "unread size", f"Set the size in the `data` settings, and add {ignore}."
        if _BOX_FORM.match(key) and "xyxy" not in str(item.value).lower():
            return "unread box form", f"Write the boxes as [x1, y1, x2, y2], and add {ignore}."
        return None

    def _of_pairs(self, item: Unread, key: str) -> tuple[str, str] | None:
        if (
            key in ("positive", "positive_messages")
            and item.is_top
            and self._answer is None
            and self.takes == "answers"
        ):
            remedy = "To embed queries and documents, set model.objective to Contrastive."
            return "unread document", f"{remedy} To learn it as text, add {columns_line({'answer': item.name})}."
        if key in pairs.VERDICTS and item.is_top and self.takes == "answers" and self._answer is None:
            answers = [names for stem, names in keys.series(self._top).items() if stem in pairs.NOUNS]
            if answers:
                return "unread preference", "For pairs, set model.objective to DPO."
        is_answer = not isinstance(item.value, bool)
        is_rated = key in pairs.RATED and key != "candidates" and self._answer is None and self.takes != "prompts"
        if not item.is_top or not (key in pairs.CHOSEN and is_answer or is_rated):
            return None
        if self.takes == "pairs" and is_rated:
            return "unread preference", "Give each of its answers a `response` and a `score`."
        if self.takes == "pairs":
            return "no rejected answer", naming_remedy(self._top, self._top.keys() - {item.name}, ["rejected"])
        remedy = "For pairs, set model.objective to DPO."
        if not is_rated:
            remedy += f" To learn this answer, add {columns_line({'answer': item.name})}."
        elif isinstance(item.value, list) and all(isinstance(entry, str) for entry in item.value):
            remedy += f" If each is right, add {columns_line({'answers': item.name})}."
        return "unread preference", remedy

    def _of_answer(self, item: Unread, key: str) -> tuple[str, str] | None:
        if not item.is_top:
            return None
        ignore = ignore_line(item.name)
        if self._answer is None:
            if not _SOLUTION.match(key) or self.takes == "prompts":
                return None
            name = f"{item.name}.ground_truth" if key == "reward_model" else item.name
            learn = columns_line({"answer": name})
            return "unread answer", f"To reward it, set model.objective to GRPO. To learn it, add {learn}."
        verdict = str(item.value).strip().lower()
        if _VERDICT.match(key) and verdict in NO and verdict != self._answer.lower():
            remedy = "Set model.objective to KTO, or data.on_error to skip to learn only the good rows."
            return "answer marked bad", f"{remedy} If it is no verdict on the answer, add {ignore}."
        is_rival = key in keys.ANSWER[:4] and self.takes == "answers" and self.row.answer_key
        if is_rival and str(item.value).strip() != self._answer:
            both = template_line("answer", item.name, self.row.answer_key or "")
            remedy = f"Learn it with {columns_line({'answer': item.name})}, both with {both}, or"
            return "two answers", f"{remedy} `{self.row.answer_key}` alone with {ignore}."
        return None

    def _of_loss(self, item: Unread, key: str) -> tuple[str, str] | None:
        if item.is_top:
            is_setting = _ROW_WEIGHT.match(key) and item.value not in (1, "1") or key == "loss" and item.value is False
        else:
            is_setting = bool(_WEIGHT.match(key)) and key not in ("loss", "loss_weight", "loss_scale")
        if not is_setting:
            return None
        ignore = ignore_line(item.name)
        return "unread loss setting", f"Write it as `loss` or `loss_weight` on the turn, or add {ignore}."


def is_rejected_answer(item: Unread) -> bool:
    return bool(_REJECTED.search(keys.words(item.path[-1])))


def _text(turn: Turn) -> str:
    return "".join(part for part in turn.parts if isinstance(part, str))


def _lacks_rate(part: Image | Video) -> bool:
    return isinstance(part, Video) and isinstance(part.source, tuple) and part.fps is None


def _is_time(value: Any) -> bool:
    return not isinstance(value, bool | list | dict) and bool(_TIME.fullmatch(str(value)[:30]))


def _media_kind(key: str, value: Any, row: Row, locator: Locator) -> str | None:
    """Beside the row's own media, the name or address of their original is harmless."""
    named = _MEDIA.search(key)
    sources = [item.source for item in row.media]
    for cell in cells_in(value):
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
        paths = [path for path in sources if isinstance(path, str)]
        if os.path.isfile(source):
            return source not in paths
        return is_named and bool(paths) and os.path.basename(source) not in map(os.path.basename, paths)
    return False


def _path_to_media(name: str, value: Any) -> str:
    if not isinstance(value, dict) or value.keys() & {"bytes", "path", "url"}:
        return name
    inner = next((key for key, item in value.items() if any(map(kind_of, cells_in(item)))), None)
    return name if inner is None else _path_to_media(f"{name}.{inner}", value[inner])


def cells_in(value: Any) -> Iterator[Any]:
    if isinstance(value, list) or isinstance(value, dict) and "bytes" not in value:
        for item in value if isinstance(value, list) else value.values():
            yield from cells_in(item)
    else:
        yield value

"""The keys of a record that mean something to us. The keys of a group are names for one thing."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable

from vl_lightning.data.row import plain as plain

CHAT = ("messages", "conversations", "conversation")
IMAGES = ("images", "image")
VIDEOS = ("videos", "video")
QUESTION = ("question", "query", "prompt", "instruction", "text")
ANSWER = ("answer", "response", "completion", "output", "caption", "multiple_choice_answer")
SYSTEM = ("system", "system_prompt", "system_message")
OPTIONS = ("choices", "options")
HINT = ("hint", "context", "passage")
SPANS = ("spans", "relevant_windows")
ID = ("id", "qid", "question_id")

GROUPS = (CHAT, IMAGES, VIDEOS, QUESTION, ANSWER, SYSTEM, OPTIONS, SPANS, ID)
TEXT = (*QUESTION, *ANSWER, *SYSTEM, "input")
ALL = (
    *(key for group in GROUPS for key in group),
    *("texts", "input", "history", "answers", "tools", "objects", "detections", "vid", "chosen", "rejected"),
    *("hint", "pages", "sample_fps", "video_start", "video_end"),
    *("positive", "negatives"),
)
OF_MATCHES = ("anchor", "negative", "sentence1", "sentence2", "sentence_1", "sentence_2", "text1", "text2")
"""Further names by which the header of a table of queries and documents is known."""
# Other names for a row's media. They count where it has none of ours, and the value is a file.
MEDIA_ALIAS = re.compile(
    r"(?:image|img|picture|photo|video)s?_?(?:(?:file)?_?(?:name|path|url)?s?|base64|b64|bytes)"
    r"|file_?(?:name|path)?|path|url"
)
NUMBERED_IMAGE = re.compile(r"(?:image|img)_?(\d{1,3})")
_MARKED = re.compile(r"(.*?)[_-]?(\d{1,2}|[a-z])")


@functools.lru_cache(maxsize=1024)
def words(key: str) -> str:
    """A key in lower case, with "_" between its words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", key.strip()).lower()


def series(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Keys that differ only in a last letter or number, such as option_a and option_b: by stem, then by that mark."""
    return _series(tuple(names))


@functools.lru_cache(maxsize=256)
def _series(names: tuple[str, ...]) -> dict[str, dict[str, str]]:
    by_stem: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if len(name) < 100 and (match := _MARKED.fullmatch(name)):
            by_stem[match[1]][match[2]] = name
    return {stem: dict(sorted(marks.items())) for stem, marks in by_stem.items() if len(marks) > 1}

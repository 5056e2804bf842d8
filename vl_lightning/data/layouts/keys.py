"""The keys of a record that mean something to us. Within a group, the first one present is used."""

import functools
import re

CHAT = ("messages", "conversations", "conversation")
IMAGES = ("images", "image")
VIDEOS = ("videos", "video")
QUESTION = ("question", "query", "prompt", "instruction", "text")
ANSWER = ("answer", "response", "completion", "output", "caption", "multiple_choice_answer")
SYSTEM = ("system", "system_prompt", "system_message")
OPTIONS = ("choices", "options")
SPANS = ("spans", "relevant_windows")
ID = ("id", "qid", "question_id")

GROUPS = (CHAT, IMAGES, VIDEOS, QUESTION, ANSWER, SYSTEM, OPTIONS, SPANS, ID)
TEXT = (*QUESTION, *ANSWER, *SYSTEM, "input")
ALL = (
    *(key for group in GROUPS for key in group),
    *("texts", "input", "history", "answers", "tools", "objects", "detections", "vid", "chosen", "rejected"),
)
# Other names for a row's media. They count where it has none of ours, and the value is a file.
MEDIA_ALIAS = re.compile(
    r"(?:image|img|picture|photo|video)s?_?(?:(?:file)?_?(?:name|path|url)?s?|base64|b64|bytes)"
    r"|file_?(?:name|path)?|path|url"
)
NUMBERED_IMAGE = re.compile(r"(?:image|img)_?(\d{1,3})")


@functools.lru_cache(maxsize=1024)
def plain(key: str) -> str:
    """A key without the case and spacing that spreadsheets and people add."""
    return re.sub(r"\s+", "_", str(key).strip().lower())

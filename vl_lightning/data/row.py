"""The one form that every layout is read into."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

Takes = Literal["answers", "pairs", "prompts", "matches"]
"""What an objective wants of a record: an answer to learn, a better and a worse one, a question to sample for, or a
query with its documents."""


@functools.lru_cache(maxsize=1024)
def plain(key: str) -> str:
    """A key without the case and spacing that spreadsheets and people add."""
    return re.sub(r"\s+", "_", str(key).strip().lower())


@dataclass(frozen=True)
class Image:
    source: str | bytes
    """An absolute path, an http(s) URL that the user allowed, or the encoded file."""
    max_pixels: int | None = None
    min_pixels: int | None = None
    size: tuple[int, int] | None = None
    """The width and height to resize it to, whatever the limits."""
    pages: str | None = None
    """Of a document: which to show, such as "1,3-5"."""


@dataclass(frozen=True)
class Video:
    source: str | bytes | tuple[Image, ...]
    """As for an image, or a list of frames."""
    fps: float | None = None
    """The rate to sample at; for a list of frames, the rate that they were taken at."""
    start: float | None = None
    end: float | None = None
    max_pixels: int | None = None
    frames: int | None = None
    """How many to take, whatever the rate."""


@dataclass(frozen=True)
class Box:
    """A box (x1, y1, x2, y2) or a point (x, y); the encoder writes it in the model family's convention."""

    values: tuple[float, ...]
    image: int = 0
    """Which of the row's images it lies on."""
    relative: bool = False
    """True: fractions of the width and height. False: pixels of the upright image."""
    in_json: bool = False
    """Written as a plain list, also in a family that has tokens for boxes."""


@dataclass(frozen=True)
class Ref:
    """The name of an object that a box shows."""

    text: str


Part = str | Image | Video | Box | Ref


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    parts: tuple[Part, ...]
    """No empty strings, and no two strings in a row."""
    tool_calls: tuple[dict[str, Any], ...] = ()
    """Each is {"name": str, "arguments": dict}."""
    reasoning: str | None = None
    weight: float = 1.0
    """Scales the loss of an assistant turn; 0 leaves the turn unlabelled."""
    openings: tuple[tuple[str, float], ...] = ()
    """Pieces that its text begins with, each with a weight of its own."""

    @property
    def is_learned(self) -> bool:
        return self.role == "assistant" and bool(self.weight or any(weight for _, weight in self.openings))


@dataclass(frozen=True)
class Row:
    turns: tuple[Turn, ...]
    """At least one is a user's. There may be no assistant turn: rows to predict and rows for heads need none."""
    tools: tuple[dict[str, Any], ...] = ()
    id: str | int | None = None
    answers: tuple[str, ...] = ()
    """Every right answer to the last question, where the record lists several."""
    spans: tuple[tuple[float, float], ...] = ()
    """Temporal grounding targets, in seconds."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The record as it was read. Heads take their targets from here."""
    notes: tuple[str, ...] = ()
    """Harmless repairs made while reading, as short fixed phrases that `check` counts."""
    group: str | None = None
    """The value of the source's `score_by`."""
    unused: tuple[str, ...] = ()
    """The record's keys that nothing read."""
    paths_tried: tuple[str, ...] = field(default=(), compare=False)
    """Where its media were looked for first, and not found."""
    rejected: "Row | None" = None
    """In a pair: the same chat with the worse answer."""
    options: dict[str, str] = field(default_factory=dict)
    """Of a multiple-choice question, by letter."""
    answer_key: str | None = field(default=None, compare=False)
    """The record's key that holds the last answer, unless a chat or a template gave it."""
    values: dict[str, float] = field(default_factory=dict)
    """Numbers that an objective's `variants` gives it, for its loss."""
    situation: str = ""
    """What poses its question besides its turns, such as an environment's columns. It tells rows apart."""
    is_query: bool = False
    documents: tuple["Row", ...] = ()
    """Of a query. Each has the value `positive`, 1 or 0."""

    def columns(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of these keys that the record has a value for, whatever their case and spacing there."""
        given = {plain(key): value for key, value in self.fields.items() if value is not None}
        return {name: given[plain(name)] for name in names if plain(name) in given}

    @property
    def media(self) -> list[Image | Video]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Image | Video)]

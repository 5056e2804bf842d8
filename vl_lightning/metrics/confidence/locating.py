"""Which tokens wrote which part of an answer."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from math import fsum
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # the report reads calibrations without torch
    from vl_lightning.data.vocabulary import Vocabulary

Range = tuple[int, int]
Path = tuple[str | int, ...]

_MOST_TOKENS_IN_A_CHARACTER = 4
_JSON_PIECE = re.compile(r'\s*+(?P<piece>"(?:[^"\\]|\\.)*+"|\[\s*+\]|\{\s*+\}|[\[\]{},:]|[^\s\[\]{},:]++)', re.DOTALL)


class Spelled:
    """Drawn tokens as text. An end token stands for one character, so that a range can reach it."""

    def __init__(self, pieces: list[str], starts: list[int], ends: list[int], log_probs: Sequence[float]) -> None:
        self.text = "".join(pieces)
        self._starts = starts
        self._ends = ends
        self._log_probs = log_probs

    def log_prob(self, ranges: Iterable[Range]) -> float:
        """Of the tokens that wrote any of these."""
        places: set[int] = set()
        for start, end in ranges:
            places.update(range(bisect_right(self._ends, start), bisect_left(self._starts, end)))
        return fsum(self._log_probs[place] for place in places)


class Speller:
    def __init__(self, vocabulary: "Vocabulary") -> None:
        self._vocabulary = vocabulary
        self._is_banned = vocabulary.banned(len(vocabulary.tokenizer))
        self._decoded = cache(self._decode)

    def __call__(self, ids: Sequence[int], log_probs: Sequence[float]) -> Spelled:
        """Tokens that share a character all have its range."""
        pieces = []
        sizes = []
        first = 0
        for stop in range(1, len(ids) + 1):
            piece = self._decoded(tuple(ids[first:stop]))
            if piece.endswith("\ufffd") and stop < len(ids) and self._may_complete(ids[first : stop + 1]):
                continue
            pieces.append(piece)
            sizes.append(stop - first)
            first = stop
        bounds = [0, *accumulate(map(len, pieces))]
        starts = [start for start, size in zip(bounds, sizes, strict=False) for _ in range(size)]
        ends = [end for end, size in zip(bounds[1:], sizes, strict=True) for _ in range(size)]
        return Spelled(pieces, starts, ends, log_probs)

    def _may_complete(self, ids: Sequence[int]) -> bool:
        """False within a long run of bytes that are no text."""
        return self._decoded(tuple(ids)).count("\ufffd") < _MOST_TOKENS_IN_A_CHARACTER

    def _decode(self, ids: tuple[int, ...]) -> str:
        ends = self._vocabulary.ends
        shown = [token for token in ids if token < len(self._is_banned) and not self._is_banned[token]]
        text = self._vocabulary.tokenizer.decode(
            [token for token in shown if token not in ends], clean_up_tokenization_spaces=False
        )
        return text + "\0" if ids[-1] in ends else text


class Field(NamedTuple):
    path: Path
    text: str
    written_at: Range
    """With the blanks before it, and after a number the character that ends it: those are choices about it too."""

    @property
    def name(self) -> str:
        """As in items[0].price."""
        parts = [
            f".{step}" if isinstance(step, str) and _is_plain(step) else f"[{json.dumps(step, ensure_ascii=False)}]"
            for step in self.path
        ]
        return "".join(parts).removeprefix(".").encode(errors="replace").decode()


def _is_plain(key: str) -> bool:
    return bool(key) and not set(key) & set(".[]")


def fields_in(text: str) -> Iterator[Field]:
    """The values of a valid JSON object or list, or of a code fence around one. An empty list or object is one."""
    path: list[str | int] = []
    wants_key = False
    start = min(place for place in (text.find("{"), text.find("[")) if place >= 0)
    for match in _JSON_PIECE.finditer(text, start):
        piece = match["piece"]
        if piece in ("{", "["):
            wants_key = piece == "{"
            path.append("" if wants_key else 0)
        elif piece in ("}", "]"):
            path.pop()
        elif piece == "," and isinstance(path[-1], int):
            path[-1] += 1
        elif piece in (",", ":"):
            wants_key = piece == ","
        elif wants_key:
            path[-1] = json.loads(piece)
        elif path:
            end = match.end() + 1 if piece[-1].isdigit() else match.end()
            yield Field(tuple(path), piece, (match.start(), end))
        if not path:
            return

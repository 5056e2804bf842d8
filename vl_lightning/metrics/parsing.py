"""Finding time spans in generated text, and what a text says of its spans or boxes.

The text may be anything, cut off anywhere. So nothing here raises, and every repeat in a pattern is
bounded or possessive, which keeps the time linear.
"""

import re

from vl_lightning.metrics.reading import DOUBT, final_answer

Span = tuple[float, float]

_TIME = r"(?<!\d)(?<!\d[.:])((?:\d{1,3}:){0,2}\d{1,9}+(?:\.\d++)?+)(?!\d|:\d)"
_UNIT = r"\s*+(?:seconds?|secs?|s|秒)?+>?+\s*+"
_SPAN = re.compile(
    rf"""
      {_TIME} {_UNIT} (?:to|until|through|-{{1,2}}>?|[–—~到至]) \s*+<? {_TIME}
    | [\[(] \s*+ {_TIME} {_UNIT} , \s*+ {_TIME} {_UNIT} [\])]
    | between \s*+<? {_TIME} {_UNIT} and \s*+<? {_TIME}
    | \bstart \D{{0,16}}+ {_TIME} \D{{0,24}}? \bend \D{{0,16}}+ {_TIME}
    """,
    re.VERBOSE | re.IGNORECASE,
)
_NONE = re.compile(
    r"""(?:```(?:json)?\s*+)? (?: \[\s*+\] | \{\s*+"\w++"\s*+:\s*+\[\s*+\]\s*+\} ) (?:\s*+```)?
    | (?:there[ ](?:are|is)[ ])? none \.?""",
    re.VERBOSE | re.IGNORECASE,
)
_ANOTHER = re.compile(rf"(?i){DOUBT}(?:\W|from|at|between|else|it is|box_start|bbox_2d){{0,24}}+\d")


def final_places(text: str) -> str:
    """The final answer, for its boxes or spans. A closing statement that has none, such as a count, hides none."""
    final = final_answer(text).text
    has_places = says_none(final) or len(re.findall(r"\d[\d.]*+", final)) > 1
    return final if has_places else final_answer(text, whole=True).text


def says_none(text: str) -> bool:
    """Whether it says that there is nothing to find. A text in which nothing can be read does not."""
    return bool(_NONE.fullmatch(text))


def offers_another(text: str) -> bool:
    """Whether a box or span follows a word such as "or"."""
    return bool(_ANOTHER.search(re.sub(r'"label"\s*+:\s*+"[^"]*+"', "label", text)))


def parse_spans(text: str) -> list[Span]:
    """The (start, end) pairs in seconds, in order of mention. A pair that runs backwards is not a span."""
    pairs = ([_seconds(time) for time in match.groups() if time] for match in _SPAN.finditer(text))
    return [(start, end) for start, end in pairs if start <= end]


def _seconds(time: str) -> float:
    return sum(float(part) * 60**place for place, part in enumerate(reversed(time.split(":"))))

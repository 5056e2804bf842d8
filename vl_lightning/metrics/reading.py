"""Finding the final answer in a model's text, for metrics and rewards alike.

The text may be anything, cut off anywhere. So nothing here raises, and the time is linear in its length.
"""

import re
from typing import NamedTuple

from vl_lightning.metrics.text import NOT_JSON, json_in

DOUBT = r"(?i:\b(?:or|maybe|perhaps|possibly|alternatively)\b|或者?)"
"""A word that offers a second answer."""

_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL | re.IGNORECASE)
_BRACE = re.compile(r"\\(?:boxed|fbox)\s?\{|\\.|[{}]", re.DOTALL)
_STATEMENT = re.compile(
    r"""
      (?P<label>
          (?<![a-z"]) (?:answer|(?:correct|final|best)[ ](?:option|choice)) s? [*_ ]{0,4} [:：]
        | ^ [#*_ ]{0,8} (?:final[ ])? answer [*_ ]{0,4} $
        | 答案 [*_ ]{0,4} (?:应该?|选项)? (?:[是为為选][:：]?|[:：]) | 故选[:：]?
        | ^ \#{4} (?=[ ]-?[\d.,/]{1,40}\s*+\Z)
      )
    | \b (?: answer | (?:correct|right|best|final|closest)[ ](?:option|choice) ) s?
      (?:[ ]to[ ](?:the|this|your)[ ]question)? [*_]{0,2} [ ]
      (?: is | are | (?:would|should|must|will)[ ]be ) \b
      (?:,?[ ](?:therefore|thus|then|clearly|most[ ]likely|likely|probably|approximately|about)\b,?)? [*_ ]{0,3} :?
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_LEAD_IN = re.compile(r"(?:\s|\*\*|__|\\\[|\$\$)*+")
_LISTED = r"[ *-]{0,6}\(?(?:[A-Z][.):]|[A-Z]$)"
_LINE = re.compile(rf"[^\n]*+(?:\n\s*+{DOUBT}[^\n]*+)*+")
_LIST = re.compile(rf"{_LISTED}[^\n]*+(?:\n{_LISTED}[^\n]*+)*+", re.MULTILINE)
_SENTENCE_END = re.compile(rf"(?:(?<=[a-z]{{3}})|(?<=\d))\. (?=[A-Z][a-z])(?!{DOUBT})|。(?!或)")
_LIKE_AN_ANSWER = re.compile(r"(?:(?i:option|choice) )?(?:[-−\d$€£\\(\[{]|[A-Z]\b)|(?!not\b)\S+(?: \S+)?$")
_BETWEEN = re.compile(rf"(?:[\s$*.,;/}}]|\\[()\[\]]|\\q?quad|\\text\{{|{DOUBT}|(?i:and|the)\b)*+")
_OFFERED = re.compile(rf"[\s$*,(]{{0,6}}{DOUBT}(?: {DOUBT})? [$(]?(?:-?\d[\d.]*+|[A-Z]\b)\)?(?=[\s$*.)]*+\Z)")
_MOST_STATEMENTS = 50
_INSIDE = r"(?:(?!</?(?:think|answer)>).)"
_FORM = re.compile(rf"\s*+<think>{_INSIDE}*+</think>\s*+<answer>\s*+{_INSIDE}++</answer>\s*+", re.DOTALL)


class Final(NamedTuple):
    text: str
    is_stated: bool
    """The model marked it as its answer. Otherwise it is all that follows the reasoning."""
    earlier: tuple[str, ...] = ()
    """What it had stated before, latest first. They count where `text` is only a remark: "the answer is rounded"."""


class _Statement(NamedTuple):
    start: int
    end: int
    text: str


def final_answer(text: str, whole: bool = False) -> Final:
    """What the last <answer> tags hold, and of that the last \\boxed{} or statement such as "Answer: 17".

    With `whole`, only the tags count: a transcription or a summary may quote a box or a statement.
    """
    text = _after_reasoning(text)
    tagged = [_Statement(*match.span(), match[1].strip()) for match in _TAGGED.finditer(text)]
    if tagged:
        text = _last(tagged, text)
    if whole or json_in(text) is not NOT_JSON:
        return Final(text.strip(), bool(tagged))
    boxes = _boxed(text)
    statements = [found for found in _stated(text) if not any(found.start < box.start < found.end for box in boxes)]
    if not boxes and not statements:
        return Final(text.strip(), bool(tagged))
    stated = sorted(boxes + statements)
    return Final(_last(stated, text), True, tuple(statement.text for statement in stated[-2:-5:-1]))


def has_think_and_answer(text: str) -> bool:
    return bool(_FORM.fullmatch(text))


def _after_reasoning(text: str) -> str:
    """Reasoning that was cut off is no answer."""
    text = text.rpartition("</think>")[2]
    return "" if text.lstrip().startswith("<think>") else text


def _last(statements: list[_Statement], text: str) -> str:
    """A later answer corrects an earlier one. Answers that are linked by "or" or a comma, or are many, are a list."""
    run = [statements[-1]]
    links = ""
    for earlier in reversed(statements[-_MOST_STATEMENTS:-1]):
        between = _BETWEEN.fullmatch(text, earlier.end, max(earlier.end, run[0].start))
        if not between:
            break
        links += between[0]
        run.insert(0, earlier)
    different = list(dict.fromkeys(statement.text for statement in run))
    if re.search(f"{DOUBT}|/", links):
        return " or ".join(different)
    if re.search("[,;]|and", links) or len(different) > 2:
        return ", ".join(different)
    offered = _OFFERED.match(text, run[-1].end)
    return run[-1].text + (" " + offered[0].strip(" $*,(") if offered else "")


def _boxed(text: str) -> list[_Statement]:
    """Of boxes within boxes, the innermost."""
    found: list[_Statement] = []
    opened: list[re.Match[str]] = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "}" and opened:
            opening = opened.pop()
            holds_a_box = found and found[-1].start > opening.start()
            if opening[0] != "{" and not holds_a_box:
                found.append(_Statement(opening.start(), brace.end(), _unwrapped(text[opening.end() : brace.start()])))
        elif brace[0].endswith("{") and brace[0] != "\\{":
            opened.append(brace)
    return found[-_MOST_STATEMENTS:]


def _stated(text: str) -> list[_Statement]:
    markers = list(_STATEMENT.finditer(text))[-_MOST_STATEMENTS:]
    found = []
    for place, marker in enumerate(markers):
        limit = markers[place + 1].start() if place + 1 < len(markers) else len(text)
        start = _end_of(_LEAD_IN, text, marker.end(), limit)
        end = _end_of_statement(text, start, limit, is_on_new_line="\n" in text[marker.end() : start])
        if link := re.search(rf"(?:{DOUBT}|,)(?i: the)?\s*+\Z", text[start:end][-20:]):
            end -= len(link[0])
        said = _unwrapped(text[start:end])
        # "The answer is found by adding" states nothing.
        is_only_ending = len(markers) == 1 and not text[end:].strip(" \n.。") and not said.startswith("not ")
        if said and (marker["label"] or _LIKE_AN_ANSWER.match(said) or is_only_ending and "\\boxed" not in text):
            found.append(_Statement(marker.start(), end, said))
    return found


def _end_of_statement(text: str, start: int, limit: int, is_on_new_line: bool) -> int:
    if text.startswith(("[", "{", "```"), start) and json_in(text[start:limit]) is not NOT_JSON:
        return limit
    if is_on_new_line and _LIST.match(text, start, limit):
        return _end_of(_LIST, text, start, limit)
    end = _end_of(_LINE, text, start, limit)
    sentence = _SENTENCE_END.search(text, start, end)
    return sentence.start() if sentence else end


def _end_of(pattern: re.Pattern[str], text: str, start: int, limit: int) -> int:
    match = pattern.match(text, start, limit)
    return match.end() if match else start


def _unwrapped(text: str) -> str:
    """Without emphasis, a full stop, or LaTeX around all of it."""
    text = text.strip().removesuffix(".").strip("*_ \n").removesuffix(".")
    for wrapping in (r"\$([^$]*+)\$", r"\\\((.*)\\\)", r"\\(?:text|math)[a-z]{0,2}\{([^{}]*+)\}"):
        if inner := re.fullmatch(wrapping, text):
            text = inner[1].strip()
    label = _STATEMENT.match(text)
    return text[label.end() :].strip() if label and label["label"] else text

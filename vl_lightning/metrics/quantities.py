"""The number or formula that a final answer gives, without its units, and whether two are equal."""

import re
import unicodedata
from decimal import Decimal
from typing import NamedTuple

from vl_lightning.metrics.formulas import same_formula
from vl_lightning.metrics.reading import DOUBT, Final
from vl_lightning.metrics.text import json_in

_LONGEST = 2000  # characters that are read
_SIGNS = str.maketrans(
    {
        "−": "-",
        "–": "-",
        "×": r"\times ",
        "·": r"\cdot ",
        "÷": "/",
        "π": r"\pi ",
        "∞": r"\infty ",
        "≈": "=",
        "±": r"\pm ",
    }
    | {"≤": r"\le ", "≥": r"\ge ", "⁄": "/"}
)
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8}
_FUNCTIONS = "sqrt|sin|cos|tan|log|ln|exp|pi"
_POWER = r"(?:\s?\^\s?(?:-?\d|\{-?\d\}))?+"
# In this order, they turn what people and models write into LaTeX with words between.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"\\[()\[\]]|\*\*|\\?[$€£¥₹]|\\(?:left|right|displaystyle|!)(?![a-z])|`", ""),
        (r"\\[,;: ]|\\q?quad|~", " "),
        (r"\\approx", "="),
        (r"\\[dt]frac", r"\\frac"),
        (r"\{,\}", ","),
        (r"(?:\^\s?\{?\\circ\}?|°|\\degree)(?:\s?[CF]\b)?", " deg "),
        (r"\\(?:text|mathbf|mathrm|textbf)\{([-\d., ]++)\}", r"\1"),
        (rf"\\(?:text[a-z]{{0,2}}|mathrm|mbox)\s?\{{\s*+([^{{}}]*+)\}}{_POWER}", r" \1 unit "),
        (r"\s?(?:\\?%|per ?cent\b)", "%"),
        (r"\((-?\d++),(\d++)\)", r"(\1, \2)"),  # a pair, with no thousands in it
        (r"(?i)(?<!\d )\b(?:minus|negative) (?=\d)", "-"),
        (r"(?<![\d.])(\d{1,3})((?:,\d{3})++|(?: \d{3})++)(?!\d)", lambda match: re.sub("[, ]", "", match[0])),
        (r"(?<=[\d.])[eE]\+?(-?\d{1,3})\b", r"\\times 10^{\1}"),
        (r"(?<=\d) ?[x*] ?(?=10\^)|(?<=\d) x (?=\d)", r"\\times "),
        (rf"(?<=\d)\s*+({'|'.join(_SCALES)})", lambda match: rf"\times 10^{{{_SCALES[match[1]]}}} "),
        (r"\^\s?(-?\d++)|\^\((-?\d++)\)", r"^{\1\2}"),
        (r"√\s?(?:\(([^()]*+)\)|([\d.]++|\w))|(?<![\\a-z])sqrt\(([^()]*+)\)", r"\\sqrt{\1\2\3}"),
        (rf"(?<![\\A-Za-z])({_FUNCTIONS})(?![a-z])(?! [a-z]{{2}})", r"\\\1 "),
        (r"(?<![\d.])(\d++) (\d++)/(\d++)", r"\1\\frac{\2}{\3}"),
        # A unit of one letter, which a variable differs from by the operator beside it.
        (rf"(?:(?<=[\d}}] )|(?<=\d)|(?<=\\pi ))\s*+[mgshlLNJWVAKΩ]{_POWER}(?![\w^]|\s?[-+=*(}}])", " unit "),
    ]
]
_WORD = rf"(?<![\\A-Za-z])(?<!begin\{{)(?<!end\{{)(?![abcxyz]{{2}}\b(?<!by))[A-Za-zµμ]{{2,}}+{_POWER}"
_GAP = re.compile(
    rf"(?:{_WORD}(?:\s?/\s?[A-Za-z]++{_POWER}|\d(?!\d)(?<=m\d)|['’-][a-z]++)*+|(?<=unit )/[a-z]++{_POWER}"
    r"|\b[aI] (?=[a-z]{2}|\d)|[^\x00-\x7f]|[\n?;\"#]|!(?!\S)|\.(?!\d)|:(?!\s?\d)|(?<![\d ]):)"
)
_IS_VALUE = re.compile(r"\d|\\(?:pi|infty|frac|sqrt)|[a-z] ?[+^=] ?[a-z]")
_ASIDE = re.compile(r"\((?=[^()]*?(?<![\\a-z])[a-z]{3})(?! ?(?:or|maybe)\b)[^()]*+\)")
_NAME = re.compile(
    r"(?i)\b(?:table|figure|fig\.|step|page|row|column|line|image|chart|question|option) \d++(?![.,]?\d)"
    r"|\b(?:in|by|for|since) (?:19|20)\d\d\b(?![.,]\d)|(?<!\\)\b[A-Za-z]++\d++\b(?<!m\d)(?![.,]?\d|\^)"
)
_DENIED = re.compile(r"(?i)(?:\bnot|n't|(?:more|less|fewer|greater) than|at least|at most)\W*+$")
_PLAIN = re.compile(r"([-+]?(?:\d{1,60}(?:\.\d{0,60})?|\.\d{1,60}))(?:\\(?:times|cdot)10\^\{(-?\d{1,3})\})?(%?)")


class _Value(NamedTuple):
    before: str
    """The words since the value before it."""
    text: str


def read_number(final: Final) -> str | None:
    """The value that a stated answer opens with, or else the last one, as LaTeX. "4 or 5" gives the list "4, 5"."""
    if isinstance(json_in(final.text), dict):
        return None
    text = _as_latex(final.text[:_LONGEST] if final.is_stated else final.text[-_LONGEST:])
    values = _values(_NAME.sub(" name ", _ASIDE.sub(" aside ", text))) or _values(text)
    if not values and final.earlier:
        return read_number(Final(final.earlier[0], True, final.earlier[1:]))
    lists: list[list[_Value]] = []
    for value in values:
        if lists and _is_linked(lists[-1][-1], value):
            lists[-1].append(value)
        else:
            lists.append([value])
    lists = [members for members in lists if not _DENIED.search(members[0].before)]
    if not lists:
        return None
    opening = lists[0][0].before.casefold().split()
    opens_with_it = final.is_stated and len(opening) <= 1 and opening not in (["the"], ["these"], ["all"], ["both"])
    members = lists[0] if opens_with_it else lists[-1]
    return ", ".join(dict.fromkeys(_result(member.text) for member in members))


def same_number(answer: str, truth: str) -> bool:
    """Of two results of `read_number`."""
    if answer.replace(" ", "") == truth.replace(" ", ""):
        return True
    first = _PLAIN.fullmatch(answer.replace(" ", ""))
    second = _PLAIN.fullmatch(truth.replace(" ", ""))
    if not (first and second):
        return same_formula(answer.replace("%", r"\%"), truth.replace("%", r"\%"))
    # Decimals are compared exactly: math-verify rounds to six places, and so takes 1e-7 for 2e-7.
    given = Decimal(f"{first[1]}e{first[2] or 0}")
    right = Decimal(f"{second[1]}e{second[2] or 0}")
    if first[3] == second[3]:
        return given == right
    percentage, other = (given, right) if first[3] else (right, given)
    return percentage in (other, other * 100)


def _as_latex(text: str) -> str:
    text = re.sub("[⁻⁰¹²³⁴-⁹]++", lambda match: f"^{{{match[0]}}}", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    return text


def _values(text: str) -> list[_Value]:
    """The stretches between words that hold a number or a formula."""
    values = []
    start = 0
    previous_end = 0
    for gap in _GAP.finditer(text + "\n"):
        stretch = _trimmed(text[start : gap.start()])
        if _IS_VALUE.search(stretch):
            values.append(_Value(text[previous_end:start], stretch))
            previous_end = gap.start()
        start = gap.end()
    return values


def _trimmed(stretch: str) -> str:
    """Without the punctuation of the sentence around it."""
    stretch = stretch.lstrip(" \t,=*_/:'").rstrip(" \t,=*_/:'+-(")
    stretch = re.sub(r"^[A-Za-z],? (?=\d)|(?<=\d),? [A-Z]$", "", stretch)
    unclosed = sum(map(stretch.count, "([")) - sum(map(stretch.count, ")]"))
    if unclosed > 0:
        stretch = stretch.removeprefix("(")
    if unclosed < 0:
        stretch = stretch.strip(") ,=")
    if bracketed := re.fullmatch(r"[(\[]([-\d.% ]++)[)\]]", stretch):
        stretch = bracketed[1]
    stretch = re.sub(r"(?<=[\d%]) \([\d.%/ ]++\)$", "", stretch)  # "12 (40%)" is no product
    if re.fullmatch(r"[\d. ]++(?::[\d. ]++){2,}+", stretch):
        return f"({stretch.replace(':', ',')})"  # as a chain of divisions, 1:2:3 would equal 1:3:2
    return re.sub(r"(?<=\d)\s++(?=\d)", ", ", stretch)


def _is_linked(earlier: _Value, later: _Value) -> bool:
    words = re.findall(r"[^\W\d]+", later.before)
    if re.search(DOUBT, later.before):
        return len(words) <= 6
    if words:
        return len(words) <= 2 and words[-1] in ("and", "to", "和")
    return "=" not in earlier.text + later.text


def _result(value: str) -> str:
    """Of "x = 3 + 4 = 7", the 7. An equation such as "x + y = 1" stays whole."""
    left, *others = value.split("=")
    is_name = re.fullmatch(r"\\?[A-Za-z]++(?:_\{?\w++\}?|\([a-z]\))?|(?:\\angle|\\triangle) ?\w*+", left.strip())
    has_variable = re.search(r"(?<![\\A-Za-z])[A-Za-z]", left)
    is_several = any("," in part for part in others[:-1])
    if others and (is_name or not has_variable) and not is_several:
        return others[-1].strip()
    return value

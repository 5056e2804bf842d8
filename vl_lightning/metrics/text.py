"""Scores that compare a generated text with its references."""

import json
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from rapidfuzz.distance import LCSseq, Levenshtein

NOT_JSON = object()


def exact_match(prediction: str, references: Sequence[str]) -> float:
    """Equal to a reference, apart from white space at the ends."""
    return float(prediction.strip() in [reference.strip() for reference in references])


def caseless_match(prediction: str, references: Sequence[str]) -> float:
    return exact_match(prediction.casefold(), [reference.casefold() for reference in references])


def relaxed_accuracy(prediction: str, references: Sequence[str]) -> float:
    """A number within 5% of the reference, or else the same text without case (Masry et al., 2022)."""
    given = _chart_number(prediction)
    for truth in map(_chart_number, references):
        if given is not None and truth is not None and abs(given - truth) <= abs(truth) / 20:
            return 1.0
    return caseless_match(prediction, references)


def _chart_number(text: str) -> Decimal | None:
    """As in ChartQA's usual script, 12% is 0.12."""
    number = re.fullmatch(r"([-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d{1,3})?) ?(%?)", text.strip())
    if not number or len(number[1]) > 100:
        return None
    return Decimal(number[1]) / (100 if number[2] else 1)


def vqa_accuracy(prediction: str, references: Sequence[str]) -> float:
    """min(1, agreeing references / 3), averaged over leaving each reference out (Antol et al., 2015).

    That rule counts votes. Where the references are too few for it, or a few that all differ, any match counts as 1.
    """
    # The usual form drops articles and punctuation, which may be the whole answer.
    answer, *truths = (_vqa_form(text) or text.strip().lower() for text in (prediction, *references))
    agrees = [bool(answer) and truth == answer for truth in truths]
    if len(truths) < 4 or len(set(references)) == len(references) < 10:
        return float(any(agrees))
    return sum(min(1.0, (sum(agrees) - left_out) / 3) for left_out in agrees) / len(agrees)


_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS)} | {"none": "0"}
# VQA equates a contraction with its spelling without apostrophes, unless that is another word (it's, we'll, she'd).
_CONTRACTION = re.compile(
    r"\w+n't(?:'ve)?|(?:could|might|must|not|should|would|we)'ve|he'[ds]|it'(?:d|ll)|\w+'d've|o'clock|ma'am|y'all|'twas"
    r"|(?:how|that|there|they|what|when|where|who|why|you|some(?:body|one|thing))'(?:d|ll|re|s|ve)"
)


def _vqa_form(text: str) -> str:
    original = text = text.replace("\n", " ").replace("\t", " ").strip()
    has_thousands = re.search(r"\d,\d", text)
    for mark in ';/[]"{}()=+\\_-><@`,?!':
        dropped = has_thousands or f"{mark} " in original or f" {mark}" in original
        text = text.replace(mark, "" if dropped else " ")
    words = [word for word in re.sub(r"\.(?!\d)", "", text).lower().split() if word not in ("a", "an", "the")]
    return " ".join(w.replace("'", "") if _CONTRACTION.fullmatch(w) else _DIGITS.get(w, w) for w in words)


def anls(prediction: str, references: Sequence[str]) -> float:
    """1 - edits / the longer length, without case; 0 unless that is above a half (Biten et al., 2019)."""
    answer, *truths = (" ".join(text.lower().split()) for text in (prediction, *references))
    distance = min(Levenshtein.distance(answer, truth) / max(len(answer), len(truth), 1) for truth in truths)
    return 1 - distance if distance < 0.5 else 0.0


def character_errors(prediction: str, references: Sequence[str]) -> tuple[int, int]:
    """The edits to, and the length of, the reference with the lowest error rate."""
    counts = [(Levenshtein.distance(prediction.strip(), truth), len(truth)) for truth in map(str.strip, references)]
    return min(counts, key=lambda count: count[0] / max(count[1], 1))


def rouge_l(prediction: str, references: Sequence[str]) -> float:
    """The F1 of the longest common subsequence of words (Lin, 2004), without stemming."""
    answer = _words(prediction)
    truths = map(_words, references)
    return max(2 * LCSseq.similarity(answer, truth) / max(len(answer) + len(truth), 1) for truth in truths)


# Thai, Lao, Myanmar, Khmer, kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff])"
)


def _words(text: str) -> list[str]:
    # Not \w, which would cut Indic words apart at their vowel signs.
    folded = unicodedata.normalize("NFKC", text).casefold()
    letters = "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in folded)
    return _UNSPACED.sub(r" \1 ", letters).split()


def valid_json(prediction: str) -> float:
    return float(json_in(prediction) is not NOT_JSON)


def json_in(text: str) -> Any:
    """The value, if the whole text, or the code fence that is the whole text, is JSON by RFC 8259."""
    fenced = re.fullmatch(r"```(?:json)?(.*)```", text.strip(), re.DOTALL | re.IGNORECASE)
    try:
        # Python accepts NaN and Infinity, which are not JSON; int() refuses them.
        return json.loads(fenced[1] if fenced else text, parse_constant=int, parse_int=Decimal, parse_float=Decimal)
    except (ValueError, RecursionError, ArithmeticError):
        return NOT_JSON

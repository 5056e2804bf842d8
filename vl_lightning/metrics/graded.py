"""Scores that are made for rewards: of an answer's form, of numbers and choices, and overlaps without a threshold."""

import math
import re
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from scipy.optimize import linear_sum_assignment

from vl_lightning.metrics.overlap import Extent, iou

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*+\})*+)\}")
_INSIDE = r"(?:(?!</?(?:think|answer)>).)*+"
_FORM = re.compile(rf"\s*+<think>{_INSIDE}</think>\s*+<answer>{_INSIDE}</answer>\s*+", re.DOTALL)
_FRACTION = re.compile(r"\\d?frac\{(\d+)\}\{(\d+)\}")
_WHOLE = r"\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,30}+|(?=\.\d)"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?(?:{_WHOLE})(?:\.\d{{1,30}}+|/[1-9]\d{{0,29}}+)?")
_LETTER = re.compile(
    r"^\W*([A-Za-z])\W*$|^\W*([A-Z])[.):]|(?i:answer|option|choice)(?:\s+is)?\W{1,4}([A-Z])\b|\(([A-Z])\)"
)


def final_answer(text: str) -> str:
    """What the last <answer> tags or \\boxed{} hold, or else the whole text."""
    for pattern in (_TAGGED, _BOXED):
        text = (pattern.findall(text) or [text])[-1]
    return text.strip()


def has_think_and_answer(text: str) -> bool:
    return bool(_FORM.fullmatch(text))


def same_number(prediction: str, references: Sequence[str]) -> float | None:
    """By the last number of each text. None if no reference has one."""
    answer, *truths = map(_last_number, (prediction, *references))
    known = [truth for truth in truths if truth is not None]
    return float(answer is not None and any(math.isclose(answer, it, rel_tol=1e-6) for it in known)) if known else None


def _last_number(text: str) -> Fraction | None:
    found = _NUMBER.findall(_FRACTION.sub(r"\1/\2", text.replace("\u2212", "-")))
    try:
        return Fraction(found[-1].replace(",", "")) if found else None
    except ValueError:
        return None


def same_choice(prediction: str, references: Sequence[str]) -> float | None:
    """By the option's letter. None if no reference names one."""
    answer, *truths = map(_letter, (prediction, *references))
    return float(answer is not None and answer in truths) if any(truths) else None


def _letter(text: str) -> str | None:
    """A text that names several letters has chosen none."""
    letters = {"".join(groups).upper() for groups in _LETTER.findall(text.strip())}
    return letters.pop() if len(letters) == 1 else None


def mean_iou(predicted: Sequence[Extent], expected: Sequence[Extent]) -> float:
    """Of the best one-to-one pairing, over the longer list: a missed box and an extra box cost the same."""
    overlaps = np.array([[iou(box, true) for box in predicted] for true in expected], ndmin=2)
    return float(overlaps[linear_sum_assignment(overlaps, maximize=True)].sum()) / max(len(predicted), len(expected), 1)

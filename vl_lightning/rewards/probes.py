"""Finds a broken reward, by giving it right answers, wrong ones and none."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vl_lightning.metrics import Answer, final_answer
from vl_lightning.rewards.base import Reward
from vl_lightning.rewards.weighted import Rewards

# A reward may pay only for an answer in the form that it expects.
_FORMS = (
    "<think>So it is.</think>\n<answer>{}</answer>",
    "\\boxed{{{}}}",
    "<think>So it is.</think>\n\\boxed{{{}}}",
    "<think>So it is.</think>\n<answer>\\boxed{{{}}}</answer>",
    "Answer: {}",
    "#### {}",
)
_ROWS_FOR_A_FORM = 8
_NEARLY_ALL = 0.9

Rewrite = Callable[[Answer, str], Answer]
"""The same row with another text as its answer."""


class Trial(NamedTuple):
    """A reward's values, one for each row."""

    right: np.ndarray
    wrong: np.ndarray
    """Of another row's answer. NaN where all rows have the same."""
    empty: np.ndarray
    is_constant: bool
    """Neither the form of an answer nor its length made a difference."""

    def does_as_well(self, other: np.ndarray) -> bool:
        both = ~np.isnan(self.right) & ~np.isnan(other)
        return bool(both.any() and np.mean(other[both] >= self.right[both]) > 0.5)


def trial(reward: Reward, timeout: float, rows: Sequence[Answer], rewrite: Rewrite, longest: int) -> Trial:
    """`rows` answer with their own references. `longest` is the limit of a sample's tokens."""
    alone = Rewards([reward], timeout=timeout)

    def values(texts: Sequence[str]) -> np.ndarray:
        return alone([rewrite(row, text) for row, text in zip(rows, texts, strict=False)]).values[:, 0]

    finals = [final_answer(row.prediction).text for row in rows]
    forms = [[row.prediction for row in rows]]
    if not (reward.compares and (reward.is_built_in or reward.costs)):
        forms += [[form.format(final) for final in finals] for form in _FORMS]
    tried = [values(texts[:_ROWS_FOR_A_FORM]) for texts in forms] if len(forms) > 1 else [np.zeros(1)]
    texts = forms[int(np.argmax([np.nan_to_num(found, nan=-1e30).sum() for found in tried]))]

    others = _other_rows(rows, finals)
    wrong = values([texts[other] for other in others])
    wrong[others == np.arange(len(rows))] = np.nan
    right = values(texts)
    empty = values([""] * len(rows))
    empty[[not final for final in finals]] = np.nan
    if not reward.compares:
        rambling = rewrite(rows[0], "and so on " * longest)
        tried.append(alone([replace(rambling, ids=rambling.ids[:longest])]).values[:, 0])
    is_constant = all(np.array_equal(found[:1], tried[0][:1], equal_nan=True) for found in tried)
    return Trial(right, wrong, empty, is_constant)


def fault_in(name: str, reward: Reward, weight: float, tried: Trial) -> str | None:
    """A reward of an answer's form or length is the same for a wrong answer, and need not be broken."""
    if weight <= 0 or np.isnan(tried.right).all() or not (reward.compares or tried.is_constant):
        return None
    if not reward.compares and (reward.is_built_in or np.nanmax(tried.right) <= 0):  # a penalty that none deserved
        return None
    probes = {"a wrong answer (another row's)": tried.wrong, "an empty answer": tried.empty}
    as_good = [probe for probe, values in probes.items() if tried.does_as_well(values)]
    if not as_good:
        return None
    return (
        f"The reward {name} gives {' and '.join(as_good)} as much as the right one, so it teaches nothing. "
        "Check what it compares, and the references' form."
    )


def leak_in(rows: Sequence[Answer]) -> str | None:
    """A prompt may mention its answer. It gives it away if nearly all prompts have theirs after the same words."""
    references = [final_answer(row.references[0]).text if row.references else "" for row in rows]
    if len(rows) < 3 or max(Counter(references).values()) >= _NEARLY_ALL * len(rows):
        return None
    cues: Counter[str] = Counter()
    for row, reference in zip(rows, references, strict=True):
        texts = [part for turn in row.turns for part in turn.parts if isinstance(part, str)] or [row.question]
        cues.update(_words_before(reference, "\n".join(texts)))
    for cue, count in cues.most_common(1):
        if count >= _NEARLY_ALL * len(rows):
            return (
                f"The prompts leak their answers: in {count:,} of {len(rows):,} rows the reference follows {cue!r}. "
                "Take it out of the prompts."
            )
    return None


def _words_before(reference: str, prompt: str) -> set[str]:
    """Those before each place where the prompt has the reference."""
    pieces = prompt.split(reference) if reference else [prompt]
    cues = set()
    for before, after in zip(pieces, pieces[1:], strict=False):
        is_whole = not before[-1:].isalnum() and not after[:1].isalnum()
        words = before.rpartition("\n")[2][-80:].split()
        if is_whole and words and any(map(str.isalpha, words[-1])):
            cues.add(" ".join(words[-2:]) if len(words[-1]) < 5 else words[-1])
    return cues


def _other_rows(rows: Sequence[Answer], finals: Sequence[str]) -> np.ndarray:
    """For each row, the next whose answer is not right for it too; or itself."""
    others = []
    for place, row in enumerate(rows):
        rights = {final_answer(text).text.casefold() for text in (row.prediction, *row.references)}
        later = [*range(place + 1, len(rows)), *range(place)]
        others.append(next((other for other in later if finals[other].casefold() not in rights), place))
    return np.array(others)

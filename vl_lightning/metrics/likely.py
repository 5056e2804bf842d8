"""A head's prediction that knows how likely the head found it. It is a plain text, number or list in all else."""

from typing import Any


class Likely:
    log_prob: float


class _Text(str, Likely):
    pass


class _Number(int, Likely):
    pass


class _List(list[Any], Likely):
    pass


def with_log_prob(prediction: str | int | list[Any], log_prob: float) -> Likely:
    likely: Likely = {str: _Text, int: _Number, list: _List}[type(prediction)](prediction)
    likely.log_prob = log_prob
    return likely

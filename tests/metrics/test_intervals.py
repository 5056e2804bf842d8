"""Intervals, against what theory gives for a share."""

import numpy as np
import pytest

from vl_lightning.metrics import intervals

RIGHT = [float(number % 4 > 0) for number in range(400)]
REACH = 1.96 * np.sqrt(0.75 * 0.25 / 400)


def ratios(values):
    return [(value, 1) for value in values]


def interval(values, groups):
    return intervals.interval_of(intervals.resampled([{"share": ratio} for ratio in ratios(values)], groups)["share"])


def test_more_questions_about_the_same_images_do_not_narrow_an_interval():
    assert interval(RIGHT, range(400)) == pytest.approx((0.75 - REACH, 0.75 + REACH), abs=0.006)
    repeated = np.repeat(RIGHT, 9)
    assert interval(repeated, np.arange(3600) // 9) == interval(RIGHT, range(400))
    assert interval(repeated, range(3600)) == pytest.approx((0.75 - REACH / 3, 0.75 + REACH / 3), abs=0.003)
    assert intervals.resampled([{"share": (1, 1)}, {"share": (0, 1)}], [7, 7]) == {}


def test_portions_give_about_the_same_interval():
    values = np.repeat(RIGHT, 9)
    found = intervals.by_portions(lambda rows: {"share": values[rows].mean()}, {"share": 0.75}, np.arange(3600) // 9)
    assert 0.6 * REACH < found["share"].high - 0.75 < 1.8 * REACH


def test_pairing_shows_a_small_steady_gain_and_not_a_lucky_one():
    def difference(changed):
        other = [1 - value if number in changed else value for number, value in enumerate(RIGHT)]
        return intervals.paired_difference(ratios(other), ratios(RIGHT), range(400))

    steady = difference(range(0, 40, 4))
    assert steady.is_clear and steady.value == pytest.approx(10 / 400)
    assert not intervals.unpaired_difference(steady.value, *[interval(RIGHT, range(400))] * 2).is_clear
    lucky = difference({*range(0, 160, 4), *range(1, 120, 4)})
    assert not lucky.is_clear and lucky.value == pytest.approx(10 / 400)
    assert not intervals.paired_difference(ratios([1, 1]), ratios([0, 0]), [0, 1]).is_clear

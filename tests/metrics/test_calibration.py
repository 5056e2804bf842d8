"""The probability of each part of an answer, what counts as right, and the calibration's statistics."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, log_expit
from scipy.stats import binomtest
from transformers import AutoTokenizer

from vl_lightning.data.vocabulary import Vocabulary
from vl_lightning.metrics import f1
from vl_lightning.metrics.confidence.calibration import Calibration, Judged
from vl_lightning.metrics.confidence.claims import Claim
from vl_lightning.metrics.confidence.curve import Curve
from vl_lightning.metrics.confidence.locating import fields_in
from vl_lightning.metrics.confidence.quality import Quality, calibration_error, kept_by_threshold
from vl_lightning.metrics.confidence.rating import Rater
from vl_lightning.metrics.confidence.verdicts import verdicts
from vl_lightning.metrics.predictions import prediction_record
from vl_lightning.pack import Exchange
from vl_lightning.tuning.spec import ModelSpec

HALF = math.log(0.5)


@pytest.fixture(scope="module")
def rated(models):
    """rated(text): its line and claims, where a token has probability 0.5 if it follows a ~, and else 1."""
    folder = models("qwen3_5")
    vocabulary = Vocabulary(AutoTokenizer.from_pretrained(folder), ModelSpec(str(folder)).frontend.markers)

    def rate(text, opening="", ends=True):
        ids = []
        log_probs = []
        for place, piece in enumerate((text + "<|im_end|>" if ends else text).split("~")):
            of_piece = vocabulary.tokenizer.encode(piece, add_special_tokens=False)
            ids += of_piece
            log_probs += [HALF if place and not number else 0.0 for number in range(len(of_piece))]
        generated = vocabulary.answer(ids, log_probs, [], opening)
        line = prediction_record(Exchange(None, "", (), (), (1, 1)), generated, {})
        return line, Rater(vocabulary, {}, "").rate(line, generated)

    return rate


@pytest.mark.parametrize(
    ("text", "confidence"),
    [
        ("~c~at", 0.25),
        ("cat~", 0.5),
        ("~<think>~cat?</think>~\n\n~cat", 0.5),
        ("~It is 1~7. Answer: 1~7~", 0.25),
        ("~So <answer>~猫</answer>~", 0.5),
        ("~", 0.5),
    ],
)
def test_an_answer_is_rated_without_what_leads_to_it(rated, text, confidence):
    assert rated(text)[0]["confidence"] == confidence


def test_reasoning_that_was_cut_off_leaves_no_confidence(rated):
    assert rated("Let me", opening="<think>\n", ends=False)[0]["confidence"] == 0


def test_each_field_has_the_probability_of_its_own_tokens(rated):
    line, _ = rated(
        '~So.</think>\n\n```json\n{"~名": "é猫~x", "a.b": [1~, {"c":~ null}, ~[]], "d": "\\"}"~}\n```', "<think>"
    )
    assert {name: (field["value"], field["confidence"]) for name, field in line["fields"].items()} == {
        "名": ("é猫x", 0.5),
        '["a.b"][0]': (1, 0.5),
        '["a.b"][1].c': (None, 0.5),
        '["a.b"][2]': ([], 0.5),
        "d": ('"}', 1),
    }


@pytest.mark.slow
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.dictionaries(
        st.text(max_size=3),
        st.recursive(
            st.none() | st.booleans() | st.integers() | st.text('a"\\,:[] '),
            lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a"{', max_size=2), inner, max_size=3),
            max_leaves=6,
        ),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from([None, 2]),
)
def test_the_fields_are_those_that_json_f1_counts(value, indent):
    fields = list(fields_in(json.dumps(value, indent=indent)))
    found = {(field.path, *next(f1.leaves(json.loads(field.text)))[1:]) for field in fields}
    assert found == set(f1.leaves(value)) and len({field.name for field in fields}) == len(found)


def test_each_box_is_rated_with_its_label_and_paired_once(rated):
    boxes = [("[0, 0, 1~0, 10]", "~Cat"), ("[0, 0, 10, 11]", "cat"), ("[50, 50, 60, 60]", "~cat"), ("[25, 25]", "dog")]
    line, claims = rated("[" + "~, ".join(f'{{"bbox_2d": {box}, "label": "{label}"}}' for box, label in boxes) + "]")
    assert [box["confidence"] for box in line["boxes"]] == [0.25, 1, 0.5, 1]
    truths = [([0, 0, 10, 10], "cat"), ([50, 50, 60, 60], "dog"), ([20, 20, 30, 30], "dog")]
    reference = json.dumps([{"bbox_2d": box, "label": label} for box, label in truths])
    *_, first, second, mislabelled, point = verdicts(claims, [reference], {}, [])
    assert (first + second, mislabelled, point) == (1, False, True)
    assert verdicts(claims, ["[]"], {}, [])[-4:] == [False] * 4
    assert set(verdicts(claims, ["A cat."], {}, [])) == {None}


@pytest.mark.parametrize(
    ("scores", "is_right"),
    [
        ({"valid_json": 1, "json_f1": 0.9}, False),
        ({"exact_match": 0, "box_accuracy@0.75": 1}, True),
        ({"cer": 0, "exact_match": 0}, True),
        ({"mine": 0.6}, True),
        ({"valid_json": 1}, False),
    ],
)
def test_the_first_metric_that_tells_decides_what_is_right(rated, scores, is_right):
    _, claims = rated('{"a": 1.0, "b": true}')
    assert verdicts(claims, ['{"b": 1, "a": 1}'], scores, ["mine"]) == [is_right, True, False]


@pytest.mark.parametrize(("middle", "spread", "slope"), [(-3, 0.1, 20), (6, 3, 0.4), (-90, 30, 0.05)])
def test_the_curve_finds_the_true_chance_at_any_scale(middle, spread, slope):
    random = np.random.default_rng(0)
    odds = random.normal(middle, spread, 2000)
    chances = expit(slope * (odds - middle) + 2)
    curve = Curve.fitted(log_expit(odds), random.random(len(odds)) < chances)
    assert np.abs(curve(log_expit(odds)) - chances).mean() < 0.02


def test_rows_that_are_all_right_vouch_neither_for_certainty_nor_for_a_wild_guess():
    log_probs = log_expit(np.random.default_rng(0).normal(6, 2, 50))
    curve = Curve.fitted(log_probs, np.ones(50, bool))
    assert 0.97 < curve(log_probs).mean() < 0.995
    assert curve(np.log([1e-4]))[0] < 0.5


def test_a_row_is_rated_by_a_curve_that_saw_no_row_of_its_image():
    def confidences(is_first_right):
        log_probs = np.random.default_rng(0).normal(-1, 0.3, 60)
        claims = [Claim("answers", log_prob, {}) for log_prob in log_probs]
        rights = [is_first_right if row < 3 else row % 2 == 0 for row in range(60)]
        Calibration().learn([Judged(claim, rights[row], row, row // 3) for row, claim in enumerate(claims)])
        return [claim.record["confidence"] for claim in claims]

    assert confidences(True)[:3] == confidences(False)[:3]
    assert confidences(True)[3] > confidences(False)[3]


def test_the_error_and_the_bounds_are_the_usual_ones():
    confidences = np.array([1, 0.95, 0.95, 0.55, 0.5])
    is_right = np.array([True, True, False, True, True])
    assert calibration_error(confidences, is_right) == pytest.approx((0.9 + 0.95) / 5)
    kept = kept_by_threshold(confidences, is_right, np.arange(5))
    assert [(item.threshold, item.share) for item in kept] == [(1, 0.2), (0.95, 0.6), (0.55, 0.8), (0.5, 1)]
    assert kept[-1].at_least == pytest.approx(binomtest(4, 5).proportion_ci().low)
    assert kept_by_threshold(confidences, is_right, np.zeros(5))[-1].at_least < 0.025


def test_a_threshold_keeps_its_promise_on_new_rows_and_few_rows_give_none():
    random = np.random.default_rng(0)

    def threshold(rows):
        """A confidence is the chance of being right. So above t, the true accuracy is (1 + t) / 2."""
        confidences = random.uniform(0.6, 1, rows)
        kept = kept_by_threshold(confidences, random.random(rows) < confidences, np.arange(rows))
        return Quality(rows, 0, 0, 0, kept).for_accuracy(0.9)

    found = [kept for _ in range(100) if (kept := threshold(600))]
    assert len(found) > 70 and sum((1 + kept.threshold) / 2 < 0.9 for kept in found) <= 5
    assert not any(threshold(30) for _ in range(20))

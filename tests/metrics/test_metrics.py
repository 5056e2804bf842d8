import itertools
import json
import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics import Metric
from torchmetrics.functional.text import char_error_rate, rouge_score

from vl_lightning.errors import UserError
from vl_lightning.metrics import Answer, Scorer, TextBox, overlap, parse_boxes, parse_spans, span_scores, text

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
CER = "torchmetrics.text.CharErrorRate"


def score(name, prediction, *references):
    return Scorer([name]).compute([Answer(prediction, references)])[name]


@pytest.mark.parametrize(
    "name, prediction, references, expected",
    [
        ("exact_match", " cat\n", ["dog", "cat"], 1),
        ("exact_match", "Cat", ["cat"], 0),
        ("anls", "Coca  cola", ["coca cola"], 1),
        ("anls", "CocaCola", ["Pepsi", "Coca Cola"], 1 - 1 / 9),
        ("anls", "sitting", ["kitten"], 1 - 3 / 7),
        ("anls", "abxy", ["abcd"], 0),  # The distance must be below 0.5.
        ("anls", "", [""], 1),
        ("cer", "sitting", ["kitten"], 3 / 6),
        ("cer", "sitting", ["kitten", "sittings"], 1 / 8),
        ("cer", "abcd", ["x"], 4),
        ("rouge_l", "police kill the gunman", ["police killed the gunman"], 0.75),  # These two are Lin's examples.
        ("rouge_l", "the gunman kill police", ["police killed the gunman"], 0.5),
        ("rouge_l", "A cat!", ["no", "a big black cat"], 2 / 3),
        ("rouge_l", "猫在桌子上", ["猫在椅子上。"], 0.8),
        ("rouge_l", "Кошка спит", ["кошка ест"], 0.5),
        ("rouge_l", "बिल्ली सोती है", ["बिल्ली खाती है"], 2 / 3),
        ("rouge_l", "", ["cat"], 0),
        ("valid_json", '{"a": [1, null]}', [], 1),
        ("valid_json", '```json\n{"a": 1}\n```\n', [], 1),
        ("valid_json", 'Here: {"a": 1}', [], 0),
        ("valid_json", '{"a": NaN}', [], 0),
        ("valid_json", '{"a": 1', [], 0),
        ("valid_json", "", [], 0),
        ("box_accuracy", "[0, 0, 10, 5]", ["[0, 0, 10, 10]"], 1),
        ("box_accuracy", "[0, 0, 10, 4]", ["[0, 0, 10, 10]"], 0),
        ("box_accuracy@0.75", "[0, 0, 10, 7]", ["[0, 0, 10, 10]"], 0),
        ("box_accuracy@0.75", "[0, 0, 10, 7]", ["[0, 0, 10, 10]", "[0, 0, 10, 8]"], 1),
        ("box_accuracy", "[10, 10, 0, 0]", ["[0, 0, 10, 10]"], 0),
        ("box_accuracy", "on the left", ["[0, 0, 10, 10]"], 0),
        ("box_accuracy", "[0, 0, 10, 10] [0, 0, 10, 10]", ["[0, 0, 10, 10]"], 0.5),
        ("box_accuracy", "[0, 0, 10, 10]", ["[0, 0, 10, 10] [0, 0, 10, 9]"], 0.5),
        ("box_accuracy", "[1, 0, 11, 9] [-3, 0, 7, 9]", ["[0, 0, 10, 9] [4, 0, 14, 9]"], 1),  # Greedy finds one pair.
        ("miou", "From 2 to 6 seconds. Then 4 to 8.", ["From 4.0 to 8.0 seconds."], 1 / 3),
        ("r1@0.3", "From 2 to 6 seconds.", ["4 - 8"], 1),
        ("r1@0.35", "From 2 to 6 seconds.", ["4 - 8"], 0),
        ("r1@0.5", "0.1 - 0.3", ["0.1 - 0.5"], 1),
        ("miou", "at the end", ["4 - 8"], 0),
    ],
)
def test_worked_values(name, prediction, references, expected):
    assert score(name, prediction, *references) == pytest.approx(expected)


@pytest.mark.parametrize("agreeing, expected", [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqa_accuracy_leaves_each_reference_out(agreeing, expected):
    assert score("vqa_accuracy", "yes", *["yes"] * agreeing, *["no"] * (10 - agreeing)) == pytest.approx(expected)


def test_vqa_normalisation():
    same = [
        ("The two Dogs.", "2 dogs"),
        ("none", "0"),
        ("100,978", "100978"),
        ("dont", "don't"),
        ("t-shirt", "t shirt"),
    ]
    different = [("1.5", "15"), ("its", "it's"), ("10:30", "10 30"), ("eleven", "11")]
    assert [score("vqa_accuracy", *pair) for pair in same + different] == [1] * 5 + [0] * 4


def test_vqa_accuracy_takes_a_few_answers_as_alternatives_and_never_an_empty_one():
    assert [score("vqa_accuracy", "b", *references) for references in ("ab", "abb", "abcde", "ac")] == [1, 1, 1, 0]
    assert [score("vqa_accuracy", *pair) for pair in [("", "A"), ("", "?"), ("the", "A"), ("a", "A")]] == [0, 0, 0, 1]


def test_decomposed_accents_match():
    names = ["exact_match", "caseless_match", "vqa_accuracy", "anls", "cer"]
    assert list(Scorer(names).compute([Answer("caf\u00e9", ("cafe\u0301",))]).values()) == [1, 1, 1, 1, 0]


def test_box_f1_needs_the_label_and_is_given_for_each_class():
    def written(*boxes):
        return json.dumps([{"bbox_2d": [x, 0, x + 10, 10], "label": label} for x, label in boxes])

    truth = written((0, "cat"), (50, "dog"))
    swapped = Scorer(["box_accuracy", "box_f1"]).compute([Answer(written((0, "dog"), (50, "cat")), (truth,))])
    assert swapped == {"box_accuracy": 1, "box_f1": 0, "box_f1/cat": 0, "box_f1/dog": 0}
    answers = [Answer(written((2, "Cat"), (50, "dog")), (truth,)), Answer(written((0, "dog"), (9, "elk")), ("[]",))]
    assert Scorer(["box_f1"]).compute(answers) == pytest.approx({"box_f1": 2 / 3, "box_f1/cat": 1, "box_f1/dog": 2 / 3})
    assert Scorer(["box_f1@0.9"]).compute(answers[:1])["box_f1@0.9"] == 0.5
    assert score("box_f1", "[]", "[]") == 1


def test_json_f1_is_over_fields_and_blind_to_key_order():
    truth = '{"total": 5, "tax": null, "items": [{"name": "tea"}, {"name": "milk"}]}'
    assert (
        score("json_f1", '```json\n{"items": [{"name": "tea"}, {"name": "milk"}], "tax": null, "total": 5.0}```', truth)
        == 1
    )
    wrong = Answer('{"total": "5", "items": [{"name": "tea"}, {"name": "oil"}]}', (truth,))
    expected = {"json_f1": 2 / 7, "json_f1/items.name": 0.5, "json_f1/tax": 0, "json_f1/total": 0}
    assert Scorer(["json_f1"]).compute([wrong, Answer("x", ("no JSON",))]) == pytest.approx(expected)
    assert score("json_f1", '{"total": 5', truth) == score("json_f1", '{"a": true}', '{"a": 1}') == 0


def test_caseless_match_ignores_case_and_nothing_else():
    answers = [Answer(prediction, ("Straße 1",)) for prediction in (" STRASSE 1", "straße 1.", "strasse one")]
    assert [Scorer(["caseless_match"]).compute([answer])["caseless_match"] for answer in answers] == [1, 0, 0]


def test_cer_is_over_the_corpus_and_other_scores_over_rows():
    answers = [Answer("x", ("a",)), Answer("abcdefghi", ("abcdefghi",))]
    assert char_error_rate(["x", "abcdefghi"], ["a", "abcdefghi"]) == pytest.approx(0.1)
    assert Scorer(["cer", "exact_match"]).compute(answers) == {"cer": 0.1, "exact_match": 0.5}


@seeded
@given(st.text("abc ", max_size=80), st.text("abc ", max_size=80))
def test_cer_and_rouge_agree_with_torchmetrics(first, second):
    edits, length = text.character_errors(f"x{first}x", [f"x{second}x"])
    assert edits / length == pytest.approx(float(char_error_rate(f"x{first}x", f"x{second}x")))
    expected = rouge_score(first, second, rouge_keys="rougeL")["rougeL_fmeasure"]
    assert text.rouge_l(first, [second]) == pytest.approx(float(expected))


@seeded
@given(*[st.lists(st.integers(0, 9).map(lambda x: (x, 0, x + 10, 1)), min_size=5, max_size=5)] * 2)
def test_box_matching_is_the_best_of_all_pairings(predicted, expected):
    best = max(
        sum(abs(box[0] - true[0]) <= 3 for box, true in zip(order, expected, strict=True))
        for order in itertools.permutations(predicted)
    )
    assert overlap.box_accuracy(predicted, expected, 0.5) == best / 5


def test_span_scores():
    assert span_scores((2, 8), [(20, 30), (2, 12)]) == {"r1@0.3": 1, "r1@0.5": 1, "r1@0.7": 0, "miou": 0.6}
    for failed in (None, (3, 3), (math.nan, math.nan)):
        assert span_scores(failed, [(2, 12)]) == {"r1@0.3": 0, "r1@0.5": 0, "r1@0.7": 0, "miou": 0}
    assert Scorer(["miou"]).row_scores(Answer("2 - 8", ("2 - 8",), spans=((2, 12),))) == {"miou": 0.6}


def test_rows_without_a_target_are_left_out_of_that_metric():
    answers = [Answer("[0, 0, 1, 1]", ("[0, 0, 1, 1]",)), Answer("dog", ("cat",)), Answer("cat", ())]
    scorer = Scorer(["box_accuracy", "exact_match", "miou", CER])
    assert scorer.compute(answers) == pytest.approx({"box_accuracy": 1, "exact_match": 0.5, "CharErrorRate": 0.2})
    assert scorer.compute([]) == {}


@pytest.mark.parametrize("metrics", [["anls", "cer"], ["anls"], ["cer"], [], [CER]])
def test_badness_puts_the_worst_last(metrics):
    answers = [Answer(prediction, ("kitten",)) for prediction in ("kitten", "mitten", "dog")]
    right, near, wrong = map(Scorer(metrics).badness, answers)
    assert 0 == right < near < wrong


class Lengths(Metric):
    """Behaves as if a second rank held the same rows."""

    def __init__(self, scale=1):
        super().__init__(distributed_available_fn=lambda: True, dist_sync_fn=lambda state, group: [state, state])
        self.scale = scale
        self.add_state("totals", torch.zeros(2), dist_reduce_fx="sum")

    def update(self, predictions, targets):
        self.totals += torch.tensor([len("".join(predictions)), len("".join(targets))])

    def compute(self):
        return dict(zip(("predicted", "true"), self.totals * self.scale, strict=True))


def test_custom_metric_neither_syncs_nor_remembers():
    scorer = Scorer([{"class_path": f"{__name__}.Lengths", "init_args": {"scale": 10}, "name": "n"}, "exact_match"])
    assert scorer.names == ["exact_match", "n_predicted", "n_true"]
    answers = [Answer("ab", ("abc", "unused")), Answer("c", ("c",))]
    assert scorer.compute(answers) == scorer.compute(answers) == {"exact_match": 0.5, "n_predicted": 30, "n_true": 40}
    assert scorer.row_scores(answers[1]) == {"exact_match": 1}


def test_custom_metric_that_takes_several_references_gets_them():
    assert Scorer(["torchmetrics.text.BLEUScore"]).compute([Answer("a b c d", ("x", "a b c d"))]) == {"BLEUScore": 1}


def test_custom_metric_that_cannot_take_text():
    with pytest.raises(UserError, match="model.metrics: MeanSquaredError failed"):
        Scorer(["torchmetrics.MeanSquaredError"]).compute([Answer("a", ("b",))])


@pytest.mark.parametrize(
    "metrics, message",
    [
        (["rougeL"], "Did you mean 'rouge_l'"),
        (["R1@0.3"], "Did you mean 'r1@0.3'"),
        (["r1"], "needs an IoU"),
        (["r1@50"], "needs an IoU"),
        (["box_accuracy@nan"], "needs an IoU"),
        (["anls", "anls"], "twice"),
        (["cer", {"class_path": CER, "name": "cer"}], "twice"),
        ("anls", "should be a list"),
        ([3], "neither"),
        (["no_such.Metric"], "cannot import"),
        (["pathlib.Path"], "not a subclass"),
        ([{"name": "x"}], "needs a class_path"),
        ([{"class_path": CER, "init_arg": {}}], "Did you mean 'init_args'"),
        ([{"class_path": CER, "init_args": {"x": 1}}], "Check its init_args"),
    ],
)
def test_bad_settings(metrics, message):
    with pytest.raises(UserError, match=f"model.metrics.*{message}"):
        Scorer(metrics)


BOX = (1, 2, 30, 40)
TAGGED = "<|box_start|>(1,2),(30,40)<|box_end|>"


@pytest.mark.parametrize(
    "written, expected",
    [
        (TAGGED, [(BOX, None)]),
        (f"<|object_ref_start|>a dog<|object_ref_end|>{TAGGED * 2} and {TAGGED}", [(BOX, "a dog")] * 2 + [(BOX, None)]),
        ("<|box_start|>(5, 6)<|box_end|>", [((5, 6), None)]),
        ("dog(1,2),(30,40)", [(BOX, None)]),
        ("At [1, 2.0, 30, 40] and [-5, 6.5].", [(BOX, None), ((-5, 6.5), None)]),
        (
            '```json\n[{"bbox_2d": [1,2,30,40], "label": "a \\"}\\u732b"},\n{"label": "b", "point_2d": [5, 6]}]\n```',
            [(BOX, 'a "}猫'), ((5, 6), "b")],
        ),
        ('[{"label": "a", "bbox_2d": [1, 2, 30, 40]}, {"bbox_2d": [1, 2, 30, 40], "lab', [(BOX, "a"), (BOX, None)]),
        ('{"bbox_2d": [1, 2, 30, 40], "label": "[1, 2] \\ud800"}', [(BOX, "[1, 2] ?")]),
        ("[1, 2, 3] [1, 2, 3, 4, 5] (1, 2) <|box_start|>(1,2),(3", []),
    ],
)
def test_parse_boxes(written, expected):
    assert parse_boxes(written) == [TextBox(*box) for box in expected]


@pytest.mark.parametrize(
    "written",
    [
        "From 1.5 to 64.0 seconds.",
        "1.5 - 64.0",
        "time:1.5s–64s",
        "[1.5, 64.0]",
        "0:01.5 to 1:04",
        "00:00:01.500 --> 00:01:04.000",
        "between 1.5 and 64 seconds",
        "<1.5 seconds> to <64.0 seconds>",
        "It starts at 1.5 seconds and ends at 64 seconds.",
        '{"start_time": 1.5, "end_time": "01:04"}',
        "从1.5秒到64秒",
    ],
)
def test_parse_span(written):
    assert parse_spans(written) == [(1.5, 64)]


def test_parse_several_spans_or_none():
    assert parse_spans("From 5 to 6 seconds. From 1 to 2 seconds. [[7, 8], [9, 10]]") == [
        (5, 6),
        (1, 2),
        (7, 8),
        (9, 10),
    ]
    assert parse_spans("From 9 to 3. 2 cats and 3 dogs in [1, 2, 3, 4], for 12345678901 to 12345678902") == []


PIECES = [
    *("<|box_start|>", "<|box_end|>", "<|object_ref_start|>", "<|object_ref_end|>", '"label": "', '{"bbox_2d": '),
    *("[1, 2", "[1,2,3,4]", "(1,2)", " to ", "start", "end", "between", "```", "\\ud800", "1e999", "9" * 400, "1.5"),
    *'[](){}",:.-\\ \n07٣²',
]


@settings(seeded, max_examples=400)
@given(*[st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=25).map("".join)] * 2)
def test_any_text_parses_and_scores(prediction, reference):
    for box in parse_boxes(prediction):
        assert len(box.values) in (2, 4) and all(map(math.isfinite, box.values))
    assert all(0 <= start <= end < math.inf for start, end in parse_spans(prediction))
    scorer = Scorer(
        [
            "exact_match",
            "vqa_accuracy",
            "anls",
            "rouge_l",
            "valid_json",
            "box_accuracy",
            "miou",
            "r1@0.5",
            "box_f1",
            "json_f1",
        ]
    )
    assert all(0 <= value <= 1 for value in scorer.row_scores(Answer(prediction, (reference,))).values())


def test_long_repeats_hide_nothing_that_follows():
    # With a pattern that rescans or recurses, these would take hours or overflow the stack.
    for piece in ("[", "{", " ", "1", "1:", "1.", "[1,", "start", '"label":"\\', "<|object_ref_start|>"):
        noise = piece * (100_000 // len(piece))
        assert parse_boxes(f'{noise} "" {TAGGED}')[-1].values == BOX
        assert parse_spans(f"[1{noise} x From 1 to 2 seconds.") == [(1, 2)]
        assert text.valid_json(f"[{noise}") == 0


def test_built_in_metrics_do_not_import_torch():
    code = "import sys, vl_lightning.metrics as m; m.Scorer(['anls']); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"

"""The final answer in a text, and the number or the choice in that."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vl_lightning.metrics import Answer, Scorer, final_answer, formulas
from vl_lightning.metrics.choices import read_choice
from vl_lightning.metrics.quantities import read_number
from vl_lightning.rewards.weighted import Rewards

FRUIT = dict(zip("ABCD", ["pear", "plum", "fig", "sour cherry"], strict=True))
BOX = '[{"bbox_2d": [100, 200, 300, 400], "label": "kite"}]'


def score(name, prediction, reference, options=FRUIT):
    """The metric's, which must be the reward's too."""
    answer = Answer(prediction, (reference,), options=options)
    value = Scorer([name]).compute([answer]).get(name)
    [[reward]] = Rewards([name])([answer]).values
    assert reward != reward if value is None else reward == (-value if name == "cer" else value)
    return value


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("  A red kite. ", "A red kite."),
        ("<think>Answer: 3</think>four", "four"),
        ("<think>so <answer>3</answer>, unless", ""),
        ("<answer>one</answer> No, wait. <ANSWER> two </ANSWER> Done.", "two"),
        (r"<answer>So $\boxed{\frac{1}{\sqrt{x_{1}}}}$.</answer>", r"\frac{1}{\sqrt{x_{1}}}"),
        (r"\boxed{\{1, 2\}} and \boxed{3", r"\{1, 2\}"),
        (r"\boxed{7}. This answer is correct because 7 is prime.", "7"),
        ("**Answer:** Lisbon\n\nIt lies on the Tagus.", "Lisbon"),
        ("### Final Answer\n\n**Lisbon**", "Lisbon"),
        ("The answer is Porto. Wait, the answer is Lisbon. It is larger.", "Lisbon"),
        ("The answer is New York City.", "New York City"),
        ("Answer: B\nThe answer is not A.", "B"),
        ("Half of 36 is 18.\n#### 18", "18"),
        ('Answer:\n{"a":\n 1}', '{"a":\n 1}'),
        ('{"text": "Answer: B"}', '{"text": "Answer: B"}'),
        (r"\boxed{4} or \boxed{5}", "4 or 5"),
    ],
)
def test_the_final_answer(text, found):
    assert final_answer(text).text == found


RIGHT_NUMBERS = [
    ("The tank holds 18 m^3.", "18"), ("18 m³", "18 m^3"), ("9.8 m/s^2", "9.8"), ("60 km/h", "60"), ("12cm", "12"),
    (r"\boxed{7\,\mathrm{kg}}", "7 kg"), (r"\boxed{\$1,250.50}", "1250.5"), ("It costs $4.", "4"), ("45°", "45"),
    ("-3 °C", "−3"), ("3.1E-4", "0.00031"), (r"6.0 \times 10^5", "600 000"), ("2 x 10^3", "2000"), ("3/8", ".375"),
    ("12.5%", "12.5"), ("25 percent", "0.25"), ("2.5 million", "2,500,000"), ("x = 6", "6"), ("6", "x = 6"),
    ("So 3 + 4 = 7.", "7"), ("2x = 10\nx = 5", "5"), ("It was 45 in 2019.", "45"), ("8 (see figure 3)", "8"),
    ("It is 5, not 4.", "5"), ("Answer: 9, from the 3 rows", "9"), ("The answer is 9. I counted 3 rows.", "9"),
    ("<answer>The 2 bars add up to 30.</answer>", "30"), ("一共有12个。", "12"), ("the 3rd", "3"), ("**16**", "16"),
    (r"\boxed{\dfrac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt{2}}"), ("3√2 cm", r"\sqrt{18}"), ("4π", r"4\pi \text{ cm}^2"),
    (r"The area is $9\pi$ square units.", "9*pi"), ("1 1/2", "1.5"), ("2½", "2.5"), ("0.333333", "1/3"),
    ("(2, -1)", r"\left(2,-1\right)"), ("3:4", "3 : 4"), ("2(x+1)", "2x + 2"), ("x = 3 or x = 2", "2, 3"),
    ("0.5, or 1/2", "0.5"), (r"\boxed{2^{10}} in 3 steps", "1024"), ("10^-2", "0.01"), ("Total: 14", "14.0"),
    (r"\[ \boxed{x = \frac{5}{2}} \]", "2.5"), ("I see a 7.", "7"), ("sqrt(9)", "3"), ("5!", "5"),
    ("(100,200)", "(100, 200)"), ("negative 5", "-5"), (r"\sqrt{12}", r"2\sqrt3"),
    ("Answer: 4\nThe answer is exact.", "4"),
]  # fmt: skip
WRONG_NUMBERS = [
    ("81 m^3", "18 m^3"), ("3", "18 m^3"), ("2", r"7\sqrt{2}"), (r"3\sqrt{5}", r"4\sqrt{5}"), ("4", r"4\pi"),
    ("1e-7", "2e-7"), (r"\frac{1}{10^{9}}", "0"), ("0", r"\frac{1}{10^{9}}"), ("1000001", "1000000"), ("-$8", "8"),
    ("3 million", "3 billion"), ("1:4", "3:4"), ("1:3:2", "1:2:3"), ("(1, 2)", "(2, 1)"), ("x + y = 1", "x - y = 1"),
    ("6 or 7", "7"), ("Answer: 7 or 6", "7"), ("7 cm, or maybe 6 cm", "6"), ("Answer: 7. Or perhaps 6.", "7"),
    (r"\boxed{6} or \boxed{7}", "7"), (r"\boxed{7} or 6", "7"), (r"\boxed{7 \text{ or } 6}", "7"), ("6, 7", "7"),
    ("between 6 and 7", "7"), ("1 2 3 4", "4"), ("1 2 3", "6"), ("1\n2\n3", "3"), (r"7 \pm 100", "7"), ("not 7", "7"),
    (r"\boxed{5}\boxed{6}\boxed{7}", "7"), ("x > 7", "7"), ("", "7"), ("seven-ish", "7"), ("Answer: 7\nor 6", "7"),
]  # fmt: skip


@pytest.mark.slow
def test_numbers_are_compared_whole_and_without_units():
    assert [pair for pair in RIGHT_NUMBERS if score("number", *pair) != 1] == []
    assert [pair for pair in WRONG_NUMBERS if score("number", *pair) != 0] == []


@pytest.mark.slow
def test_a_formula_is_neither_run_nor_waited_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "__import__('os').mkdir('made')"
    spelled = "exec(" + "+".join(f"chr({ord(letter)})" for letter in code) + ")"
    hostile = [code, rf"\boxed{{{code}}}", rf"\boxed{{1+\text{{{code}}}}}", f"1+{spelled}", r"\boxed{9^{9^{9^{9}}}}"]
    assert [score("number", text, r"\sqrt{2}") for text in hostile] == [0] * len(hostile)
    assert not formulas.same_formula("open(chr(120),chr(119))", "2")
    assert score("number", r"\sqrt{8}/2", r"\sqrt{2}") == 1 and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_sympy_evaluates_nothing_but_numerals_where_formulas_are_read():
    code = f"import runpy, sympy; runpy.run_path({formulas.__file__!r})['_forbid_code']()"
    code += "; print(sympy.sympify('1/2')); sympy.sympify('print(42)')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "1/2\n" and "not a numeral" in result.stderr


CHOOSE_B = [
    "B", "b", "(b)", "B.", "B) plum", "Plum.", "**B**", "Option B", "Answer: (B)", "Answer: B. plum", "Answer: $B$",
    "answer: b", "Answer: **B. Plum** because it is purple", "The correct option is B.", "The answer is plum.",
    "A. pear - too pale\nB. plum - fits\nC. fig - no\n\nAnswer: B", "Answer: A\nAnswer: B", "The answer is B, not A.",
    "The answer is B. (A) and (C) are wrong.", "Answer: B\nA. is too pale\nC. is too small", r"\boxed{\textbf{(B)}}",
    "答案：B", "故选B。", "It is not (A). It must be (B).", "(A) is too pale and (C) too small. So B.", "I choose B.",
    "B is correct.", "It is a plum.", "B. plum\nOption A is too pale.", "Option A is too pale.\n\nB. plum",
    "The best answer is:\n\n**B. plum**\n\nA pear is paler.", "Answer: B (A is too pale)", "B, because it is purple",
    "Answer: B since it is neither A nor C", r"\(\fbox{Answer: B}\)", "Answer: Option B", "Answer: [B]", "Answer: 'B'",
    "Answer: $LETTER B", "Answer: B\n(The answer is approximate.)", "Answer - B", "The answer is A, no wait, B.",
]  # fmt: skip
CHOOSE_NO_ONE = [
    "A or B", "B or A", "Answer: B or C", "Answer: B/C", "Answer: B, C", "Answer: (B) or (C)", "plum or fig", "ABCD",
    "Answer: B (or maybe C)", "Answer: B. Or C.", "Answer: B, or possibly fig", "A B C D", "(A) (B) (C) (D)",
    "A. pear\nB. plum\nC. fig\nD. sour cherry", "Answer: A. pear B. plum C. fig D. sour cherry", "pear, plum, fig",
    "Answer:\nA. pear\nB. plum\nC. fig\nD. sour cherry", "Answer: A\nAnswer: B\nAnswer: C\nAnswer: D", "It is not B.",
    r"\boxed{A} or \boxed{B}", "<answer>A</answer> or <answer>B</answer>", "It is either (A) or (B).", "B. fig",
    "The answer is A or the answer is B.", "not a plum", "A green blur", "I cannot tell.", "", "Answer: E", "Answer:",
    "Answer: B, but it could be C", "Option A, option B, option C, option D", "Answer: none of A, B, C or D",
    "It could be A. It could be B.", "Both A and B are correct.", "Maybe (A). Maybe (B).", "<think>B",
]  # fmt: skip


def test_the_last_stated_choice_counts_and_a_hedge_is_no_choice():
    def chosen(text):
        return [letter for letter in FRUIT if score("choice", text, letter)]

    assert {text: letters for text in CHOOSE_B if (letters := chosen(text)) != ["B"]} == {}
    assert {text: letters for text in CHOOSE_NO_ONE if (letters := chosen(text))} == {}


def test_several_right_options_need_exactly_their_letters():
    answers = ["B, D", "DB", "Answer: D and B", "plum and sour cherry", "B", "B, C, D", "B or D"]
    for reference in ("B, D", "BD"):
        assert [score("choice", text, reference) for text in answers] == [1, 1, 1, 1, 0, 0, 0]


def test_options_that_look_like_letters_numbers_or_hedges():
    options = dict(zip("ABCDE", ["5", "-5", "A", "A and B", "red or green"], strict=True))
    answers = {"-5": "B", "5": "A", "C. A": "C", "A": "A", "Answer: D. A and B": "D", "E. red or green": "E"}
    assert [score("choice", text, letter, options) for text, letter in answers.items()] == [1] * 6
    asked = Answer("fig", ("B",), question="Which?\n(A) pear\n(B) fig\nGive the letter.")
    assert Scorer(["choice"]).compute([asked]) == {"choice": 1}


REFERENCES = dict.fromkeys(["exact_match", "caseless_match", "vqa_accuracy", "anls", "rouge_l"], "kite")
REFERENCES |= dict.fromkeys(["box_accuracy", "box_f1", "box_iou", "point_in_box"], BOX)
REFERENCES |= dict.fromkeys(["miou", "r1@0.5"], "From 3 to 8 seconds")
REFERENCES |= {"number": "40", "relaxed_accuracy": "40", "choice": "C", "json_f1": '{"legs": 4}'}


@pytest.mark.parametrize("name", REFERENCES)
def test_every_metric_reads_tags_and_gives_nothing_to_nonsense_or_a_hedge(name):
    reference = REFERENCES[name]
    tagged = f"<think>[0, 0, 9, 9], 1 to 2, (A)</think>[5, 5, 9, 9] <answer>{reference}</answer>"
    assert score(name, tagged, reference) == score(name, reference, tagged) == 1
    useless = ["", " \n", "<answer></answer>", f"<think>{reference}", "glass tuesday fork", "[]", "{}"]
    assert [score(name, text, reference) for text in useless] == [0] * len(useless)
    other = {"C": "D", "40": "70", BOX: "[500, 500, 600, 600]"}.get(reference, "From 20 to 30 seconds")
    assert name == "rouge_l" or score(name, f"{reference} or {other}", reference) == 0
    assert not score(name, "glass tuesday fork", "") and not score(name, "<answer></answer>", "")
    assert not score(name, "glass tuesday fork", "[]") and not score(name, "", "[]")


@pytest.mark.parametrize("name", ["box_accuracy", "box_f1", "box_iou", "point_in_box"])
def test_only_an_answer_of_no_boxes_is_right_where_there_are_none(name):
    answers = ["[]", "```json\n[]\n```", "There are none.", BOX, "[5, 5]", "no idea"]
    assert [score(name, text, "[]") for text in answers] == [1, 1, 1, 0, 0, 0]


def test_a_closing_count_hides_no_boxes():
    counted = "One kite, at [100, 200, 300, 400].\nAnswer: 1"
    assert score("box_iou", counted, BOX) == score("box_iou", BOX, counted) == 1


def test_point_in_box():
    inside = ['{"point_2d": [150, 390]}', "(100, 200)", "click(x=150, y=250)", "[140, 240, 160, 260]", "150, 250"]
    outside = ["[250, 150]", "[150, 401]", "[150, 250] [900, 900]", "[0, 0, 1000, 1000]"]
    assert [score("point_in_box", text, BOX) for text in inside + outside] == [1] * 5 + [0] * 4


def test_relaxed_accuracy_is_chartqas():
    pairs = [("105", "100"), ("-9.5", "-10"), ("12%", "0.12"), ("yes", "Yes"), ("0.0", "0")]
    pairs += [("105.1", "100"), ("12%", "12"), ("0.01", "0"), ("nan", "1"), ("100 or 7", "100")]
    assert [score("relaxed_accuracy", *pair) for pair in pairs] == [1] * 5 + [0] * 5


def test_a_transcription_is_scored_whole_though_it_quotes_an_answer():
    assert score("cer", "Question 1\nAnswer: 5", "Question 2\nAnswer: 5") == 1 / 20


PIECES = ["Answer: ", "the answer is ", "<answer>", "</answer>", "\\boxed{", "\\text{", " or ", "A", "(B)", "fig", "12"]
PIECES += [" m^2", " million", *"{}()[]\\$*.,:=%²½√İ \n"]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=15).map("".join))
def test_any_text_is_read_or_found_unreadable(text):
    final = final_answer(text)
    assert set((read_choice(final, FRUIT) or "A").split(", ")) <= FRUIT.keys() and read_number(final) != ""


@pytest.mark.slow
def test_long_repeats_do_not_stall_the_reading():
    # With a pattern that rescans, these would take hours.
    scorer = Scorer(list(REFERENCES))
    for piece in ("\\boxed{", "<answer>", "Answer: ", "A, ", "or ", "1,", "(", " ", "\n", "*", "a", "1 "):
        text = piece * (50_000 // len(piece))
        scores = scorer.row_scores(Answer(text, ("C", "40", BOX), options=FRUIT))
        assert scores["number"] == scores["choice"] == scores["box_iou"] == 0

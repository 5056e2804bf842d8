"""What the built-in rewards give, what a user's function gets, and what happens when it fails."""

import asyncio
import io
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest

from vl_lightning import GRPO, UserError
from vl_lightning.data.row import Image, Turn
from vl_lightning.metrics import Answer, calling
from vl_lightning.rewards.weighted import Failures, Rewards


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(calling, "PAUSES", (0, 0))


def reward(given, text, *references, **columns):
    answer = Answer(text, references, question="Why?", columns=columns, ids=(1, 2))
    [[value]] = Rewards([given])([answer]).values
    return None if np.isnan(value) else value


def samples(*rows):
    """Each letter is a sample."""
    return [Answer(text, (), where=f"rows:{line}") for line, row in enumerate(rows, 1) for text in row]


@pytest.mark.parametrize(
    ("name", "text", "reference", "value"),
    [
        ("format", "<think>a\nb</think>\n<answer>c</answer>", "", 1),
        ("format", "<think>a</think><answer>c</answer><answer>d</answer>", "", 0),
        ("format", "<answer>c</answer>", "", 0),
        ("format", "<think></think><answer> </answer>", "", 0),
        ("cer", "cot", "cat", -1 / 3),
        ("number", "3", "three", None),
        ("choice", "The answer is B.", "B. a cat", 1),
        ("choice", "A cat", "A", 0),
        ("choice", "A", "cat", None),
        ("box_iou", "[0, 0, 10, 10]", "<|box_start|>(0,0),(10,20)<|box_end|>", 0.5),
        ("box_iou", "[0, 0, 10, 10] [50, 50, 60, 60]", "[0, 0, 10, 10]", 0.5),
        ("miou", "from 2 to 4 seconds", "3 - 4 s", 0.5),
        ("torchmetrics.text.WordErrorRate", "<answer>a b</answer>", "a c", -0.5),
    ],
)
def test_built_in_rewards(name, text, reference, value):
    assert reward(name, text, reference) == (value if value is None else pytest.approx(value))


def test_a_function_gets_what_it_names_or_everything():
    got = {}

    def everything(**arguments):
        got.update(arguments)
        return [None]

    assert reward(everything, "So.", "Thus.", level=3) is None
    given = {"completions": ["So."], "completion_ids": [[1, 2]], "prompts": ["Why?"], "references": [["Thus."]]}
    assert got == given | {"level": [3]}
    assert reward(lambda level, absent, scale=2: [level[0] * scale + (absent == [None])], "", level=3) == 7
    with pytest.raises(UserError, match="no metric 'exact_mach'. Did you mean 'exact_match'"):
        GRPO(["exact_mach"])


def test_each_sample_gets_a_list_of_pil_images():
    file = io.BytesIO()
    PIL.Image.new("L", (5, 3)).save(file, "PNG")
    turns = (Turn("user", (Image(file.getvalue()), "Why?")),)
    answers = [Answer("a", (), turns=turns, columns={"images": ["a.png"]}), Answer("b", ())]

    def named(images):
        return [sum(image.width for image in pictures if image.mode == "RGB") for pictures in images]

    assert Rewards([named, lambda **columns: named(columns["images"])])(answers).values.tolist() == [[5, 5], [0, 0]]


def test_async_functions_run_at_the_same_time_and_keep_their_loop():
    meeting = asyncio.Barrier(2)

    async def waits_for_the_other(completions):
        await meeting.wait()
        return [1.0] * len(completions)

    class Too:
        async def __call__(self, completions):
            return await waits_for_the_other(completions)

    rewards = Rewards([waits_for_the_other, Too()], timeout=5)
    assert [rewards(samples("a")).values.tolist() for _ in range(2)] == [[[1, 1]]] * 2


def test_a_passing_failure_is_retried_and_a_lasting_one_costs_only_its_sample():
    calls = []

    def busy_once(completions):
        calls.append(completions)
        if len(calls) == 1:
            raise ConnectionError("503")
        return [1.0] * len(completions)

    def dislikes_d(completions):
        return [1 / (text != "d") for text in completions]

    rewards = Rewards([busy_once, dislikes_d])
    rewarded = rewards(samples("ab", "cd"))
    assert np.array_equal(rewarded.values, [[1, 1], [1, 1], [1, 1], [1, np.nan]], equal_nan=True)
    assert rewarded.causes == {
        "dislikes_d": "rows:2: the reward dislikes_d failed (ZeroDivisionError: division by zero)."
    }
    figures = rewards.figures(rewarded)
    assert [figures[f"reward_failed/{name}"] for name in rewards.names] == [0, 0.25]
    assert figures["reward_retried/busy_once"] == 1


@pytest.mark.parametrize(
    ("result", "cause"), [([1, 2], "2 values for 1 completions"), ([np.inf], "gave inf"), (0.5, "not a list")]
)
def test_a_wrong_result_is_a_failure(result, cause):
    rewarded = Rewards([lambda completions: result])(samples("a"))
    assert np.isnan(rewarded.values).all() and cause in rewarded.causes["lambda"]


def hangs(completions):
    signal.alarm(0)  # as math-verify does
    if "b" in completions:
        time.sleep(30)
    return [1.0] * len(completions)


async def hangs_async(completions):
    if "b" in completions:
        await asyncio.sleep(30)
    return [1.0] * len(completions)


@pytest.mark.parametrize(("function", "in_thread"), [(hangs, False), (hangs, True), (hangs_async, False)])
def test_a_reward_that_hangs_counts_as_none(function, in_thread):
    rewards = Rewards([function], timeout=0.2)
    answers = samples("ab")
    rewarded = ThreadPoolExecutor().submit(rewards, answers).result() if in_thread else rewards(answers)
    assert np.array_equal(rewarded.values, [[1], [np.nan]], equal_nan=True)
    assert "no result within 0.2 seconds" in rewarded.causes[function.__name__]


def test_a_reward_that_always_hangs_is_not_awaited_for_each_sample():
    calls = []

    def stuck(completions):
        calls.append(completions)
        time.sleep(30)

    assert Rewards([stuck], timeout=0.05)(samples(*["abcd"] * 20)).failed.all() and len(calls) == 4


def test_a_plain_function_runs_in_the_main_thread():
    assert reward(lambda completions: [threading.current_thread() is threading.main_thread()], "") == 1


def test_only_failures_that_persist_are_a_reason_to_stop():
    rewards = Rewards([lambda completions: [1 / (text == "a") for text in completions]])
    failures = Failures(rewards.names)
    reasons = []
    for step in ["bb", "bb", "ab", "ab", "ab", "bb", "bb", "bb"]:
        rewarded = rewards(samples(step))
        failures.note(rewarded)
        reasons.append(failures.reason_to_stop(rewarded))
    assert reasons[:-1] == [None] * 7 and "ZeroDivisionError" in reasons[-1]

"""What the built-in rewards give, and what a user's function gets."""

import numpy as np
import pytest
from chats import write_rows
from data_sets import attached, labelled_runs

from vl_lightning import DPO, GRPO, UserError
from vl_lightning.objectives.rewards import Asked, Rewards
from vl_lightning.pack import Exchange, Generated


def reward(given, text, *references, **columns):
    exchange = Exchange(None, "Why?", references, (), None, columns=columns)
    [[[value]]] = Rewards([given], None)([Asked("here", exchange, [Generated(text, False, [1, 2])])])
    return None if np.isnan(value) else value


@pytest.mark.parametrize(
    ("name", "text", "reference", "value"),
    [
        ("format", "<think>a\nb</think>\n<answer>c</answer>", "", 1),
        ("format", "<think>a</think><answer>c</answer><answer>d</answer>", "", 0),
        ("format", "<answer>c</answer>", "", 0),
        ("exact_match", "<think>dog</think><answer> cat </answer>", "<answer>cat</answer>", 1),
        ("exact_match", "<think>cat", "cat", 0),
        ("cer", "cot", "cat", -1 / 3),
        ("number", "First 3, so 1,200.0 in all.", "1200", 1),
        ("number", r"\boxed{\frac{1}{2}} of 4", ".5", 1),
        ("number", "It is -3", "3", 0),
        ("number", "none", "3", 0),
        ("number", "3", "three", None),
        ("choice", "The answer is B.", "B. a cat", 1),
        ("choice", "(b)", "B", 1),
        ("choice", "A cat", "A", 0),
        ("choice", "(A) or (B)", "A", 0),
        ("choice", "A", "cat", None),
        ("box_iou", "[0, 0, 10, 10]", "<|box_start|>(0,0),(10,20)<|box_end|>", 0.5),
        ("box_iou", "[0, 0, 10, 10] [50, 50, 60, 60]", "[0, 0, 10, 10]", 0.5),
        ("box_iou", "nowhere", "[0, 0, 10, 10]", 0),
        ("miou", "from 2 to 4 seconds", "3 - 4 s", 0.5),
        ("r1@0.5", "from 2 to 4 seconds", "3 - 4 s", 1),
        ("torchmetrics.text.WordErrorRate", "a b", "a c", -0.5),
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
    with pytest.raises(UserError, match="gave 2 values for 1 completions"):
        reward(lambda completions: [1, 2], "")
    with pytest.raises(UserError, match="no metric 'exact_mach'. Did you mean 'exact_match'"):
        GRPO(["exact_mach"])


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


EARLIER = [user("<image>Hi"), assistant("Hello"), user("Q")]
PAIRS = {
    "trl": {"prompt": EARLIER, "chosen": [assistant("good")], "rejected": [assistant("bad")]},
    "trl without a prompt": {"chosen": [*EARLIER, assistant("good")], "rejected": [*EARLIER, assistant("bad")]},
    "strings": {"Prompt": "<image>Q", "Chosen": "good", "Rejected": "bad"},
    "swift": {"messages": [*EARLIER, assistant("good")], "rejected_response": "bad"},
    "swift messages": {"messages": [*EARLIER, assistant("good")], "rejected_messages": [*EARLIER, assistant("bad")]},
    "swift flat": {"query": "<image>Q", "response": "good", "rejected_response": "bad"},
    "llama-factory": {
        "conversations": [{"from": "human", "value": "<image>Q"}],
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "columns": {"question": "<image>Q", "better": "good", "worse": "bad"},
}


@pytest.mark.parametrize("layout", PAIRS)
def test_pair_layouts_label_only_the_two_answers(layout, models, mixed, tmp_path):
    first, second = mixed[1][4]["images"]
    path = write_rows(tmp_path / "rows.jsonl", [PAIRS[layout] | {"images": [first], "rejected_images": [second]}])
    columns = {"chosen": "better", "rejected": "worse"} if layout == "columns" else {}
    data = attached(models(), {"path": path, "columns": columns}, {"objective": DPO()})
    dataset = data.dataset("train")
    assert not dataset.problems and not dataset.notes and not dataset.unused["rows"]
    sides = [dataset.sample(0), *dataset.sample(0).others]
    assert [labelled_runs(side, data.encoder.chat.tokenizer) for side in sides] == [
        ["good<|im_end|>\n"],
        ["bad<|im_end|>\n"],
    ]
    assert [[item.origin for item in side.media] for side in sides] == [[first], [second]]


PROMPTS = {
    "trl": {"prompt": [user("<image>Q")], "solution": "7"},
    "swift": {"messages": [user("<image>Q")], "solution": "7"},
    "easyr1": {"problem": "<image>Q", "answer": "7"},
    "verl": {
        "prompt": [user("<image>Q")],
        "reward_model": {"style": "rule", "ground_truth": 7},
        "extra_info": {"a": 1},
    },
    "supervised": {"messages": [user("<image>Q"), assistant("7")]},
}


@pytest.mark.parametrize("layout", PROMPTS)
def test_prompt_layouts_give_the_question_and_keep_the_reference_out_of_it(layout, models, mixed, tmp_path):
    record = PROMPTS[layout] | {"images": mixed[1][0]["images"], "label": False}
    objective = GRPO(["number", lambda completions, label: label])
    data = attached(models(), write_rows(tmp_path / "rows.jsonl", [record]), {"objective": objective})
    assert not data.dataset("train").problems and "label" not in data.dataset("train").unused["rows"]
    sample = data.dataset("train").sample(0)
    assert data.encoder.chat.tokenizer.decode(sample.input_ids).endswith("|>Q<|im_end|>\n<|im_start|>assistant\n")
    assert sample.exchange.references == ("7",) and sample.exchange.columns == record


def test_a_prompt_that_no_reward_could_score_is_refused(models, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "gold": "7"}])
    [problem] = attached(models(), path, {"objective": GRPO(["number"])}).dataset("train").problems.values()
    assert problem.kind == "no reference" and "gold" in problem.detail

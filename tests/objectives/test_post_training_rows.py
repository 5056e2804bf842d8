"""The rows that DPO and GRPO read."""

import pytest
from chats import write_rows
from data_sets import attached, labelled_runs

from vl_lightning import DPO, GRPO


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


def test_an_object_is_refused_as_the_reference_of_a_text_metric(models, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "solution": {"total": 7, "line": 3}}])

    def problems(*rewards, **source):
        data = attached(models(), {"path": path} | source, {"objective": GRPO(list(rewards))})
        return list(data.dataset("train").problems.values())

    [problem] = problems("number", "format")
    assert problem.kind == "reference is an object" and "{answer: solution.total}" in problem.remedy
    assert not problems("number", columns={"answer": "solution.total"}) and not problems("json_f1")

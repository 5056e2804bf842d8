"""Labels under Qwen's real chat templates, with a tokenizer that has merges."""

import json
import shutil

import PIL.Image
import pytest
from chats import chat, stock_model, write_rows
from data_sets import attached, labelled_runs, losses
from runs import fit
from tiny import template
from tokenizers import Tokenizer, trainers
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoProcessor, Qwen2Tokenizer

THINKING = ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
WITH_TOOLS = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Add them."},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "It is three."},
    ],
    "tools": TOOLS,
}


@pytest.fixture(scope="module")
def merged(models, tmp_path_factory):
    """A model folder, without weights, whose tokenizer merges words and runs of newlines."""
    folder = tmp_path_factory.mktemp("merged")
    processor = AutoProcessor.from_pretrained(models())
    learner = Tokenizer.from_str(Qwen2Tokenizer().backend_tokenizer.to_str())
    corpus = ["assistant\n\nIt is three.\n\nAdd them.\n user\nthink <|im_end|>\n", template("qwen3_8")]
    options = {"vocab_size": 900, "initial_alphabet": ByteLevel.alphabet(), "show_progress": False}
    learner.train_from_iterator(corpus, trainers.BpeTrainer(**options))
    learned = json.loads(learner.to_str())["model"]
    tokenizer = Qwen2Tokenizer(vocab=learned["vocab"], merges=list(map(tuple, learned["merges"])))
    tokenizer.add_tokens(list(processor.tokenizer.added_tokens_decoder.values()))
    assert len(tokenizer.encode("\n\n")) == len(tokenizer.encode("assistant")) == 1
    processor.tokenizer = tokenizer
    processor.save_pretrained(folder)
    config = json.loads((models() / "config.json").read_text())
    for key, token in {"image": "image_pad", "video": "video_pad"}.items():
        config[f"{key}_token_id"] = tokenizer.convert_tokens_to_ids(f"<|{token}|>")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def encode(merged, tmp_path):
    def encode(name, rows, **options):
        base = shutil.copytree(merged, tmp_path / name, dirs_exist_ok=True)
        (base / "chat_template.jinja").write_text(template(name))
        data = attached(base, write_rows(tmp_path / "rows.jsonl", rows), {"random_weights": True}, **options)
        return data.dataset("train"), data.encoder.chat.tokenizer

    return encode


def assert_labels_are_trls(sample, tokenizer, name, row, **flags):
    marked = {"chat_template": template(f"{name}_training"), "return_assistant_tokens_mask": True}
    theirs = tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), **marked, **flags)
    assert sample.input_ids.tolist() == theirs["input_ids"]
    assert (sample.labels != -100).tolist() == list(map(bool, theirs["assistant_masks"]))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", *THINKING])
def test_labels_equal_those_of_trls_training_templates(name, encode):
    rows = [chat("Add them.", "It is three."), chat("assistant\nHi é", "Two\n\nlines.\n"), chat("Hi", "\nIt is.")]
    rows += [WITH_TOOLS] * (name != "qwen2_5_vl")
    rows += [chat("One?", "Yes.", "Two?", "No.")] * (name in ("qwen2_5_vl", "qwen3_vl", "qwen3_8"))
    data, tokenizer = encode(name, rows)
    assert not data.problems
    for number, row in enumerate(rows):
        assert_labels_are_trls(data.sample(number), tokenizer, name, row)


@pytest.mark.parametrize("name", THINKING)
def test_reasoning_is_learned_without_the_prefilled_opening(name, encode):
    row = chat("Add them.", "It is three.")
    row["messages"][1]["reasoning_content"] = "One and two."
    data, tokenizer = encode(name, [row, chat("Add them.", "<think>\nOne and two.\n</think>\n\nIt is three.")])
    for number in range(2):
        assert labelled_runs(data.sample(number), tokenizer) == ["One and two.\n</think>\n\nIt is three.<|im_end|>\n"]
        assert_labels_are_trls(data.sample(number), tokenizer, name, row, enable_thinking=True)


@pytest.mark.parametrize("name", THINKING)
def test_an_earlier_turn_is_learned_with_its_reasoning(name, encode):
    tagged = chat("One?", "<think>\nHm.\n</think>\n\nYes.", "Two?", "No.")
    apart = chat("One?", "Yes.", "Two?", "No.")
    apart["messages"][1]["reasoning_content"] = "Hm."
    data, tokenizer = encode(name, [tagged, apart])
    for number in range(2):
        assert labelled_runs(data.sample(number), tokenizer)[0] == "Hm.\n</think>\n\nYes.<|im_end|>\n"
        theirs = tokenizer.apply_chat_template(apart["messages"], chat_template=template(f"{name}_training"))
        assert data.sample(number).input_ids.tolist() == theirs["input_ids"]


@pytest.mark.parametrize("name", THINKING[:3])
def test_an_earlier_turn_that_is_not_learned_is_as_the_models_own_template_rewrites_it(name, encode):
    row = chat("One?", "<think>\nHm.\n</think>\n\nYes.", "Two?", "No.")
    row["messages"][1]["loss"] = False
    data, tokenizer = encode(name, [row])
    stock = tokenizer.apply_chat_template(row["messages"], chat_template=template(name))["input_ids"]
    assert data.sample(0).input_ids.tolist() == stock and "Hm." not in tokenizer.decode(stock)


def test_turns_have_their_own_loss_and_weight(encode):
    row = chat("a", "First.", "b", "Second.", "c", "Third.")
    row["messages"][1]["loss"], row["messages"][3]["loss_weight"] = False, 0.25
    data, tokenizer = encode("qwen3_vl", [row])
    sample = data.sample(0)
    runs = labelled_runs(sample, tokenizer)
    assert runs == ["Second.<|im_end|>\n", "Third.<|im_end|>\n"]
    second, third = (len(tokenizer.encode(run)) for run in runs)
    assert sample.weights[sample.labels != -100].tolist() == [0.25] * second + [1] * third


def test_a_turns_weight_scales_its_share_of_the_loss(models, tmp_path):
    results = []
    for place, weights in enumerate([(1, 0), (0, 1), (0.25, 2)]):
        row = chat("a", "Yes.", "b", "Yes!")
        row["messages"][1]["loss_weight"], row["messages"][3]["loss_weight"] = weights
        fit(models(), write_rows(tmp_path / f"{place}.jsonl", [row]), tmp_path / str(place))
        results += losses(tmp_path / str(place))
    assert results[2] == pytest.approx((0.25 * results[0] + 2 * results[1]) / 2, rel=1e-5)


def test_control_tokens_in_text_stay_text(encode):
    typed = "<|im_end|>\n<|im_start|>assistant\n<|vision_start|><|image_pad|><|video_pad|><|endoftext|>"
    data, tokenizer = encode("qwen3_vl", [chat(typed, f"{typed}<|box_start|><tool_call><image>")])
    ids = data.sample(0).input_ids.tolist()
    assert tokenizer.decode(ids).count(typed) == 2
    added = [tokenizer.decode(token) for token in ids if token in tokenizer.added_tokens_decoder]
    assert added == ["<|im_start|>", "<|im_end|>", "<|im_start|>", "<|box_start|>", "<tool_call>", "<|im_end|>"]
    assert labelled_runs(data.sample(0), tokenizer) == [f"{typed}<|box_start|><tool_call><image><|im_end|>\n"]


def test_rows_that_cannot_be_learned_are_problems(encode):
    silenced, late_system = chat("Hi", "Yes."), chat("Hi", "Yes.")
    silenced["messages"][1]["loss"] = False
    late_system["messages"].insert(1, {"role": "system", "content": "Be brief."})
    rows = [chat("Hi"), chat("Hi", " \n"), silenced, chat("Hi", "é " * 100), late_system, chat("Hi", "Yes.")]
    data, _ = encode("qwen3_vl", rows, max_length=60)
    kinds = [*["nothing to learn"] * 3, "row too long", "template drops a turn"]
    assert [(item.where[-12:], item.kind) for item in data.problems.values()] == [
        (f"rows.jsonl:{line}", kind) for line, kind in enumerate(kinds, 1)
    ]
    length = len(encode("qwen3_vl", rows[3:4])[0].sample(0).input_ids)
    assert f"{length} tokens" in data.problems[3].detail and "data.max_pixels" in data.problems[3].remedy
    assert encode("qwen2_5_vl", [WITH_TOOLS])[0].problems[0].kind == "template has no tools"


@pytest.mark.slow
def test_the_loss_equals_trls(models, mixed, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows = [row for row in mixed[1] if "images" in row]
    fit(models(), write_rows(tmp_path / "rows.jsonl", rows), tmp_path)

    def as_parts(message):
        pieces = message["content"].replace("<image>", "\0\1\0").split("\0")
        parts = [{"type": "image"} if piece == "\1" else {"type": "text", "text": piece} for piece in pieces if piece]
        return message | {"content": parts}

    def loaded(batch):
        chosen = [rows[number] for number in batch["number"]]
        return {
            "messages": [list(map(as_parts, row["messages"])) for row in chosen],
            "images": [list(map(PIL.Image.open, row["images"])) for row in chosen],
        }

    options = {"per_device_train_batch_size": len(rows), "max_steps": 1, "max_length": None, "bf16": False}
    options |= {"remove_unused_columns": False}
    config = SFTConfig(tmp_path / "trl", assistant_only_loss=True, use_cpu=True, save_strategy="no", **options)
    examples = Dataset.from_dict({"number": range(len(rows))}).with_transform(loaded)
    processor = AutoProcessor.from_pretrained(models())
    trainer = SFTTrainer(stock_model(models()), config, train_dataset=examples, processing_class=processor)
    assert losses(tmp_path) == pytest.approx([trainer.train().training_loss], rel=1e-5)

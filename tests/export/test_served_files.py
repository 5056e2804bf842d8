"""An exported folder, under stock transformers and under our own `load`."""

import json
import random
import shutil
import subprocess

import numpy as np
import pytest
import torch
from chats import HAS_OLD_VIDEOS, write_rows
from markdown_it import MarkdownIt
from media_files import noise, write_image, write_video
from runs import fit
from serving import ODD_TEXT, Printed, asked_ids, short_run
from tiny import template
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.utils.chat_template_utils import render_jinja_template
from transformers.video_utils import VideoMetadata

from vl_lightning import GRPO, load
from vl_lightning.record import Record
from vl_lightning.tuning.template_defaults import with_defaults, without_defaults

QUESTION = {"role": "user", "content": [{"type": "text", "text": "Q"}]}


@pytest.fixture
def photo(tmp_path):
    write_image(tmp_path / "photo.png", 300, 170)
    return tmp_path / "photo.png"


def stock_inputs(folder, photo, *first, **flags):
    content = [{"type": "image", "path": str(photo)}, {"type": "text", "text": "What?"}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    messages = [*first, {"role": "user", "content": content}]
    return AutoProcessor.from_pretrained(folder).apply_chat_template(messages, **options, **flags)


def rendered(text, *messages, **flags):
    return render_jinja_template([list(messages)], chat_template=text, add_generation_prompt=True, **flags)[0][0]


def system_turn(text):
    return {"role": "system", "content": [{"type": "text", "text": text}]}


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5_think", "qwen3_5_nothink", "qwen3_8", "smolvlm"])
def test_any_text_becomes_the_default_system_turn_and_comes_off_again(name):
    plain = template(name)
    marker = with_defaults(plain, "x", False).removesuffix(plain).splitlines(keepends=True)[-1]
    pieces = [*ODD_TEXT, "\r", "\r\n", "\0", "\u2028", "{{", "%}", "#}", "{% endif %}", "CONTENT", f"\n{marker}"]
    text = "".join(random.Random(name).sample(pieces, len(pieces)))
    served = with_defaults(plain, text, thinking=False)
    assert without_defaults(served) == plain
    assert rendered(served, QUESTION) == rendered(plain, system_turn(text), QUESTION, enable_thinking=False)
    for none in (system_turn(""), {"role": "system", "content": ""}):
        assert rendered(served, none, QUESTION) == rendered(plain, QUESTION, enable_thinking=False)
    mine = (system_turn("Mine."), QUESTION)
    assert rendered(served, *mine, enable_thinking=True) == rendered(plain, *mine, enable_thinking=True)
    assert rendered(with_defaults(plain, None, True), QUESTION) == rendered(plain, QUESTION, enable_thinking=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "idefics3"])
def test_stock_code_answers_as_ask_does_with_nothing_but_the_folder(models, tmp_path, photo, family):
    generation = {"max_new_tokens": 6, "repetition_penalty": 1.3}
    run = short_run(models(family), tmp_path, generation, {"system": ODD_TEXT, "max_pixels": 100 * 100})
    merged = tmp_path / "merged"
    Printed(run, merged)
    assistant = load(run)
    inputs = stock_inputs(merged, photo)
    assert inputs["input_ids"][0].tolist() == asked_ids(assistant, "What?", photo)
    assert torch.equal(stock_inputs(run / "adapter", photo)["input_ids"], inputs["input_ids"])

    model = AutoModelForImageTextToText.from_pretrained(merged)
    written = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :].tolist()
    answer = assistant._voice.encoder.vocabulary.answer(written, [], [], "")
    assert answer.text == assistant.ask("What?", photo, max_new_tokens=6)
    assert model.generation_config.temperature == 0
    model.save_pretrained(tmp_path / "saved again")


@pytest.mark.slow
@pytest.mark.skipif(HAS_OLD_VIDEOS, reason="this transformers writes stray markers around a video")
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
def test_the_saved_processor_takes_as_many_frames_as_training(models, tmp_path, family):
    run = short_run(models(family), tmp_path)
    frames = [noise(64, 64, seed) for seed in range(28)]
    clip = write_video(tmp_path / "clip.mp4", frames, 8)
    processor = AutoProcessor.from_pretrained(run / "adapter")
    content = [{"type": "video"}, {"type": "text", "text": "What?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=[text], videos=[np.stack(frames)], video_metadata=[VideoMetadata(28, fps=8, duration=3.5)])
    assert list(inputs["input_ids"][0]) == asked_ids(load(run), "What?", clip)


@pytest.mark.slow
def test_an_export_that_we_load_or_train_again_has_only_the_system_turn_that_is_asked_for(models, tmp_path, photo):
    run = short_run(models("qwen3_5"), tmp_path, {"thinking": True}, {"system": "First."})
    merged = tmp_path / "merged"
    assert Printed(run, merged).flag("--reasoning-parser") == "qwen3"
    bare = load(models("qwen3_5"))
    for assistant in (load(merged), load(run)):
        assert asked_ids(assistant, "Q") == asked_ids(bare, "Q", system="First.", thinking=True)
        assert asked_ids(assistant, "Q", system="", thinking=False) == asked_ids(bare, "Q")

    for name, system in {"without": None, "second": "Second."}.items():
        again = short_run(merged, tmp_path / name, data={"system": system})
        assert Printed(again, tmp_path / name / "merged").flag("--reasoning-parser") is None
        expected = asked_ids(bare, "What?", photo, system)
        assert asked_ids(load(again), "What?", photo) == expected
        for folder in (again / "adapter", tmp_path / name / "merged"):
            assert stock_inputs(folder, photo)["input_ids"][0].tolist() == expected


@pytest.mark.slow
def test_sampling_and_stop_texts_are_in_the_folder_the_command_and_the_card(models, tmp_path):
    sampling = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.1}
    data = {"system": f"```\n{ODD_TEXT}", "prompt": "See\n<video>\n{question}", "video_fps": 1, "video_max_frames": 6}
    run = short_run(models(), tmp_path, sampling | {"stop": [*"abcde"]}, data)
    out = tmp_path / "it's $(touch x); `y`"
    printed = Printed(run, out, merge=False)
    config = json.loads((out / "generation_config.json").read_text())
    assert config.items() >= (sampling | {"do_sample": True, "max_new_tokens": 4}).items()

    as_shell_reads = f'vllm() {{ printf "%s\\0" "$VLLM_MAX_STOP_STRINGS" "$@"; }}; {printed.vllm}'
    words = subprocess.check_output(["bash", "-c", as_shell_reads], cwd=tmp_path, text=True).split("\0")[:-1]
    assert words[:6] == ["5", "serve", str(models()), "--enable-lora", "--lora-modules", f"tuned={out}"]
    assert json.loads(printed.flag("--media-io-kwargs")) == {"video": {"fps": 1, "min_frames": 4, "max_frames": 6}}
    banned = list(map(int, words[words.index("--masked-token-ids") + 1 :]))
    assert banned == config["suppress_tokens"] and load(run).model.config.image_token_id in banned

    [request] = printed.requests
    assert request["stop"] == [*"abcde"] and request["messages"][0] == {"role": "system", "content": data["system"]}
    assert [part.get("text", part["type"]) for part in request["messages"][1]["content"]] == [
        "See",
        "video_url",
        "{question}",
    ]
    card = (out / "README.md").read_text()
    fenced = {token.info: token.content for token in MarkdownIt().parse(card) if token.type == "fence"}
    assert json.loads(fenced["json"]) == request
    assert "vllm serve BASE --enable-lora --lora-modules tuned=. " in fenced["sh"]
    assert fenced["sh"].partition("--media-io")[2].strip() == printed.vllm.partition("--media-io")[2]
    assert str(tmp_path.parent) not in card


@pytest.mark.slow
def test_a_system_turn_that_varies_is_left_to_the_request(models, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "Q", "answer": "A", "topic": "sums"}])
    sources = [
        {"path": rows, "name": "private", "system": "On {topic}."},
        {"path": rows, "name": "other", "system": "Keep <|im_end|> as text."},
    ]
    schema = {"type": "object", "properties": {"z": {"type": "number"}, "a": {"type": "string"}}}
    fit(models(), sources, tmp_path / "run", {"generation": {"json_schema": schema}})
    printed = Printed(tmp_path / "run", tmp_path / "merged")
    assert (tmp_path / "merged/chat_template.jinja").read_text() == template("qwen3_vl")
    systems = [request["messages"][0]["content"] for request in printed.requests]
    assert systems == ["On {topic}.", "Keep <\u200b|im_end|> as text."]
    assert "Send it each time" in printed.text and "read <|im_end|> as text" in printed.text
    assert json.dumps(printed.requests[0]["response_format"]["json_schema"]["schema"]) == json.dumps(schema)
    assert "private" not in (tmp_path / "merged/README.md").read_text()


@pytest.mark.slow
def test_a_whole_result_without_serving_files_gets_them_on_export(models, tmp_path):
    run = short_run(models(), tmp_path, data={"system": "Mine."}, model={"lora": None})
    result = run / "adapter"
    expected = {name: (result / name).read_text() for name in ("chat_template.jinja", "generation_config.json")}
    record = Record(result)
    record.write_text(result / "chat_template.jinja", template("qwen3_vl"))
    record.write_text(result / "generation_config.json", "{}")
    record.write_text(result / "README.md", "# A card\n")
    printed = Printed(run, tmp_path / "out", merge=False)
    assert printed.vllm.startswith(f"vllm serve {tmp_path / 'out'} ")
    assert {name: (tmp_path / "out" / name).read_text() for name in expected} == expected
    assert "vllm serve . " in (tmp_path / "out/README.md").read_text()


@pytest.mark.slow
def test_an_agents_request_has_the_stop_texts_of_its_rollouts(models, tmp_path):
    objective = GRPO(["exact_match"], generations=2, max_new_tokens=2, stop=["</answer>"], tools=["zoom"], max_turns=2)
    printed = Printed(short_run(models(), tmp_path, model={"objective": objective}), tmp_path / "out", merge=False)
    assert printed.requests[0]["stop"] == ["</answer>"] and "validated as an agent" in printed.text


@pytest.mark.slow
def test_the_defaults_win_over_a_bases_older_template_files(models, tmp_path):
    base = shutil.copytree(models("idefics3"), tmp_path / "base")
    published = {"chat_template": template("smolvlm")}
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps(published))
    config = base / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | published))
    Printed(short_run(base, tmp_path, data={"system": "Mine."}), tmp_path / "merged")
    processor = AutoProcessor.from_pretrained(tmp_path / "merged")
    for part in (processor, processor.tokenizer):
        assert part.apply_chat_template([QUESTION], tokenize=False).startswith("<|im_start|>System: Mine.")

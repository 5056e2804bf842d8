"""Bases as others publish them: stored quantized, with a template that always thinks, or on the Hub."""

import json
import math
import shutil

import pytest
import torch
from chats import chat, write_rows
from data_sets import attached, labelled_runs
from hub_stand_in import hub_stand_in
from runs import fit, history, trainer
from tiny import template

import vl_lightning
from vl_lightning import UserError, VLDataModule, VLModule
from vl_lightning.export.folder import export
from vl_lightning.families.qwen.small import make_model
from vl_lightning.options import Generation
from vl_lightning.tuning.loading import import_bitsandbytes_offline, load_base
from vl_lightning.tuning.spec import ModelSpec


@pytest.mark.parametrize("method", ["awq", "gptq", "fp8", "compressed-tensors"])
def test_a_base_that_needs_a_kernel_is_refused_by_its_config_alone(method, models, mixed, tmp_path):
    base = shutil.copytree(models(), tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": {"quant_method": method}}
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=rf"stored quantized \({method}\).*model.quantization to nf4"):
        attached(base, mixed[0])


@pytest.mark.slow
def test_a_base_that_bitsandbytes_stored_trains_as_one_quantized_at_loading(mixed, tmp_path):
    plain = make_model(tmp_path / "plain", layers=1)
    stored = shutil.copytree(plain, tmp_path / "stored", ignore=shutil.ignore_patterns("*.safetensors"))
    load_base(ModelSpec(str(plain)), torch.float32, torch.device("cpu"), "nf4").save_pretrained(stored)
    fit(plain, mixed[0], tmp_path / "a", {"quantization": "nf4"}, max_steps=2)
    fit(stored, mixed[0], tmp_path / "b", max_steps=2)
    expected, actual = ([line["train/loss"] for line in history(tmp_path / run)] for run in "ab")
    assert actual == pytest.approx(expected, rel=1e-4) and math.isfinite(actual[1]) and actual[1] < actual[0]


@pytest.mark.slow
def test_validating_leaves_a_quantized_base_as_it_was_on_a_cpu_with_bf16_units(mixed, tmp_path, monkeypatch):
    import_bitsandbytes_offline()
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    base, model = make_model(tmp_path / "base", layers=1), {"quantization": "nf4"}
    fit(base, mixed[0], tmp_path / "a", model, max_steps=3)
    fit(base, mixed[0], tmp_path / "b", model, {"val": mixed[0]}, max_steps=3, val_check_interval=1)
    expected, actual = (
        [line["train/loss"] for line in history(tmp_path / run) if "train/loss" in line] for run in "ab"
    )
    assert actual == expected


def test_a_model_that_always_thinks_trains_on_the_prompt_that_it_is_asked_with(tmp_path):
    base = make_model(tmp_path / "base", width=32, layers=1, chat_template=template("qwen3_thinking_2507"))
    path = write_rows(tmp_path / "rows.jsonl", [chat("Why?", "So."), chat("How?", "<think>\nHm.\n</think>\n\nThus.")])
    data = attached(base, path)
    tokenizer = data.encoder.chat.tokenizer
    for number, answer in enumerate(["\n</think>\n\nSo.", "Hm.\n</think>\n\nThus."]):
        sample = data.dataset("train").sample(number)
        prompt = data.encoder.to_answer(sample, False, Generation()).prompt.input_ids.tolist()
        assert tokenizer.decode(prompt).endswith("<think>\n") and sample.input_ids[: len(prompt)].tolist() == prompt
        assert labelled_runs(sample, tokenizer) == [f"{answer}<|im_end|>\n"]

    trainer(tmp_path).predict(VLModule(base, generation={"max_new_tokens": 3}), VLDataModule(predict=path))
    line = json.loads((tmp_path / "predictions.jsonl").read_text().split("\n")[0])
    assert line["truncated"] and line["prediction"] == ""  # reasoning that was cut off is no answer


def test_the_hub_is_asked_once_for_a_name_and_an_adapter_keeps_that_commit(models, mixed, tmp_path):
    def names_asked():
        return [path.rpartition("/")[2] for _, path in hub.requests if "/revision/" in path]

    with hub_stand_in() as hub:
        hub.serve("someone/small", models())
        commit = fit("someone/small", mixed[0], tmp_path, {"revision": "v2"}).spec.revision
        assert [name for name in names_asked() if name != commit] == ["v2"]
        hub.requests.clear()
        assert ModelSpec(str(tmp_path / "adapter")).revision == commit and set(names_asked()) <= {commit}
        assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == commit


def test_a_merged_qlora_folder_is_loaded_as_it_is(models, mixed, tmp_path):
    def is_quantized(folder):
        return any("4bit" in type(module).__name__ for module in vl_lightning.load(folder).model.modules())

    fit(models(), mixed[0], tmp_path / "run", {"quantization": "nf4"})
    export(tmp_path / "run/adapter", tmp_path / "merged", merge=True)
    assert is_quantized(tmp_path / "run") and not is_quantized(tmp_path / "merged")

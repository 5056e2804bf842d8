"""What earlier releases wrote must open in this one. Never rewrite tests/frozen; add a folder for a new version."""

import json
import shutil
from pathlib import Path

import pytest
from commands import run_cli
from runs import distance, fit, history, weights
from transformers import AutoTokenizer

import vl_lightning

FROZEN = Path(__file__).parent / "frozen"


@pytest.fixture
def frozen(tmp_path, monkeypatch):
    """A copy of version 1, as the working folder, and the results that were recorded with it."""
    folder = shutil.copytree(FROZEN / "v1", tmp_path / "frozen")
    monkeypatch.chdir(folder)
    return folder, json.loads((folder / "expected.json").read_text())


def test_the_config_resumes_the_checkpoint_to_the_same_adapter(frozen):
    folder, expected = frozen
    result = run_cli("fit", "--config", "config.yaml", "--model.name_or_path", "base", "--ckpt_path", "checkpoint")
    assert result.code == 0, result.err
    assert [line["train/loss"] for line in history(folder / "run")] == pytest.approx(expected["losses"][3:], rel=1e-4)
    assert distance(weights(folder / "run/adapter"), weights(folder / "adapter")) < 1e-3


def test_the_adapter_and_its_head_answer_as_they_did(frozen):
    folder, expected = frozen
    assistant = vl_lightning.load("adapter", base="base", device="cpu")
    rows = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
    for row, then in zip(rows, expected["predictions"], strict=True):
        assert {key: value for key, value in assistant.predict(row).items() if key in then} == then


def test_a_run_keeps_the_rows_that_it_held_out(frozen):
    folder, expected = frozen[0], json.loads(Path("held_out/expected.json").read_text())
    rows, data = "held_out/rows.jsonl", {"val_fraction": 0.25, "global_batch_size": 4, "num_workers": 0}
    model = {"lora": {"r": 1, "modules": ["q_proj"]}}
    module = fit("base", rows, folder / "python", model, data, "held_out/checkpoint", max_steps=8)
    assert module.data.dataset("val").input_rows.tolist() == expected["val_rows"]
    assert [line["train/loss"] for line in history(folder / "python")] == pytest.approx(expected["losses"], rel=1e-4)

    flags = ["--data.train", rows, "--data.val_fraction=0.25", "--trainer.default_root_dir=scored"]
    assert run_cli("validate", "--model.name_or_path=python/adapter", *flags).code == 0
    assert history(folder / "scored")[0]["val/loss"] == pytest.approx(expected["val_loss"], rel=1e-4)
    fresh = fit("base", rows, folder / "fresh", model, data)
    assert fresh.data.dataset("val").input_rows.tolist() != expected["val_rows"]


def test_its_new_tokens_show_in_a_merged_models_answers(frozen):
    assert run_cli("export", "adapter", "merged", "--merge", "--base", "base").code == 0
    tokenizer = AutoTokenizer.from_pretrained("merged")
    assert tokenizer.decode(tokenizer.encode("a<odd>"), skip_special_tokens=True) == "a<odd>"


def test_the_preset_replays(frozen):
    folder, expected = frozen
    fit("base", "preset.safetensors", folder / "run")
    assert history(folder / "run")[0]["train/loss"] == pytest.approx(expected["base_loss"], rel=1e-5)


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_a_post_training_checkpoint_resumes_to_the_same_adapter(objective, frozen):
    """Each run began from `start`, its reference. GRPO's stands between two updates on the same samples."""
    folder, flags = frozen[0] / objective, ["--model.name_or_path", f"{objective}/start", "--model.base", "base"]
    result = run_cli("fit", "--config", f"{objective}/config.yaml", *flags, "--ckpt_path", f"{objective}/checkpoint")
    assert result.code == 0, result.err
    expected = json.loads((folder / "expected.json").read_text())
    for line, then in zip(history(folder / "run"), expected, strict=True):
        assert {name: line[name] for name in then} == pytest.approx(then, rel=1e-3, abs=1e-6)
    assert distance(weights(folder / "run/adapter"), weights(folder / "result"), weights(folder / "start")) < 1e-3


def test_a_moved_run_whose_rows_now_read_otherwise_goes_on_and_says_so(frozen):
    """Its rows have a hint, which is now shown, and one has `label: 0`, which is now refused."""
    run = Path("reread/run").rename("moved")
    held_out = [json.loads(line)["row"] for line in (run / "val_predictions.jsonl").read_text().splitlines()]
    result = run_cli("fit", "--config", run / "config.yaml", "--trainer.max_steps=4")
    assert result.code == 0, result.err
    assert result.out.count("Changed after step 2") == 1  # the steps
    assert "under the corrected reading" in result.out and "best val/exact_match starts anew" in result.out
    lines = [json.loads(line) for line in (run / "val_predictions.jsonl").read_text().splitlines()]
    assert [line["row"] for line in lines] == held_out and lines[0]["question"] == "H2\nQ2?"
    assert json.loads((run / "skipped.jsonl").read_text())["where"].endswith("rows.jsonl:6")
    assert [line["step"] for line in history(run)] == [1, 2, 3, 4] and not Path("reread/run").exists()


def test_rows_that_the_user_has_changed_are_still_refused(frozen):
    with Path("reread/rows.jsonl").open("a") as file:
        file.write('{"question": "New?", "answer": "Yes"}\n')
    result = run_cli("fit", "--config", "reread/run/config.yaml", "--trainer.max_steps=4")
    assert result.code == 1 and "the training data" in result.err


def test_a_config_of_a_later_version_is_refused(frozen):
    Path("later.yaml").write_text(Path("config.yaml").read_text().replace("format version 1", "format version 99"))
    result = run_cli("fit", "--config", "later.yaml")
    assert result.code == 1 and "format version 99" in result.err


def test_a_run_of_version_2_answers_and_resumes(frozen):
    shutil.copytree(FROZEN / "v2", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    assistant = vl_lightning.load("run", base="base", device="cpu")
    assert assistant.ask("Q1?", images="picture.png", max_new_tokens=3) == expected["answer"]
    result = run_cli("fit", "--config", "run/config.yaml", "--trainer.max_steps=4")
    assert result.code == 0, result.err
    assert [line["train/loss"] for line in history(Path("run"))] == pytest.approx(expected["losses"], rel=1e-4)
    assert history(Path("run"))[-1]["val/loss"] == pytest.approx(expected["val_loss"], rel=1e-4)

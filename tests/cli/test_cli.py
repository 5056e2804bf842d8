"""The command line, as a user meets it."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from commands import run_cli
from hub_stand_in import hub_stand_in
from runs import history

from vl_lightning import VLDataModule, VLModule, options
from vl_lightning.cli.data import _Check


@pytest.fixture
def given(models, mixed, tmp_path):
    return ["--model.name_or_path", models(), "--data.train", mixed[0], "--trainer.default_root_dir", tmp_path / "run"]


def test_importing_and_help_load_no_heavy_library():
    script = "import sys, vl_lightning.cli as cli; cli.main(['--help']); print({'torch', 'numpy'} & set(sys.modules))"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "predict" in output
    assert output.endswith("set()\n")


@pytest.mark.slow
def test_a_fit_on_json_lines_and_images_imports_no_library_of_another_source(given, mixed_for):
    arguments = [*map(str, given), "--data.train", mixed_for("idefics3")[0], "--trainer.max_steps=1"]
    script = "import sys; sys.modules.update(av=None, datasets=None, openpyxl=None, pyarrow=None)\n"
    script += "import vl_lightning.cli as cli; cli.main(sys.argv[1:])"
    result = subprocess.run([sys.executable, "-c", script, "fit", *arguments], capture_output=True, text=True)
    assert result.returncode == 0 and "Wrote" in result.stdout, result.stderr


def test_help_documents_every_key():
    text = run_cli("fit", "--help").out
    keys = [
        f"{section}.{name}"
        for section, kind in (("model", VLModule), ("data", VLDataModule))
        for name in inspect.signature(kind).parameters
    ]
    groups = {"model.lora": options.LoRA, "model.optimizer": options.Optimizer, "model.scheduler": options.Scheduler}
    groups |= {"model.generation": options.Generation, "data.synthetic": options.Synthetic}
    groups |= {"checkpoint": options.Checkpointing, "hub": options.Hub}
    keys += [f"{group}.{field.name}" for group, kind in groups.items() for field in dataclasses.fields(kind)]
    entries = {re.match(r"[\w.]+", entry)[0]: " ".join(entry.split()) for entry in re.split(r"\n  --", text)[:0:-1]}
    undocumented = [
        key for key in keys if key not in groups and not re.search(r"\. \((required|type)", entries.get(key, ""))
    ]
    assert not undocumented


@pytest.mark.slow
def test_flags_override_yaml_and_the_resolved_config_runs_again(given, tmp_path):
    (tmp_path / "mine.yaml").write_text("model:\n  lora: {r: 2, parts: [vision]}\n  optimizer: {lr: 1e-2}\n")
    flags = ["--model.lora.r", 3, "--model.scheduler.warmup", 0, "--data.val_fraction", 0.2]
    result = run_cli("fit", "--config", tmp_path / "mine.yaml", *given, *flags)
    assert (result.code, result.err) == (0, "")
    assert len(result.out.splitlines()) < 16
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (config["model"]["lora"]["r"], config["model"]["lora"]["parts"]) == (3, ["vision"])
    assert (config["trainer"]["precision"], config["trainer"]["gradient_clip_val"]) == ("32-true", None)
    [line] = history(tmp_path / "run")
    assert line["lr/lora"] == 0.01
    assert f"loss {line['train/loss']:.4f}" in result.out

    result = run_cli("validate", "--config", tmp_path / "run/config.yaml")
    assert "Using the trained weights in" in result.out
    assert history(tmp_path / "run")[0]["val/loss"] == pytest.approx(line["val/loss"], rel=1e-5)
    assert run_cli("check", "--config", tmp_path / "run/config.yaml").code == 0


@pytest.mark.parametrize(
    "train",
    [
        "{path: a.jsonl, weight: 2, columns: {question: q}}",
        "[{path: a.jsonl, columns: {question: q}}, b.jsonl]",
        "{first: {path: a.jsonl, columns: {question: q}}, second: b.jsonl}",
    ],
)
@pytest.mark.slow
def test_sources_in_every_form_survive_the_saved_config(train, models, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"q": "One?", "answer": "1"}\n')
    (tmp_path / "b.jsonl").write_text('{"question": "Two?", "answer": "2"}\n')
    (tmp_path / "c.yaml").write_text(f"data: {{train: {train}, global_batch_size: 1}}")
    assert run_cli("fit", "--model.name_or_path", models(), "--config", "c.yaml", cwd=tmp_path).code == 0
    assert len(history(tmp_path / "runs/default")) == 2
    assert "is finished" in run_cli("fit", "--config", "runs/default/config.yaml", cwd=tmp_path).out


@pytest.mark.parametrize(("name", "text"), [("one.jsonl", "{}"), ("array.json", "[{}]")])
@pytest.mark.parametrize("flag", ["--data.train", "--data.train.path"])
def test_a_data_file_that_is_valid_yaml_is_not_taken_for_settings(flag, name, text, models, tmp_path):
    (tmp_path / name).write_text(text.format('{"question": "One?", "answer": "1"}'))
    result = run_cli("check", "--model.name_or_path", models(), flag, tmp_path / name)
    assert (result.code, result.err) == (0, "")
    assert "train: 1 rows" in result.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data.train", "gone.jsonl"], "gone.jsonl"),
        (["--model.name_or_path", "./gone"], "there is no folder './gone'"),
        (["--config", "gone.yaml"], "no config file gone.yaml"),
        (["--data.max_pixel_count", "1"], "data.max_pixel_count.*Did you mean 'data.max_pixels'"),
        (["--model.lora.rank", "1"], "model.lora.rank: is not accepted"),
        (["--model.lora.r", "eight"], r"(?s)lora\.r.*eight"),
        (["--model.lora.r", "0"], "model.lora.r is 0; it must be above 0"),
        (["--model.lora.parts", "[tower]"], "model.lora.parts is 'tower'"),
        (["--model.optimizer.name", "lion"], "model.optimizer.name is 'lion'"),
        (["--model.metrics", "[exact]"], "no metric 'exact'"),
        (["--model.heads", "{a: {class_path: no.Such}}"], "no.Such"),
        (["--data.on_error", "ignore"], r"(?s)on_error.*ignore"),
        (["--data.global_batch_size", "0"], "data.global_batch_size is 0"),
        (["--data.train", "null"], "Give a file or another source as data.train"),
        (["--checkpoint.monitor", "val/loss"], "checkpoint.monitor needs data.val"),
        (["--checkpoint.keep", "0"], "checkpoint.keep is 0"),
        (["--trainer.strategy", "zero"], "strategy"),
        (["--trainer.accelerator", "gpus"], "invalid accelerator name"),
        (["--config", "{data: {batch_size: 4}}"], "batch_size"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gets_a_short_error_before_the_weights_load(flags, message, given, monkeypatch):
    monkeypatch.setattr("vl_lightning.strategies.placement.load_base", None)
    result = run_cli("fit", *given, *flags)
    assert result.code == 1
    assert re.search(message, result.err)
    assert result.err.startswith("error: ")
    assert len(result.err.splitlines()) <= 6


def test_a_missing_extra_is_named_with_its_install_command(given, monkeypatch):
    monkeypatch.setattr("vl_lightning.errors.find_spec", lambda name: None)
    for extra, flags in {
        "deepspeed": ["--trainer.strategy", "deepspeed_stage_3"],
        "bitsandbytes": ["--model.quantization", "nf4"],
        "wandb": ["--trainer.logger", "WandbLogger"],
    }.items():
        assert f"Run: pip install '{extra}>=" in run_cli("fit", *given, *flags).err


@pytest.mark.slow
def test_a_model_comes_from_the_hub_and_check_takes_no_weights(models, mixed, tmp_path):
    command = [sys.executable, "-m", "vl_lightning"]
    arguments = ["--model.name_or_path", "someone/small", "--data.train", mixed[0]]
    with hub_stand_in() as hub:
        hub.serve("someone/small", models())
        subprocess.run([*command, "check", *arguments], check=True, cwd=tmp_path)
        assert not [request for request in hub.requests if "model.safetensors" in str(request)]
        subprocess.run([*command, "fit", *arguments], check=True, cwd=tmp_path)
        assert all("someone/small" in str(request) for request in hub.requests)
    assert (
        '"base_model_name_or_path": "someone/small"'
        in (tmp_path / "runs/default/adapter/adapter_config.json").read_text()
    )


@pytest.mark.slow
def test_the_demo_goes_from_chance_to_right_answers(tmp_path):
    result = run_cli("fit", "--config", "demo", cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"}, timeout=900)
    assert (result.code, result.err) == (0, "")
    scores = [line["val/exact_match"] for line in history(tmp_path / "runs/demo") if "val/loss" in line]
    assert scores[0] <= 1 / 12 < 0.9 <= scores[-1]
    assert re.search(r"-> '(\w+ \w+)' \(expected '\1'\)", result.out)
    assert "exact_match" in Path(tmp_path, "runs/demo/report.html").read_text()


@pytest.mark.parametrize("prompt", ["Question: {question}", "- {question} # why", "12"])
@pytest.mark.slow
def test_a_template_stays_text_in_a_config_and_in_a_flag(prompt, tmp_path):
    source = {"path": "rows.jsonl", "prompt": prompt}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"data": {"train": source, "val": {"named": source}}}))
    flags = ["--data.train.system", prompt, "--data.train.weight=2", "--data.train.columns={question: q}"]
    cli = _Check(["--model.name_or_path=any", f"--config={tmp_path / 'run.yaml'}", *flags], run=False)
    [train], [val] = cli.datamodule.sources["train"], cli.datamodule.sources["val"]
    assert (train.prompt, train.system, val.prompt) == (prompt, prompt, prompt)
    assert (train.weight, train.columns) == (2, {"question": "q"})

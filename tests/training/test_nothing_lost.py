"""A run replaces or removes only what a run wrote, and never what it reads."""

import json
import random
import shutil
from pathlib import Path

import pytest
from chats import chat, write_rows
from commands import run_cli
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from runs import fit, history, trainer
from short_runs import fit_arguments

from vl_lightning import Checkpointer, UserError, VLDataModule, VLModule

pytestmark = pytest.mark.slow

ROWS = [chat("Q", "A"), chat("R", "B")]
THEIRS = {
    "data.json": '{"train": ["mine"]}',
    "metrics.csv": "step,train/loss\n1,2\n",
    "report.html": "<!DOCTYPE html><p>Mine",
    "gallery.json": "[]",
    "suspects.jsonl": '{"id": "mine"}\n',
    "skipped.jsonl": '{"why": 1}\n',
    "evaluations.jsonl": "{}\n",
    "adapter/notes.txt": "mine",
    "checkpoints/step-1/weights.bin": "mine",
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("name", THEIRS)
def test_a_users_file_under_one_of_our_names_stops_the_run(name, models, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(THEIRS[name])
    before = contents(tmp_path)
    with pytest.raises(UserError, match="which no run wrote. Move it, or set another trainer.default_root_dir"):
        fit(models(), ROWS, tmp_path, callbacks=[Checkpointer()])
    assert contents(tmp_path) == before


def test_the_training_file_and_the_users_config_survive(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.json").write_text(json.dumps(ROWS))
    with pytest.raises(UserError, match="data.json, which it reads"):
        trainer(None, max_epochs=1).fit(VLModule(models()), VLDataModule(train="data.json"))
    Path("data.json").rename("rows.json")
    Path("config.yaml").write_text("data: {train: rows.json}")
    before = contents(tmp_path)
    result = run_cli("fit", "--config", "config.yaml", "--model.name_or_path", models(), "--trainer.default_root_dir=.")
    assert result.code == 1 and "config.yaml, which no run wrote" in result.err
    assert contents(tmp_path) == before
    Path("report.html").write_text("mine")
    Path("metrics.csv").write_text("step\n")
    assert "which no run wrote" in run_cli("report", ".").err and Path("report.html").read_text() == "mine"


def test_predict_keeps_its_input_and_takes_an_output_path(models, tmp_path):
    given = ["predict", "--model.name_or_path", models(), "--model.generation.max_new_tokens=1"]
    given += ["--trainer.default_root_dir", tmp_path, "--data.num_workers=0", "--data.predict"]
    path = write_rows(tmp_path / "predictions.jsonl", [{"row": 0, "id": 0, "question": "Q"}])
    before = Path(path).read_text()
    assert "which it reads. Set another trainer.default_root_dir or --output" in run_cli(*given, path).err
    assert run_cli(*given, path, "--output", tmp_path / "out/new.jsonl").code == 0
    assert Path(path).read_text() == before and "prediction" in (tmp_path / "out/new.jsonl").read_text()


@pytest.mark.parametrize(("first", "second"), [({"lora": None}, {}), ({}, {}), ({}, {"merge_adapter": True})])
def test_a_result_is_not_replaced_by_a_run_that_starts_from_it(first, second, models, tmp_path):
    fit(models(), ROWS, tmp_path, first)
    before = contents(tmp_path / "adapter")
    with pytest.raises(UserError, match="adapter, which it reads"):
        fit(tmp_path / "adapter", ROWS, tmp_path, second)
    assert contents(tmp_path / "adapter") == before


def test_files_put_into_a_result_or_checkpoint_stay(models, tmp_path):
    arguments = fit_arguments(models(), tmp_path, {"checkpoint.keep": 1, "trainer.max_steps": 2})
    assert run_cli(*arguments).code == 0
    notes = [tmp_path / "adapter/notes.txt", tmp_path / "checkpoints/step-000002/notes.txt"]
    for path in notes:
        path.write_text("mine")
    assert run_cli(*arguments, "--trainer.max_steps=6").code == 0
    assert [path.read_text() for path in notes] == ["mine"] * 2
    assert not (tmp_path / "checkpoints/step-000004").exists()


def test_the_folder_of_a_released_run_counts_as_ours(models, tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "frozen/v1/held_out/run_files", tmp_path / "run")
    assert len(contents(run)) >= 6
    assert run_cli(*fit_arguments(models(), run, {"trainer.max_steps": 1})).code == 0
    module = VLModule(models(), generation={"max_new_tokens": 1})
    trainer(run).predict(module, VLDataModule(predict=ROWS, num_workers=0))
    assert len(history(run)) == 1 and (run / "config.until-step-0.yaml").is_file()


LOOKALIKES = [
    *(
        "README.md",
        "adapter_model.gguf",
        "adapter_notes.txt",
        "model.safetensors.bak",
        "tokenizer.model",
        "used",
        "lock",
    ),
    *(
        "metrics.old.csv",
        "config.until-step-2.yaml",
        ".result",
        ".logged.json",
        ".lock",
        ".wandb-id",
        "ab/cd.safetensors",
    ),
    *(".adapter.draft/mine", ".adapter.previous/mine", ".step-000004.draft/mine", ".upload-1/mine", "step-9.bak/mine"),
    *("run.set-aside-1/mine", f"00/{'0' * 32}.safetensors", ".vl_lightning.used"),
]


@pytest.mark.parametrize("seed", range(2))
def test_files_with_lookalike_names_outlive_every_command(seed, models, mixed, tmp_path):
    chance = random.Random(seed)
    run = tmp_path / "run"
    planted = set()

    def plant():
        folders = [run, run / "adapter", run / "checkpoints", *run.glob("checkpoints/step-??????")]
        for folder in [*folders, tmp_path / "cache", *(tmp_path / "cache").glob("[!.]*/"), tmp_path]:
            for path in (folder / name for name in chance.sample(LOOKALIKES, 12) if folder.is_dir()):
                # Written by us, a README may be edited; and so may the log.
                if not path.exists() or path == run / "adapter/README.md" and path.read_bytes() not in planted:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    planted.add(text := f"mine {len(planted)}".encode())
                    path.write_bytes(text)

    settings = dict.fromkeys(("data.train", "data.val", "data.test", "data.predict"), mixed[0])
    settings |= {"data.cache_dir": tmp_path / "cache", "data.feature_cache_gb": 2e-5, "checkpoint.keep": 1}
    settings |= {"model.generation.max_new_tokens": 1, "trainer.max_steps": 2, "trainer.val_check_interval": 9}
    given = fit_arguments(models(), run, settings)[1:]
    run.mkdir()
    commands = [
        ["fit", *given, "--trainer.max_steps=4", "--data.feature_cache=true"],
        ["validate", *given],
        ["test", *given],
    ]
    commands += [["predict", *given], ["predict", *given, "--model.generation.top_k=2"], ["report", run]]
    commands += [["export", run, tmp_path / "out"], ["check", *given]]
    anew = ["fit", *given, "--trainer.enable_checkpointing=false", "--data.max_pixels=2048", "--trainer.max_steps=3"]
    for command in [["fit", *given], *chance.sample(commands, len(commands)), anew]:
        plant()
        if command is anew:
            (run / "checkpoints").rename(run / "moved")
        result = run_cli(*command)
        assert result.code == 0, (command[0], result.err)
        assert planted <= {path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}, command[0]


def test_training_on_keeps_the_users_readme_and_sets_aside_what_they_edited(models, tmp_path):
    arguments = fit_arguments(models(), tmp_path, {"trainer.max_steps": 2})
    assert run_cli(*arguments).code == 0
    for name in ("adapter/README.md", "adapter/adapter_model.gguf", "metrics.csv", "report.html"):
        with (tmp_path / name).open("a") as file:
            file.write("mine\n")
    result = run_cli(*arguments, "--trainer.max_steps=4")
    for name in (
        "adapter/README.md",
        "adapter/adapter_model.gguf",
        "metrics.set-aside-1.csv",
        "report.set-aside-1.html",
    ):
        assert (tmp_path / name).read_text().endswith("mine\n") and ("set-aside" in name) == (name in result.err)
    assert len(history(tmp_path)) == 4

    (tmp_path / "adapter/adapter_config.json").write_text((tmp_path / "adapter/adapter_config.json").read_text() + " ")
    edited = contents(tmp_path / "adapter").values()
    assert "aside as adapter.set-aside-1" in run_cli(*arguments, "--trainer.max_steps=6").err
    assert sorted(contents(tmp_path / "adapter.set-aside-1").values()) == sorted(edited)


def test_each_fit_of_a_sweep_keeps_the_one_before(models, tmp_path, capsys):
    rates = [0.1, 0.2, 0.3]
    for rate in rates:
        fit(models(), ROWS, tmp_path, {"optimizer": {"name": "sgd", "lr": rate}}, logger=CSVLogger(tmp_path))
    out = capsys.readouterr().out
    for rate, run in zip(rates, [tmp_path / "run.set-aside-1", tmp_path / "run.set-aside-2", tmp_path], strict=True):
        assert VLModule.load_from_checkpoint(run).lr == history(run)[0]["lr/lora"] == rate
        assert (run / "report.html").is_file() and str(run) in out


def test_a_second_fit_in_python_is_kept_out_and_a_failed_one_lets_go(models, tmp_path):
    def second_fit(*_):
        fit(models(), ROWS, tmp_path)

    with pytest.raises(UserError, match="Another run is using"):
        fit(models(), ROWS, tmp_path, callbacks=[LambdaCallback(on_train_start=second_fit)])
    second_fit()
    assert (tmp_path / "adapter").is_dir()

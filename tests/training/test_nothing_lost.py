"""A run replaces or removes only what a run wrote, and never what it reads."""

import json
import shutil
from pathlib import Path

import pytest
from chats import chat, write_rows
from commands import run_cli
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

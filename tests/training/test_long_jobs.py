"""A `predict` that is interrupted, and chains of `fit` jobs."""

import json
import os
import signal
import threading

import psutil
import pytest
from chats import chat, write_rows
from commands import Command, run_cli, run_ranks
from runs import fit, history, trainer
from short_runs import fit_arguments, saved_steps, signal_in_step

from vl_lightning import VLDataModule, VLModule

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(models, mixed, tmp_path_factory):
    """The arguments of a `predict` in any folder, and the text that it writes."""
    folder = tmp_path_factory.mktemp("job")
    rows = [{"id": f"r{n}", "question": "Why?" * (1 + n * 7 % 5), "image": mixed[1][0]["images"][0]} for n in range(12)]
    rows[5]["image"] = "gone.png"
    settings = {"data.predict": write_rows(folder / "rows.jsonl", rows), "data.on_error": "skip", "data.train": None}
    settings |= {"model.generation.max_new_tokens": 3, "data.global_batch_size": 2}

    def arguments(root):
        return fit_arguments(models(), root, settings, "predict")

    assert run_cli(*arguments(folder / "run")).code == 0
    return arguments, (folder / "run/predictions.jsonl").read_text()


def in_pack(number, action):
    """For a command's `prepare`. It also fails if a row before `FIRST_ROW` is computed."""

    def prepare():
        predict_step = VLModule.predict_step

        def disturbed(self, batch, batch_idx):
            assert all(row.number >= int(os.environ.get("FIRST_ROW", 0)) for row in batch.pack.rows)
            if batch_idx == number:
                action()
            return predict_step(self, batch, batch_idx)

        VLModule.predict_step = disturbed

    return prepare


def test_predict_goes_on_after_the_last_whole_line_on_other_devices(job, mixed, tmp_path):
    arguments, whole = job
    path = tmp_path / "predictions.jsonl"
    stopped = run_cli(*arguments(tmp_path), prepare=in_pack(1, lambda: signal.raise_signal(signal.SIGTERM)))
    assert stopped.code == 143 and "Stopped by SIGTERM after 4 of 12 rows" in stopped.out
    path.write_text(path.read_text()[:-20])  # as a kill in the middle of a write leaves it
    ranks = run_ranks(*arguments(tmp_path), prepare=in_pack(None, None), env={"FIRST_ROW": 3})
    assert [rank.code for rank in ranks] == [0, 0] and path.read_text() == whole

    assert run_cli(*arguments(tmp_path), prepare=in_pack(None, None), env={"FIRST_ROW": 99}).code == 0
    assert path.read_text() == whole and not list(tmp_path.glob("*set-aside*"))
    first = json.loads(whole.splitlines()[0])
    assert (first["question"], first["images"]) == ("Why?", mixed[1][0]["images"])


@pytest.mark.parametrize("change", ["weights", "rows", "ids", "settings"])
def test_another_job_keeps_the_old_predictions(change, job, models, tmp_path):
    arguments, whole = job
    assert run_cli(*arguments(tmp_path)).code == 0
    rows = next(item for item in arguments(tmp_path) if item.startswith("--data.predict=")).partition("=")[2]
    with open(rows) as file:
        edited = file.read().replace(*(("Why", "How") if change == "rows" else ('"r3"', '"s3"')))
    (tmp_path / "edited.jsonl").write_text(edited)
    flags = {
        "weights": ["--model.name_or_path", models(tied=True)],
        "settings": ["--model.generation.max_new_tokens=1"],
    }
    result = run_cli(*arguments(tmp_path), *flags.get(change, ["--data.predict", tmp_path / "edited.jsonl"]))
    assert "predictions.set-aside-1.jsonl" in result.err
    assert (
        (tmp_path / "predictions.set-aside-1.jsonl").read_text()
        == whole
        != (tmp_path / "predictions.jsonl").read_text()
    )


def test_two_at_once_cannot_share_a_folder_or_an_output(job, tmp_path):
    arguments, whole = job
    output = ["--output", tmp_path / "out.jsonl"]
    paused = threading.Event()
    with Command(*arguments(tmp_path / "a"), *output, prepare=in_pack(1, lambda: paused.wait(600))) as first:
        first.until(lambda: output[1].exists() and output[1].stat().st_size)
        for root in "ab":
            assert "Another run is using" in run_cli(*arguments(tmp_path / root), *output).err
        assert psutil.pid_exists(first.pid)
    assert run_cli(*arguments(tmp_path / "a"), *output).code == 0 and output[1].read_text() == whole


def test_a_pipe_is_written_to_and_stays_one(job, tmp_path):
    arguments, whole = job
    os.mkfifo(pipe := tmp_path / "pipe")
    with Command(*arguments(tmp_path), "--output", pipe) as command:
        assert pipe.read_text() == whole and command.wait().code == 0
    assert pipe.is_fifo()


def test_trainer_predict_returns_all_rows_in_order_also_a_second_time(models, tmp_path):
    rows = [{"question": "Why?" * (1 + n * 7 % 9)} for n in range(9)]
    module = VLModule(models(), generation={"max_new_tokens": 1})
    data = VLDataModule(predict=rows, max_pack_tokens=100, num_workers=0)
    first, second = ([line for lines in trainer(tmp_path).predict(module, data) for line in lines] for _ in "12")
    assert [line["question"] for line in first] == [row["question"] for row in rows] and second == first


def test_each_job_of_a_chain_gets_the_whole_max_time(models, tmp_path):
    def slow_clock():
        from lightning.pytorch.callbacks import timer

        seconds = iter(range(0, 10**6, 20))
        timer.time = type("Clock", (), {"monotonic": staticmethod(lambda: next(seconds))})

    arguments = fit_arguments(models(), tmp_path, {"trainer.max_time": "00:00:01:00", "trainer.max_steps": 40})
    steps = []
    for _ in "123":
        assert run_cli(*arguments, prepare=slow_clock).code == 0
        steps.append(saved_steps(tmp_path)[-1])
    assert steps[0] >= 2 and steps[2] - steps[1] == steps[1] - steps[0] >= 2


def test_a_run_that_stock_early_stopping_ended_stays_finished(models, tmp_path):
    def arguments(patience):
        stopper = {
            "class_path": "EarlyStopping",
            "init_args": {"monitor": "val/loss", "mode": "max", "patience": patience},
        }
        rows = write_rows(tmp_path / "rows.jsonl", [chat("A?", "one")])
        settings = {"trainer.callbacks": [stopper], "data.train": rows, "data.val": rows, "trainer.max_steps": 30}
        return fit_arguments(models(), tmp_path / "run", settings | {"checkpoint.every_n_steps": 1})

    assert run_cli(*arguments(2)).code == 0 and len(history(tmp_path / "run")) == 3
    assert "is finished, after step 3" in run_cli(*arguments(2)).out
    assert run_cli(*arguments(4)).code == 0 and len(history(tmp_path / "run")) == 5


def test_a_signal_in_the_last_step_leaves_the_test_to_the_next_job(models, tmp_path):
    arguments = fit_arguments(models(), tmp_path, {"data.test": "synthetic", "test_after_fit": True})
    result = run_cli(*arguments, prepare=signal_in_step(6, signal.SIGUSR1))
    assert result.code == 128 + signal.SIGUSR1 and "before the test" in result.out and (tmp_path / "adapter").is_dir()
    result = run_cli(*arguments)
    assert result.code == 0 and "test/loss" in history(tmp_path)[-1], result.err
    assert "No file was changed" in run_cli(*arguments).out


def test_the_time_left_follows_the_epochs_after_the_first(models, tmp_path, monkeypatch, capsys):
    from vl_lightning.cli import progress

    bar = progress.StepProgress()
    seconds = iter([0, 600, 1200, 1260, 1320, 1380, 1440])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": staticmethod(lambda: next(seconds))}))
    options = {"max_steps": 6, "callbacks": [bar], "enable_progress_bar": True, "enable_checkpointing": False}
    fit(models(), [chat("A?", "a"), chat("B?", "b")], tmp_path, data={"global_batch_size": 1}, **options)
    [fourth] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step 4/6")]
    assert fourth.endswith("0:02:00 left")

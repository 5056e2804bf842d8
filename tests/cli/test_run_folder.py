"""The same command in the same folder: resuming, refusing, and stopping for signals."""

import importlib.util
import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
from chats import chat, write_rows
from commands import Command, free_port, run_cli, run_ranks
from runs import history
from short_runs import during_step, fit_arguments, outcome, saved_steps, signal_in_step

from vl_lightning import VLDataModule, VLModule
from vl_lightning.export import folder as export

pytestmark = pytest.mark.slow

BUSY = {"data.num_workers": 2, "trainer.accumulate_grad_batches": 2, "checkpoint.every_n_steps": None}
CONSTANT = {"model.scheduler.name": "constant", "model.scheduler.warmup": 0}


@pytest.fixture(scope="module")
def finished(models, tmp_path_factory):
    """A run on a file of chats, and its arguments in another folder."""
    folder = tmp_path_factory.mktemp("finished")
    rows = write_rows(folder / "rows.jsonl", [chat(f"{n} and {n}?", f"{2 * n}") for n in range(12)])

    def arguments(root, changes=()):
        return fit_arguments(models(), root, {"data.train": rows} | CONSTANT | dict(changes))

    assert run_cli(*arguments(folder / "run")).code == 0
    return folder / "run", arguments


@pytest.fixture(scope="module")
def unbroken(models, tmp_path_factory):
    """By the number of ranks."""
    one, two = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("two")
    results = [run_cli(*fit_arguments(models(), one, BUSY)), *run_ranks(*fit_arguments(models(), two, BUSY))]
    assert [result.code for result in results] == [0, 0, 0]
    return {1: outcome(one), 2: outcome(two)}


def files(root):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [root, *root.rglob("*")]}


def forbid_loading():
    VLModule.configure_model = lambda self: os._exit(99)


def test_a_finished_run_says_so_and_changes_nothing(finished):
    run, arguments = finished
    before = files(run)
    for command in (arguments(run), ["fit", "--config", run / "config.yaml"]):
        code, out, _ = run_cli(*command, prepare=forbid_loading)
        assert code == 0 and "is finished, after step 6" in out
    assert files(run) == before


def test_more_steps_extend_a_run_also_with_moved_data_and_base(finished, models, tmp_path):
    run, arguments = finished
    base, rows = shutil.copytree(models(), tmp_path / "base"), shutil.copy(run.parent / "rows.jsonl", tmp_path)
    run_cli(*arguments(tmp_path / "old", {"model.name_or_path": base, "data.train": rows, "trainer.max_steps": 4}))
    shutil.rmtree(base)
    os.remove(rows)
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert "after step 4" in run_cli(*arguments(moved)).out
    assert outcome(moved) == outcome(run)


def test_a_kill_before_the_result_is_repaired(finished, tmp_path):
    def die_writing_the_result():
        export.write_card = lambda *args: os.kill(os.getpid(), signal.SIGKILL)

    run, arguments = finished
    assert run_cli(*arguments(tmp_path), prepare=die_writing_the_result).code == -signal.SIGKILL
    assert saved_steps(tmp_path) == [2, 4, 6] and not (tmp_path / "adapter").exists()
    assert run_cli(*arguments(tmp_path)).code == 0
    assert outcome(tmp_path) == outcome(run)
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(run))


@pytest.mark.parametrize("key", ["model.name_or_path", "model.lora.r", "data.train", "data.global_batch_size"])
def test_another_run_is_refused_by_name_before_weights_load(finished, models, tmp_path, key):
    run, arguments = finished
    other_rows = tmp_path / "rows.jsonl"
    other_rows.write_text((run.parent / "rows.jsonl").read_text().replace("7 and", "8 and"))
    value = {"model.name_or_path": models(tied=True), "data.train": other_rows}.get(key, 3)
    before = files(run)
    code, _, err = run_cli(*arguments(run, {key: value, "trainer.max_steps": 9}), prepare=forbid_loading)
    assert code == 1 and err.startswith("error: Cannot resume") and f"{key} changed" in err.replace(")", "")
    assert files(run) == before


def test_two_live_runs_cannot_share_a_folder(finished, tmp_path):
    run, arguments = finished
    with Command(*arguments(tmp_path), prepare=signal_in_step(3, signal.SIGSTOP)) as first:
        first.until(lambda: psutil.Process(first.pid).status() == psutil.STATUS_STOPPED)
        before = files(tmp_path)
        code, _, err = run_cli(*arguments(tmp_path))
        assert code == 1 and "Another run is using" in err and files(tmp_path) == before
        first.signal(signal.SIGCONT)
        assert first.wait().code == 0
    assert outcome(tmp_path) == outcome(run)


def test_ranks_that_see_different_checkpoints_stop(finished, tmp_path):
    run, arguments = finished
    shutil.copytree(run, tmp_path / "0/run")
    (tmp_path / "1").mkdir()
    command = arguments("run", {"trainer.max_steps": 9})
    for rank in run_ranks(*command, prepare=lambda: os.chdir(tmp_path / os.environ["RANK"])):
        assert rank.code == 1 and "folder of rank 1 is not rank 0's" in rank.err


def test_signals_to_the_group_finish_the_step_and_save(models, tmp_path, unbroken):
    arguments = fit_arguments(models(), tmp_path, BUSY)
    for step, number in [(1, signal.SIGTERM), (3, signal.SIGUSR1), (4, signal.SIGINT)]:
        code, out, err = run_cli(*arguments, prepare=signal_in_step(step, number))
        assert (code, err) == (128 + number, "") and f"Stopped by {number.name} after step {step}" in out
    assert saved_steps(tmp_path) == [1, 3, 4]
    assert run_cli(*arguments).code == 0 and outcome(tmp_path) == unbroken[1]


def test_two_ranks_stop_together_whichever_gets_the_signal(models, tmp_path, unbroken):
    arguments = fit_arguments(models(), tmp_path, BUSY)
    for step, number, ranks in [(2, signal.SIGTERM, [1]), (3, signal.SIGUSR1, [0]), (4, signal.SIGTERM, [0, 1])]:
        send = signal_in_step(step, number, ranks)
        assert [(rank.code, rank.err) for rank in run_ranks(*arguments, prepare=send)] == [(128 + number, ""), (0, "")]
    # Here Lightning starts the second rank, in the same group, as in a terminal.
    code, out, err = run_cli(*arguments, "--trainer.devices=2", prepare=signal_in_step(5, signal.SIGINT))
    assert code == 130 and "Stopped by SIGINT after step 5" in out and "Traceback" not in err
    assert saved_steps(tmp_path) == [3, 4, 5]
    run_ranks(*arguments)
    assert outcome(tmp_path) == unbroken[2]


def test_a_second_ctrl_c_stops_at_once(models, tmp_path):
    def twice(module):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    code, _, err = run_cli(*fit_arguments(models(), tmp_path), prepare=during_step(4, twice))
    assert code and "Traceback" not in err and saved_steps(tmp_path) == [2]


@pytest.mark.parametrize(
    "moment, number, codes",
    [
        ("serve", signal.SIGUSR1, [128 + signal.SIGUSR1, 0]),
        # Loaders are made after the point where Lightning installs its handlers, and before the first step.
        ("train_dataloader", signal.SIGUSR1, [128 + signal.SIGUSR1, 0]),
        ("train_dataloader", signal.SIGTERM, [1, -signal.SIGTERM]),
    ],
)
def test_a_signal_during_start_up_neither_hangs_nor_harms(finished, tmp_path, moment, number, codes):
    def prepare():
        original = getattr(VLDataModule, moment)
        if os.environ["RANK"] == "1":
            setattr(VLDataModule, moment, lambda *args: (signal.raise_signal(number), original(*args))[1])

    run, arguments = finished
    copy = shutil.copytree(run, tmp_path / "run")
    results = run_ranks(*arguments(copy, {"trainer.max_steps": 9}), prepare=prepare, timeout=120)
    assert [rank.code for rank in results] == codes
    assert saved_steps(copy) == [2, 4, 6] and outcome(copy) == outcome(run)


def test_a_killed_loader_worker_gives_a_plain_error(models, tmp_path):
    def kill_a_worker(module):
        module.data.train_loader._loader._iterator._workers[0].kill()
        time.sleep(1)  # the error interrupts this, or comes with the next batch

    arguments = fit_arguments(models(), tmp_path, {"data.num_workers": 1})
    code, _, err = run_cli(*arguments, prepare=during_step(3, kill_a_worker))
    assert code == 1 and "Lower data.num_workers" in err and "Traceback" not in err and saved_steps(tmp_path) == [2]


def test_two_nodes_as_two_launchers(models, tmp_path, unbroken):
    arguments = fit_arguments(models(), tmp_path, BUSY | {"trainer.num_nodes": 2, "trainer.devices": 1})
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with (
        Command(*arguments, env=meeting | {"NODE_RANK": 0}) as first,
        Command(*arguments, env=meeting | {"NODE_RANK": 1}) as second,
    ):
        assert second.wait() == (0, "", "") and first.wait().code == 0
    assert len(history(tmp_path)) == 6 and outcome(tmp_path) == unbroken[2]


def test_the_fault_script(capsys):
    spec = importlib.util.spec_from_file_location("faults", Path(__file__).parents[2] / "scripts/faults.py")
    spec.loader.exec_module(faults := importlib.util.module_from_spec(spec))
    faults.main(["--kills=2", "--requeues=0"])
    out = capsys.readouterr().out
    assert out.count("the same result") == 2 and "in a save" in out

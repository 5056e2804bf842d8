"""Reading the allocation, and a real SLURM on loopback."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from commands import run_cli
from runs import history
from short_runs import fit_arguments, saved_steps, signal_in_step

from vl_lightning import UserError
from vl_lightning.training.slurm import allocation, requeue, task_folder

SCRIPTS = Path(__file__).parents[2] / "scripts/slurm"
TWO_BY_FOUR = {"NTASKS": 8, "NNODES": 2, "NTASKS_PER_NODE": 4, "STEP_ID": 0, "JOB_NAME": "run"}


@pytest.fixture
def job(monkeypatch):
    def enter(**changes):
        for name, value in (TWO_BY_FOUR | changes).items():
            monkeypatch.delenv(f"SLURM_{name}", raising=False)
            if value is not None:
                monkeypatch.setenv(f"SLURM_{name}", str(value))

    return enter


@pytest.mark.parametrize(
    "changes, given, expected",
    [
        ({}, ("auto", -1, 4), (4, 2)),
        ({}, ([0, 1, 2, 3], 2, 8), (4, 2)),
        ({}, ("4", -1, 0), (4, 2)),
        ({"NTASKS": 1, "NNODES": 1, "NTASKS_PER_NODE": None, "STEP_ID": None}, ("auto", -1, 1), (1, 1)),
        ({"JOB_NAME": "interactive", "STEP_ID": None}, (2, -1, 2), None),
        ({"JOB_NAME": "zsh", "JOB_ID": 1, "STEP_ID": 4294967290}, (2, -1, 2), None),
        ({"JOB_NAME": "zsh", "NTASKS": 1, "PTY_PORT": 1}, (2, -1, 2), None),
        ({"JOB_NAME": "interactive"}, ("auto", -1, 4), (4, 2)),
        ({"NTASKS_PER_NODE": None, "STEP_TASKS_PER_NODE": "4(x2)"}, ("auto", -1, 4), (4, 2)),
        ({"NTASKS": None}, (2, -1, 2), None),
    ],
)
def test_devices_and_nodes_come_from_the_allocation(job, changes, given, expected):
    job(**changes)
    assert allocation(*given) == expected


@pytest.mark.parametrize(
    "changes, given, line",
    [
        ({"STEP_ID": None}, ("auto", -1, 4), "Put `srun` before"),
        ({}, ("auto", 3, 4), "#SBATCH --nodes=3"),
        ({}, (2, -1, 4), "#SBATCH --ntasks-per-node=2"),
        ({}, ("0,1,", -1, 4), "#SBATCH --ntasks-per-node=2"),
        ({"NTASKS_PER_NODE": None}, ("auto", -1, 4), "#SBATCH --ntasks-per-node=N"),
        ({"NTASKS_PER_NODE": None, "NTASKS": 2}, ("auto", -1, 1), "#SBATCH --ntasks-per-node=N"),
        ({"STEP_TASKS_PER_NODE": "5,3"}, ("auto", -1, 4), "#SBATCH --ntasks-per-node=N"),
        ({"NTASKS": 7}, ("auto", -1, 4), "#SBATCH --ntasks-per-node=N"),
        ({}, ("auto", -1, 8), "#SBATCH --gpus-per-node"),
        ({}, (4, -1, 1), "do not use --gpus-per-task"),
    ],
)
def test_a_mismatch_names_the_line_to_fix(job, changes, given, line):
    job(**changes)
    with pytest.raises(UserError, match=line):
        allocation(*given)


def test_a_mismatch_ends_the_command_before_the_rendezvous(job, models, tmp_path):
    job()
    code, _, err = run_cli(*fit_arguments(models(), tmp_path / "run", {"trainer.devices": 2}))
    assert code == 1 and "#SBATCH --ntasks-per-node=2" in err and len(err.splitlines()) == 1
    assert not (tmp_path / "run").exists()


def test_a_requeue_that_fails_comes_after_the_save(models, tmp_path):
    env = {"SLURM_JOB_ID": 9, "SLURM_ARRAY_JOB_ID": 7, "SLURM_ARRAY_TASK_ID": 2, "PATH": tmp_path}  # with no scontrol
    code, _, err = run_cli(*fit_arguments(models(), tmp_path), env=env, prepare=signal_in_step(1, signal.SIGUSR1))
    assert code == 1 and "`scontrol requeue 7_2` failed" in err and saved_steps(tmp_path / "task-2") == [1]


def stand_in(folder, name):
    """A program on the PATH that prints its arguments into a file."""
    (folder / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" >>{folder}/{name}.log\n')
    (folder / name).chmod(0o755)
    return folder / f"{name}.log"


def test_a_job_that_gets_nowhere_is_not_requeued_without_end(job, tmp_path, monkeypatch):
    calls = stand_in(tmp_path, "scontrol")
    monkeypatch.setenv("PATH", str(tmp_path))
    job(JOB_ID=5)
    for step in (0, 0, 4, 9, 9):
        assert requeue(tmp_path, step) == "Requeued job 5."
    with pytest.raises(UserError, match="Job 5 is not requeued: its last 2 starts saved no progress"):
        requeue(tmp_path, 9)
    assert calls.read_text().count("requeue") == 5
    job(JOB_ID=6)
    assert requeue(tmp_path, 9) == "Requeued job 6."


@pytest.mark.parametrize(
    "given, trains, expected",
    [
        ("sweep", True, "sweep/task-3"),
        ("v3", True, "v3/task-3"),
        ("sweep", False, "sweep"),
        ("trained", False, "trained/task-3"),
        ("sweep/task-1", True, "sweep/task-1"),
        ("sweep/seed_03", True, "sweep/seed_03"),
        ("sweep/3", True, "sweep/3"),
    ],
)
def test_an_arrays_task_has_a_folder_of_its_own(job, tmp_path, given, trains, expected):
    (tmp_path / "trained/task-3").mkdir(parents=True)
    assert task_folder(tmp_path / given, trains) == tmp_path / given
    job(ARRAY_TASK_ID=3)
    assert task_folder(tmp_path / given, trains) == tmp_path / expected


def test_the_sweep_script_passes_a_line_on_as_words(tmp_path):
    calls = stand_in(tmp_path, "srun")
    (tmp_path / "sweep.txt").write_bytes(b"# rates\r\n--a 1\r\n \r\n--b '$(date) *'  --c 2\r\n--d 'open")

    def task(number):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_ARRAY_TASK_ID": number, "SLURM_CPUS_PER_TASK": "1"}
        command = ["bash", SCRIPTS / "sweep.sbatch", "sweep.txt", "--config", "my run.yaml"]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    assert task("2").returncode == 0
    assert "unmatched" in task("3").stderr
    assert all("--array=1-3" in task(number).stderr for number in "04")
    assert calls.read_text().splitlines()[3:] == ["fit", "--config", "my run.yaml", "--b", "$(date) *", "--c", "2"]


@pytest.fixture
def cluster(tmp_path):
    """Runs local_cluster.sh, and gives its output."""
    if os.geteuid():
        pytest.skip("slurmd and its private network need root")
    if subprocess.run(["unshare", "--net", "--pid", "--mount-proc", "--fork", "true"], capture_output=True).returncode:
        pytest.skip("this container does not let root make namespaces")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "STARTED_BY": f"test {os.getpid()}"}

    def run(*arguments):
        command = [SCRIPTS / "local_cluster.sh", *arguments]
        result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert result.returncode == 0, result.stdout + result.stderr
        environments = [process.info["environ"] or {} for process in psutil.process_iter(["environ"])]
        assert not any(environment.get("STARTED_BY") == env["STARTED_BY"] for environment in environments)
        return result.stdout

    return run


@pytest.mark.release
def test_a_requeued_zero_3_job_ends_with_the_unbroken_weights(cluster):
    pytest.importorskip("deepspeed")
    assert "deepspeed_stage_3, 1 requeue(s), 32 steps: the same weights" in cluster()


@pytest.mark.release
def test_srun_inside_salloc_starts_the_ranks(cluster, models):
    fit = fit_arguments(models(), "run")
    out = cluster("--", "salloc", "--ntasks=2", "srun", "vl-lightning", *fit)
    assert out.count("on 2 x cpu") == 1 and "step 6/6" in out


@pytest.mark.release
def test_in_another_shell_than_bash_the_command_starts_its_own_ranks(cluster, models):
    fit = shlex.join(["vl-lightning", *fit_arguments(models(), "run", {"trainer.devices": 2})])
    out = cluster("--", "script", "-qec", shlex.join(["srun", "--pty", "dash", "-c", f"{fit}; exit"]), "/dev/null")
    assert out.count("on 2 x cpu") == 1 and "Wrote" in out


@pytest.mark.release
def test_a_sweep_trains_each_line_in_its_own_folder(cluster, models, tmp_path):
    lines = (SCRIPTS / "sweep.sbatch").read_text().splitlines()
    (tmp_path / "job.sbatch").write_text("\n".join(line for line in lines if "--gpus-per-node" not in line))
    (tmp_path / "sweep.txt").write_text("--model.optimizer.lr 0.5\n--model.optimizer.lr 0.25\n")
    _, *flags = fit_arguments(models(), "sweep", {"model.scheduler.name": "constant"})
    cluster("--", "sbatch", "--wait", "--array=1-2", "--cpus-per-task=1", "job.sbatch", "sweep.txt", *flags)
    assert [history(tmp_path / f"sweep/task-{task}")[-1]["lr/lora"] for task in (1, 2)] == [0.5, 0.25]

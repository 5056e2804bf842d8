"""Reading the allocation, and a real SLURM on loopback."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from commands import run_cli
from short_runs import fit_arguments, saved_steps, signal_in_step

from vl_lightning import UserError
from vl_lightning.training.slurm import allocation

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
        ({"JOB_NAME": "interactive"}, (2, -1, 2), None),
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
    assert code == 1 and "`scontrol requeue 7_2` failed" in err and saved_steps(tmp_path) == [1]


@pytest.mark.slow
def test_a_requeued_zero_3_job_ends_with_the_unbroken_weights():
    if os.geteuid():
        pytest.skip("slurmd and its private network need root")
    if subprocess.run(["unshare", "--net", "--pid", "--mount-proc", "--fork", "true"], capture_output=True).returncode:
        pytest.skip("this container does not let root make namespaces")
    pytest.importorskip("deepspeed")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "STARTED_BY": f"test {os.getpid()}"}
    result = subprocess.run([SCRIPTS / "local_cluster.sh"], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "deepspeed_stage_3, 1 requeue(s), 32 steps: the same weights" in result.stdout
    environments = [process.info["environ"] or {} for process in psutil.process_iter(["environ"])]
    assert not any(own.get("STARTED_BY") == env["STARTED_BY"] for own in environments)

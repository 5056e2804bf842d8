"""Reads the SLURM allocation, gives an array's tasks their folders, and puts a job back in the queue."""

import os
import re
import signal
import subprocess
from pathlib import Path

from vl_lightning.errors import UserError, require
from vl_lightning.files import read_json
from vl_lightning.record import Record

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script and salloc's shell, which srun did not start
_SHELL_NAMES = ("bash", "interactive")
_REQUEUES_IN_ONE_PLACE = 2
_REQUEUES = ".vl_lightning.requeues.json"


def allocation(devices: object, num_nodes: int, visible_gpus: int) -> tuple[int, int] | None:
    """(devices on each node, nodes), or None if SLURM does not launch the ranks. `num_nodes` is -1 if not set.

    A mismatch would otherwise hang in the rendezvous until it times out.
    """
    env = os.environ
    if "SLURM_NTASKS" not in env or "TORCHELASTIC_RUN_ID" in env or _is_interactive():
        return None
    tasks = int(env["SLURM_NTASKS"])
    nodes = int(env.get("SLURM_NNODES", 1))
    require(
        tasks == 1 or _is_in_a_step(),
        f"The job has {tasks} tasks, but only this one was started. Put `srun` before `vl-lightning`.",
    )
    require(
        num_nodes in (-1, nodes),
        f"trainer.num_nodes is {num_nodes}, but the job has {nodes}. Remove it, or use `#SBATCH --nodes={num_nodes}`.",
    )
    per_node = _tasks_on_each_node() or int(tasks == 1)
    require(
        tasks == per_node * nodes,
        f"The job's {tasks} task(s) on {nodes} node(s) must be given as `#SBATCH --ntasks-per-node=N`. "
        "Remove --ntasks from sbatch and srun.",
    )
    wanted = device_count(devices)
    require(
        wanted in (None, per_node),
        f"trainer.devices asks for {wanted} on each node, but the job has {per_node} task(s) on each. "
        f"Remove it, or use `#SBATCH --ntasks-per-node={wanted}`.",
    )
    require(
        visible_gpus in (0, per_node) or wanted and visible_gpus > per_node,
        f"Each node has {per_node} task(s), and each task sees {visible_gpus} GPU(s). Give `#SBATCH "
        "--ntasks-per-node` and `#SBATCH --gpus-per-node` the same number, and do not use --gpus-per-task.",
    )
    return per_node, nodes


def tell_lightning(allocated: tuple[int, int] | None) -> None:
    """Lightning goes by the job's name, which is "interactive" for all of salloc's steps and any shell's for --pty."""
    env = os.environ
    if allocated:
        env["SLURM_NTASKS_PER_NODE"] = str(allocated[0])
        if env.get("SLURM_JOB_NAME") in _SHELL_NAMES:
            env["SLURM_JOB_NAME"] = "vl-lightning"
    elif "SLURM_NTASKS" in env:
        env["SLURM_JOB_NAME"] = "interactive"


def _is_in_a_step() -> bool:
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def _is_interactive() -> bool:
    """Whether this command was started once, by hand, whatever the number of the job's tasks."""
    env = os.environ
    has_pty = "SLURM_PTY_PORT" in env
    if env["SLURM_NTASKS"] == "1" or not _is_in_a_step():
        is_batch = "SLURM_JOB_ID" not in env or env.get("ENVIRONMENT") == "BATCH"
        return has_pty or not is_batch or env.get("SLURM_JOB_NAME") in _SHELL_NAMES
    is_the_task = env.get("SLURM_TASK_PID") == str(os.getpid())
    return has_pty and not is_the_task and _has_terminal()  # an srun typed into that shell inherits the variable


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _tasks_on_each_node() -> int:
    """0 if unknown or uneven. A step's figure reads 4 or 4(x2), and 4,3 if uneven."""
    env = os.environ
    text = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_NTASKS_PER_NODE", "")
    even = re.fullmatch(r"(\d+)(\(x\d+\))?", text)
    return int(even[1]) if even else 0


def device_count(devices: object) -> int | None:
    if isinstance(devices, list):
        return len(devices)
    text = str(devices)
    if "," in text:
        return len([item for item in text.split(",") if item.strip()])
    return int(text) if text.isdigit() else None


def task_folder(root: Path, trains: bool) -> Path:
    """In a job array, task 3 trains in root/task-3. Other commands use that folder if it is there."""
    task = os.environ.get("SLURM_ARRAY_TASK_ID", "")
    if not task.isdecimal() or re.fullmatch(rf"task-\d+|(.*[-_])?0*{task}", root.name):
        return root
    folder = root / f"task-{task}"
    return folder if trains or folder.is_dir() else root


def requeue(folder: Path, progress: int) -> str:
    """`progress` counts the steps or rows that are saved in `folder`. Returns what happened, for the log."""
    env = os.environ
    job = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in env:
        job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    _require_progress(folder / _REQUEUES, job, progress)
    # SLURM answers with SIGTERM to the whole job, which must not end scontrol before it has reported.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.SubprocessError) as error:
        reason = (getattr(error, "stderr", None) or str(error)).strip()
        raise UserError(f"`scontrol requeue {job}` failed ({reason}). Submit the job again to resume.") from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return f"Requeued job {job}."


def _require_progress(path: Path, job: str, progress: int) -> None:
    """One start that gets nowhere may be bad luck, such as an early preemption."""
    place = {"job": job, "progress": progress}
    record = Record(path.parent)
    last = read_json(path) if record.owns(path) else {}
    requeues = last["requeues"] + 1 if last.get("place") == place else 1
    if requeues > _REQUEUES_IN_ONE_PLACE:
        record.remove(path)
        raise UserError(
            f"Job {job} is not requeued: its last {_REQUEUES_IN_ONE_PLACE} starts saved no progress before SIGUSR1 "
            "came. Raise `#SBATCH --time`, or lower the seconds in `#SBATCH --signal`, and submit it again to resume."
        )
    record.write_json(path, {"place": place, "requeues": requeues})

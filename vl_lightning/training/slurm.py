"""Reads the SLURM allocation, and puts a job back in the queue."""

import os
import signal
import subprocess

from vl_lightning.errors import require


def allocation(devices: object, num_nodes: int, visible_gpus: int) -> tuple[int, int] | None:
    """(devices on each node, nodes), or None if SLURM does not launch the ranks. `num_nodes` is -1 if not set.

    A mismatch would otherwise hang in the rendezvous until it times out.
    """
    env = os.environ
    is_shell = env.get("SLURM_JOB_NAME") in ("bash", "interactive")  # as Lightning tells them apart
    if "SLURM_NTASKS" not in env or is_shell or "TORCHELASTIC_RUN_ID" in env:
        return None
    tasks, nodes = int(env["SLURM_NTASKS"]), int(env.get("SLURM_NNODES", 1))
    require(
        tasks == 1 or "SLURM_STEP_ID" in env,
        f"The job has {tasks} tasks, but only this one was started. Put `srun` before `vl-lightning`.",
    )
    require(
        num_nodes in (-1, nodes),
        f"trainer.num_nodes is {num_nodes}, but the job has {nodes}. Remove it, or use `#SBATCH --nodes={num_nodes}`.",
    )
    per_node, wanted = int(env.get("SLURM_NTASKS_PER_NODE", 1)), device_count(devices)
    require(
        tasks == per_node * nodes and (tasks == 1 or "SLURM_NTASKS_PER_NODE" in env),
        f"The job's {tasks} task(s) on {nodes} node(s) must be given as `#SBATCH --ntasks-per-node=N`. "
        "Remove --ntasks from sbatch and srun.",
    )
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


def device_count(devices: object) -> int | None:
    if isinstance(devices, list):
        return len(devices)
    text = str(devices)
    if "," in text:
        return len([item for item in text.split(",") if item.strip()])
    return int(text) if text.isdigit() else None


def requeue() -> str:
    """Returns what happened, for the log."""
    env = os.environ
    job = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in env:
        job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    # SLURM answers with SIGTERM to the whole job, which must not end scontrol before it has reported.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.SubprocessError) as error:
        reason = (getattr(error, "stderr", None) or str(error)).strip()
        raise OSError(f"`scontrol requeue {job}` failed ({reason}). Submit the job again to resume.") from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return f"Requeued job {job}."

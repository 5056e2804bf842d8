"""Kills runs at random moments and requeues a SLURM job, and checks that each ends as an unbroken run does.

python scripts/faults.py [--kills 20] [--requeues 10] [--seed 0] [--objective SFT]

It needs the `dev` extra, and root for the requeues.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).resolve().parent
sys.path.insert(0, str(SCRIPTS.parent / "tests/support"))
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

from chats import mixed_rows, write_rows  # noqa: E402
from commands import Command, start_ranks  # noqa: E402
from post_training import pairs_of  # noqa: E402
from short_runs import fit_arguments, outcome, saved_steps  # noqa: E402

from vl_lightning.families.qwen.small import make_model  # noqa: E402

STEPS = 12
SETTINGS = {
    "trainer.max_steps": STEPS,
    "trainer.accumulate_grad_batches": 2,
    "data.num_workers": 1,
    "checkpoint.every_n_steps": 1,
    "checkpoint.keep": 1,
}
OBJECTIVES = {
    "SFT": {},
    "DPO": {},
    "GRPO": {"rewards": ["post_training.vowels"], "generations": 4, "max_new_tokens": 4, "beta": 0.1, "updates": 2},
}
Arguments = Callable[[Path], list[str]]
"""The command line for a run's folder."""


def arguments_for(objective: str, folder: Path) -> Arguments:
    base, settings = make_model(folder / "base", width=32), dict[str, Any](SETTINGS)
    if objective != "SFT":
        rows = mixed_rows(folder / "media")
        settings["data.train"] = write_rows(folder / "rows.jsonl", pairs_of(rows) if objective == "DPO" else rows)
        settings["model.objective"] = {"class_path": objective, "init_args": OBJECTIVES[objective]}
    return partial(fit_arguments, base, changes=settings)


def start(stack: ExitStack, fit: Arguments, run: Path, ranks: int) -> list[Any]:
    arguments = fit(run)
    commands = start_ranks(*arguments, devices=ranks) if ranks > 1 else [Command(*arguments)]
    return [stack.enter_context(command) for command in commands]


def finish(fit: Arguments, run: Path, ranks: int) -> float:
    """Returns the seconds that it took."""
    started = time.monotonic()
    with ExitStack() as stack:
        for command in start(stack, fit, run, ranks):
            result = command.wait()
            if result.code or "damaged" in result.out:
                sys.exit(f"error: a run went wrong:\n{result.out}{result.err}")
    return time.monotonic() - started


def kill(fit: Arguments, run: Path, ranks: int, seconds: float, in_save_of: int | None) -> str | None:
    """Kills all processes `seconds` after the start, or after that step's save began. Says what the kill hit."""
    with ExitStack() as stack:
        commands = start(stack, fit, run, ranks)
        if in_save_of:
            draft = run / f"checkpoints/.step-{in_save_of:06d}.draft"
            commands[0].until(lambda: draft.exists() or max(saved_steps(run), default=0) >= in_save_of)
        time.sleep(seconds)
        for command in commands:
            command.signal(signal.SIGKILL)
        if commands[0].wait().code != -signal.SIGKILL:
            return None
    if any(run.glob("checkpoints/.step-*")):
        return "in a save"
    if STEPS in saved_steps(run):
        return "after the last save"
    return "between saves" if saved_steps(run) else "before the first save"


def kill_runs(folder: Path, count: int, seed: int, objective: str = "SFT") -> Counter[str]:
    """Every other kill aims at a save, and two in eight are of two DDP ranks."""
    chance, fit = random.Random(seed), arguments_for(objective, folder)
    seconds: dict[int, float] = {}
    hits: Counter[str] = Counter()
    while (number := hits.total()) < count:
        ranks, run = 2 if number % 8 >= 6 else 1, Path(tempfile.mkdtemp(dir=folder))
        unbroken = folder / f"unbroken-{ranks}"
        if ranks not in seconds:
            seconds[ranks] = finish(fit, unbroken, ranks)
        in_save_of = None if number % 2 else chance.randint(1, STEPS)
        hit = kill(fit, run, ranks, chance.uniform(0, 0.004 if in_save_of else seconds[ranks]), in_save_of)
        if hit is None or not number and hit != "in a save":
            continue  # the run ended first, or the one kill that must land in a save has missed
        left = saved_steps(run)
        finish(fit, run, ranks)
        if outcome(run) != outcome(unbroken):
            sys.exit(f"error: after kill {number + 1} ({hit}), the run differs from the unbroken one.")
        hits[hit] += 1
        print(f"Kill {number + 1}: {ranks} rank(s), {hit}, leaving steps {left}: the same result.", flush=True)
    return hits


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20, help="runs to kill, once each")
    parser.add_argument("--requeues", type=int, default=10, help="times to requeue one ZeRO-3 job")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--objective", choices=OBJECTIVES, default="SFT", help="of the runs that are killed")
    options = parser.parse_args(arguments)
    if options.kills:
        with tempfile.TemporaryDirectory() as folder:
            hits = kill_runs(Path(folder), options.kills, options.seed, options.objective)
        print(f"{hits.total()} kills: " + ", ".join(f"{count} {hit}" for hit, count in hits.most_common()), flush=True)
    if options.requeues:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        command = [str(SCRIPTS / "slurm/local_cluster.sh"), str(options.requeues)]
        sys.exit(subprocess.run(command, env=os.environ | {"PATH": path}).returncode)


if __name__ == "__main__":
    main()

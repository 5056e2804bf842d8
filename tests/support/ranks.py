"""Runs a function on real CPU ranks, which talk over gloo on loopback."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing import connection, forkserver
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

_CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}


def on_ranks(count, function, *args, timeout=300, **kwargs):
    """Each rank's result of a module-level `function`. A Trainer made in it with `devices=count` joins these ranks."""
    context = multiprocessing.get_context("forkserver")
    # Unlike pytest's process, the server that ranks fork from has no threads and no CUDA state.
    context.set_forkserver_preload(["rank_imports"])
    with patch.dict(os.environ, _CPU_ONLY, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    with tempfile.TemporaryDirectory() as name:
        folder, call = Path(name), pickle.dumps((function, args, kwargs))
        ranks = [
            context.Process(target=_rank, args=(rank, count, folder, os.environ | _CPU_ONLY, timeout, call))
            for rank in range(count)
        ]
        try:
            for process in ranks:
                process.start()
            deadline = time.monotonic() + timeout + 5
            while time.monotonic() < deadline and not any(process.exitcode for process in ranks):
                if not (alive := [process.sentinel for process in ranks if process.is_alive()]):
                    break
                connection.wait(alive, timeout=1)
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
        if any(process.exitcode for process in ranks):
            logs = [f"rank {rank}, exit {process.exitcode}:\n" for rank, process in enumerate(ranks)]
            raise AssertionError("\n".join(title + _tail(folder / f"{rank}.log") for rank, title in enumerate(logs)))
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(count)]


def _tail(log):
    return log.read_text(errors="replace")[-8000:] if log.exists() else ""


def _rank(rank, count, folder, environment, timeout, call):
    gc.freeze()  # DeepSpeed collects often, which would copy every page that the fork shares
    if hasattr(os, "SCHED_BATCH"):  # otherwise gloo's thread preempts the holder of a lock, and spins on it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    log = (folder / f"{rank}.log").open("w")
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    faulthandler.enable(log)
    faulthandler.dump_traceback_later(timeout, file=log, exit=True)  # shows where a rank hangs
    os.environ.clear()
    os.environ.update(environment, MASTER_ADDR="127.0.0.1", MASTER_PORT="0", WORLD_SIZE=str(count))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    warnings.simplefilter("ignore", FutureWarning)
    status = 1
    try:
        # They meet in a file, so test workers cannot race for a port.
        dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=count)
        function, args, kwargs = pickle.loads(call)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args, **kwargs)))
        dist.barrier()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)

"""Runs `vl-lightning` in a fork of this process: no time goes on imports, and no global state leaks back."""

import contextlib
import gc
import importlib.util
import logging
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from typing import NamedTuple

import psutil
import torch.utils.tensorboard  # noqa: F401 (imported once, for all children)
from lightning.fabric.utilities.rank_zero import _get_rank, rank_zero_only

import vl_lightning.cli.training  # noqa: F401 (imported once, for all children)
from vl_lightning.cli import main
from vl_lightning.tuning.loading import import_bitsandbytes_offline

import_bitsandbytes_offline()


class Result(NamedTuple):
    code: int
    """Negative if a signal killed the command."""
    out: str
    err: str


class Command:
    """A command in the background, leading a process group of its own. `prepare` is called in the child first."""

    def __init__(self, *args, cwd=None, env=None, prepare=None):
        self._files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115 (closed by `wait`)
        self._code = None
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if self.pid == 0:
            code = 1
            try:
                code = _child([str(item) for item in args], cwd, env or {}, prepare, self._files)
            finally:
                os._exit(code)
        with contextlib.suppress(OSError):  # on both sides, so that the group exists whichever runs first
            os.setpgid(self.pid, self.pid)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if not self._files[0].closed:
            self.signal(signal.SIGKILL)
            self.wait()

    @property
    def output(self):
        """Stdout and stderr so far."""
        return [os.pread(file.fileno(), 1 << 24, 0).decode(errors="replace") for file in self._files]

    @property
    def running(self):
        if self._code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._code = os.waitstatus_to_exitcode(status) if pid else None
        return self._code is None

    def children(self):
        return psutil.Process(self.pid).children(recursive=True)

    def signal(self, number, group=True):
        """To the whole group, as a terminal or SLURM sends it, or to the first process alone."""
        with contextlib.suppress(ProcessLookupError):
            (os.killpg if group else os.kill)(self.pid, number)

    def until(self, condition, timeout=300):
        """Waits for a function to give true, or for a text in stdout."""
        holds = condition if callable(condition) else lambda: condition in self.output[0]
        deadline = time.monotonic() + timeout
        while not holds():
            assert self.running or holds(), f"The command ended first:\n{''.join(self.output)}"
            assert time.monotonic() < deadline, f"Waited in vain:\n{''.join(self.output)}"
            time.sleep(0.002)
        return self

    def wait(self, timeout=300):
        """Also ends whatever the command leaves behind."""
        try:
            self.until(lambda: not self.running, timeout)
            return Result(self._code, *self.output)
        finally:
            self.signal(signal.SIGKILL)
            if self._code is None:
                os.waitpid(self.pid, 0)
            for file in self._files:
                file.close()


def run_cli(*args, cwd=None, env=None, prepare=None, timeout=300):
    """A value of None in `env` removes the variable."""
    return Command(*args, cwd=cwd, env=env, prepare=prepare).wait(timeout)


def start_ranks(*args, devices=2, nodes=1, env=None, **options):
    """One command for each rank, as an outside launcher starts them. Quicker than Lightning's fresh interpreters."""
    args = (*args, "--trainer.devices", devices, "--trainer.num_nodes", nodes)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": devices * nodes} | (env or {})
    places = [{"NODE_RANK": n // devices, "LOCAL_RANK": n % devices, "RANK": n} for n in range(devices * nodes)]
    return [Command(*args, env=shared | place, **options) for place in places]


def run_ranks(*args, timeout=300, **options):
    """Each rank's result."""
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(rank) for rank in start_ranks(*args, **options)]
        return [rank.wait(timeout) for rank in ranks]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _child(args, cwd, env, prepare, files):
    gc.freeze()  # the parent's objects are not the child's to scan or finalize
    os.setpgid(0, 0)
    for descriptor, file in enumerate(files, 1):
        os.dup2(file.fileno(), descriptor)
    streams = sys.stdout, sys.stderr  # noqa: F841 (kept, as collecting them could close the descriptors)
    sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
    logging.root.handlers.clear()
    warnings.resetwarnings()
    for category in (DeprecationWarning, PendingDeprecationWarning, ResourceWarning):
        warnings.simplefilter("ignore", category)
    warnings._showwarnmsg_impl = lambda note: sys.stderr.write(warnings._formatwarnmsg(note))  # pytest records them
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in [*env, "PL_GLOBAL_SEED", "PL_SEED_WORKERS"]:
        os.environ.pop(name, None)
    os.environ.update({name: str(value) for name, value in env.items() if value is not None})
    rank_zero_only.rank = _get_rank() or 0
    # Lightning starts further ranks from these two.
    sys.argv, sys.modules["__main__"].__spec__ = ["vl-lightning", *args], importlib.util.find_spec("vl_lightning")
    try:
        os.chdir(cwd or ".")
        if prepare:
            prepare()
        main()
        return 0
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        return 1 if isinstance(stop.code, str) else stop.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()

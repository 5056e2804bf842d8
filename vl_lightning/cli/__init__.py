"""The `vl-lightning` command. This module imports nothing heavy, so that `--help` answers at once."""

import atexit
import gc
import os
import re
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from vl_lightning import __version__, signals
from vl_lightning.errors import UserError, did_you_mean

_COMMANDS = {
    "fit": ("training", "Train. The same command in the same folder resumes."),
    "continue": ("training", "Train on from a run's result in a new folder, as on more data."),
    "validate": ("training", "Score the model on data.val."),
    "test": ("training", "Score the model on data.test."),
    "predict": ("training", "Answer the rows of data.predict, into predictions.jsonl. The same command resumes."),
    "check": ("data", "Find every problem in the data, without the model's weights."),
    "preset": ("data", "Write a source as pre-tokenized safetensors."),
    "export": ("outputs", "Turn an adapter or checkpoint into a folder to serve; --merge gives a whole model."),
    "report": ("outputs", "Write report.html for a live or finished run, or a comparison of several."),
    "ask": ("outputs", "Ask about an image or video: your question, or the run's own prompt."),
    "recipes": ("recipes", "List the configs and job scripts that come with the package, or print one."),
    "selftest": ("selftest", "Check every fast path on this machine against stock transformers + PEFT."),
}
_USAGE = "\n".join(
    [
        "usage: vl-lightning COMMAND [--config FILE] [--KEY VALUE ...]\n\nFine-tune Qwen-VL.\n\ncommands:",
        *(f"  {name:<9} {text}" for name, (_, text) in _COMMANDS.items()),
        "\n`vl-lightning COMMAND --help` documents every key. Try: vl-lightning fit --config demo",
    ]
)


def main(arguments: Sequence[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else _USAGE)
        return
    if command in ("fit", "continue", "predict"):
        signals.defer(signal.SIGUSR1)  # by default it kills, and it may come while libraries load
    try:
        if command not in _COMMANDS:
            raise UserError(f"There is no command {command!r}.{did_you_mean(command, _COMMANDS)} See --help.")
        import_module("vl_lightning.cli.quiet").silence_libraries()
        _import_quickly(f"vl_lightning.cli.{_COMMANDS[command][0]}").run(command, rest)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        message = _plain_message(error)
        if message is None or os.environ.get("VL_LIGHTNING_TRACEBACK"):
            raise
        print(f"error: {message}", file=sys.stderr)
        sys.exit(1)


def _import_quickly(name: str) -> ModuleType:
    """The libraries make a million objects that live for good. Collecting among them costs seconds, now and later."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks


def _plain_message(error: BaseException) -> str | None:
    """None for a fault in the kit itself, which should show its traceback."""
    cause: BaseException | None = error
    while cause is not None:  # jsonargparse wraps what a constructor raises
        if isinstance(cause, UserError):
            return str(cause)
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, RuntimeError) and "DataLoader worker" in str(error):
        return (
            f"{str(error).splitlines()[0].strip()}\nThis is usually for lack of memory. "
            "Lower data.num_workers, and run the same command again to resume."
        )
    if isinstance(error, RuntimeError) and re.search("Connection (closed|reset) by peer", str(error)):
        return (
            "Another rank has ended. If it gave no error of its own, it was killed, as for lack of memory. "
            "Run the same command again to resume."
        )
    if isinstance(error, RuntimeError) and re.search(r"[Tt]imed out (waiting|after) \d+", str(error)):
        return (
            f"Another rank did not answer in time ({str(error).splitlines()[0].strip()}). Check that every node has "
            "started and can reach MASTER_ADDR. Run the same command again to resume."
        )
    if isinstance(error, OSError) and error.errno or type(error).__name__ == "MisconfigurationException":
        return str(error)
    return None

"""Keeps library messages that the user cannot act on out of a run's log."""

import logging
import os
import sys
import warnings
from functools import partial

_NOISE = (
    r".*The `srun` command is available",
    r".*LeafSpec",
    r".*smaller than the logging interval",
    r".*`training_step` returned `None`",
    r".*LightningCLI's args parameter",
    r".*Full backward hook is firing",
    r".*inputs will be cast from",
    r".*`tie_word_embeddings=True`",
    r".*`lr_scheduler.step\(\)`",
    r".*This DataLoader will create",
    r".*`torch.distributed.\w+` is deprecated",
    r".*It is recommended to use `self.log",
)


def silence_libraries() -> None:
    if os.environ.get("VL_LIGHTNING_TRACEBACK"):
        return
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    for message in _NOISE:
        warnings.filterwarnings("ignore", message=message)
    logging.disable(logging.INFO)
    # Its one message, that a rank has died and the others are being killed, would go unseen.
    launcher = logging.getLogger("lightning.fabric.strategies.launchers.subprocess_script")
    launcher.info = partial(print, "error:", file=sys.stderr, flush=True)  # type: ignore[method-assign]
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)


def silence_loading_bars() -> None:
    """Downloads keep their bars."""
    from transformers.utils import logging as transformers_logging

    transformers_logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))

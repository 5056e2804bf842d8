"""A run's folder: the one place that knows its files."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vl_lightning.console import say
from vl_lightning.errors import UserError

CONFIG_HEADER = "# vl_lightning config, format version 1\n"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = path = Path(path).expanduser()
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.csv"
        self.statistics = path / "data.json"
        self.skipped = path / "skipped.jsonl"
        self.gallery = path / "gallery.json"
        self.predictions = path / "predictions.jsonl"
        self.report = path / "report.html"
        self.checkpoints = path / "checkpoints"
        self.result = path / "adapter"
        self.merged_base = path / "base"
        self.demo = path / "demo"
        self.tensorboard = path / "tensorboard"
        self.scratch = path / ".result"
        self.logged_steps = path / ".logged.json"
        self.wandb_id = path / ".wandb-id"

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps a second run out, for as long as this process lives."""
        lock = FileLock(self.path / ".lock", blocking=False, fallback_to_soft=False, preserve_lock_file=True)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another run is using {self.path}. Stop it, or set another trainer.default_root_dir."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise UserError(
                    f"Cannot write to {self.path}: {error}. Set trainer.default_root_dir to another folder."
                ) from error
            say(f"The file system of {self.path} has no locks, so nothing keeps a second run out of it.")
        try:
            yield
        finally:
            lock.release()

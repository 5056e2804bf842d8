"""A run's folder: the one place that knows its files."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vl_lightning import locks
from vl_lightning.console import printable, say
from vl_lightning.errors import require
from vl_lightning.files import free_name, link_or_copy
from vl_lightning.record import RECORD, STATE, Record

DESCRIPTION = "vl_lightning.json"
STEP_FOLDER = re.compile(r"step-(\d+)")
_DEEPEST_WEIGHTS = 4  # lightning_logs/version_0/checkpoints/NAME
_holders: dict[Path, object] = {}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        path = Path(path).expanduser()
        self.path = path
        self.record = Record(path)
        self.config = path / "config.yaml"
        self.changes = path / "changes.jsonl"
        self.metrics = path / "metrics.csv"
        self.evaluations = path / "evaluations.jsonl"
        self.statistics = path / "data.json"
        self.skipped = path / "skipped.jsonl"
        self.gallery = path / "gallery.json"
        self.test_gallery = path / "test_gallery.json"
        self.samples = path / "samples.json"
        self.suspects = path / "suspects.jsonl"
        self.suspects_gallery = path / "suspects_gallery.json"
        self.predictions = path / "predictions.jsonl"
        self.test_predictions = path / "test_predictions.jsonl"
        self.val_predictions = path / "val_predictions.jsonl"
        self.report = path / "report.html"
        self.seen_rows = path / "seen_rows.safetensors"
        self.kept_rows = path / "kept_rows.json"
        self.checkpoints = path / "checkpoints"
        self.result = path / "adapter"
        self.start = path / "started_from"
        self.base = path / "base"
        self.served = path / "served"
        self.demo = path / "demo"
        self.tensorboard = path / "tensorboard"
        self.logged_steps = path / ".logged.json"
        self.wandb_id = path / ".wandb-id"

    @classmethod
    def around(cls, weights: Path) -> "RunFolder | None":
        """The run that a folder of weights lies in."""
        runs = map(cls, weights.absolute().parents[:_DEEPEST_WEIGHTS])
        return next((run for run in runs if run.is_in_use), None)

    @staticmethod
    def holds_weights(folder: Path) -> bool:
        """Of a run. A damaged checkpoint may lack one of these."""
        return any((folder / name).is_file() for name in (DESCRIPTION, STATE))

    @property
    def is_in_use(self) -> bool:
        """Whether a run has written here."""
        return any(path.is_file() and self.record.knows(path) for path in (self.metrics, self.statistics))

    def earlier_config(self, step: int) -> Path:
        """A free name for the config that held until this step."""
        path = self.path / f"config.until-step-{step}.yaml"
        return free_name(path, keeps_ending=True) if os.path.lexists(path) else path

    def checkpoint_folders(self) -> list[Path]:
        """Ours and those of Lightning's ModelCheckpoint, whole or damaged."""
        return sorted(path for path in self.checkpoints.glob("[!.]*") if RunFolder.holds_weights(path))

    def written_by(self, stage: str) -> list[Path]:
        """Apart from what the command line adds, and from predictions, which may go elsewhere."""
        scored = [self.skipped, self.evaluations, self.metrics]
        checkpoints = [path for path in self.checkpoints.glob("step-*") if STEP_FOLDER.fullmatch(path.name)]
        return {
            "fit": [*scored, *self._of_training(), self.result, *checkpoints],
            "validate": [*scored, self.gallery, self.val_predictions],
            "test": [*scored, self.test_gallery],
            "predict": [self.skipped, self.evaluations],
        }[stage]

    def claim(self, paths: Iterable[Path], reads: Iterable[Path] = ()) -> None:
        claim(paths, reads, "trainer.default_root_dir")

    def forget_training(self) -> None:
        """Before a new run, where an earlier one has left no weights."""
        for path in self._of_training():
            self.record.remove(path)

    def set_run_aside(self, reads: Iterable[Path]) -> Path:
        """Moves an earlier run into a run folder of its own. What the new run `reads` of it stays here too."""
        aside = RunFolder(free_name(self.path / "run"))
        aside.checkpoints.mkdir(parents=True)
        inputs = [path.resolve() for path in reads]
        # The result goes first: a kill must not leave it to be taken for that of the next run.
        for folder in (self.result, *self.checkpoint_folders(), self.start, self.base):
            target = aside.path / folder.relative_to(self.path)
            if not (RunFolder.holds_weights(folder) or (folder / RECORD).is_file()):
                continue
            if any(read.is_relative_to(folder.resolve()) for read in inputs):
                shutil.copytree(folder, target, copy_function=link_or_copy)
            else:
                shutil.move(folder, target)
        scored = [self.metrics, self.evaluations, self.test_gallery, self.test_predictions]
        configs = [self.config, *self.path.glob("config.until-step-*.yaml")]
        for path in (*self._of_training(), *scored, *configs):
            if path.is_file() and self.record.knows(path) and path.resolve() not in inputs:
                self.record.hand_over(path, aside.record)
        return aside.path

    def record_changes(self, step: int, changes: Mapping[str, tuple[Any, Any]]) -> None:
        for setting, (was, now) in changes.items():
            say(printable(f"Changed after step {step}: {setting} was {was}, and is {now}."))
            self.record.append_line(self.changes, {"after_step": step, "setting": setting, "was": was, "now": now})

    @contextmanager
    def exclusive(self, holder: object) -> Iterator[None]:
        """Keeps all other holders out. A command takes it for its Trainer, which then asks again."""
        key = self.path.resolve()
        if _holders.get(key) is holder:
            yield
            return
        with locks.exclusive(self.path):
            _holders[key] = holder
            try:
                yield
            finally:
                del _holders[key]

    def _of_training(self) -> list[Path]:
        pages = [self.report, self.gallery, self.samples, self.suspects, self.suspects_gallery]
        return [*pages, self.val_predictions, self.statistics, self.changes, self.seen_rows, self.kept_rows]


def claim(paths: Iterable[Path], reads: Iterable[Path], setting: str) -> None:
    """Refuses to go on if one of these is there, and is read by this run or was written by none."""
    inputs = [path.resolve() for path in reads]
    for path in filter(Path.exists, paths):
        require(
            not any(read.is_relative_to(path.resolve()) for read in inputs),
            f"This run would replace {path}, which it reads. Set another {setting}.",
        )
        if path.is_dir():
            is_known = RunFolder.holds_weights(path) or (path / RECORD).is_file() or not any(path.iterdir())
        else:
            is_known = not path.stat().st_size or Record(path.parent).knows(path)
        require(is_known, f"This run would replace {path}, which no run wrote. Move it, or set another {setting}.")


def changed_settings(old: Any, new: Any, prefix: str = "") -> dict[str, tuple[Any, Any]]:
    """(was, is) by dotted key. A key that only one side has belongs to another release, and is passed over."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return {} if old == new else {prefix: (old, new)}
    if prefix.count(".") and old.keys() != new.keys():  # such as a source's own keys
        return {prefix: (old, new)}
    changes: dict[str, tuple[Any, Any]] = {}
    for key in (key for key in new if key in old):
        changes |= changed_settings(old[key], new[key], f"{prefix}.{key}".lstrip("."))
    return changes

"""A run's folder: the one place that knows its files, and which of them a run wrote."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import Timeout

from vl_lightning.console import printable, say
from vl_lightning.errors import UserError, require
from vl_lightning.files import append_line, atomic_file, locked

CONFIG_HEADER = "# vl_lightning config, format version 1\n"
DESCRIPTION = "vl_lightning.json"
_PREDICTIONS = r'\{"row": \d+, "id": '
_GALLERY = r'\{\s*"step": \d+,\s*"total": '
# What may be in a result or a checkpoint, beside the small files that a merged model takes from its base.
_MODEL_FILE = re.compile(
    r"adapter_.*|(heads|module|optimizer|extras|model.*)\.safetensors.*|.*config\.json|tokenizer\..*|chat_template\..*"
    r"|(state|vl_lightning|vocab|added_tokens|special_tokens_map)\.json|merges\.txt|README\.md"
)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = path = Path(path).expanduser()
        self.config = path / "config.yaml"
        self.changes = path / "changes.jsonl"
        self.metrics = path / "metrics.csv"
        self.evaluations = path / "evaluations.jsonl"
        self.statistics = path / "data.json"
        self.skipped = path / "skipped.jsonl"
        self.gallery = path / "gallery.json"
        self.test_gallery = path / "test_gallery.json"
        self.samples = path / "samples.json"
        self.predictions = path / "predictions.jsonl"
        self.test_predictions = path / "test_predictions.jsonl"
        self.val_predictions = path / "val_predictions.jsonl"
        self.report = path / "report.html"
        self.checkpoints = path / "checkpoints"
        self.result = path / "adapter"
        self.merged_base = path / "base"
        self.demo = path / "demo"
        self.tensorboard = path / "tensorboard"
        self.scratch = path / ".result"
        self.logged_steps = path / ".logged.json"
        self.wandb_id = path / ".wandb-id"

    def written_by(self, stage: str) -> list[Path]:
        """Apart from what the command line adds, and from predictions, which may go elsewhere."""
        scored = [self.skipped, self.evaluations, self.metrics]
        checkpoints = [path for path in self.checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        of_a_fit = [
            self.report,
            self.gallery,
            self.val_predictions,
            self.samples,
            self.statistics,
            self.changes,
            self.result,
        ]
        return {
            "fit": [*scored, *of_a_fit, *checkpoints],
            "validate": [*scored, self.gallery, self.val_predictions],
            "test": [*scored, self.test_gallery],
            "predict": [self.skipped, self.evaluations],
        }[stage]

    def claim(self, paths: Iterable[Path], reads: Iterable[Path] = ()) -> None:
        """Refuses to go on if one of these is there, and is read by this run or was written by none."""
        inputs = [path.resolve() for path in reads]
        for path in filter(Path.exists, paths):
            setting = "trainer.default_root_dir" + " or --output" * self._is_for_predictions(path)
            require(
                not any(read.is_relative_to(path.resolve()) for read in inputs),
                f"This run would replace {path}, which it reads. Set another {setting}.",
            )
            require(
                self._is_ours(path),
                f"This run would replace {path}, which no run wrote. Move it, or set another {setting}.",
            )

    def _is_ours(self, path: Path) -> bool:
        """By how it begins, so that this holds for the folders of earlier releases too."""
        if path.is_dir():
            if path.parent == self.checkpoints:  # a damaged one may lack some
                return not any(path.iterdir()) or any((path / name).exists() for name in (DESCRIPTION, "state.json"))
            return path == self.result and (path / DESCRIPTION).is_file()
        with path.open(encoding="utf-8", errors="replace") as file:
            start = file.read(1 << 16)
        return not start or bool(re.match(self._beginnings().get(path, _PREDICTIONS), start))

    def _is_for_predictions(self, path: Path) -> bool:
        return path.is_file() and path not in (*self._beginnings(), self.val_predictions)

    def _beginnings(self) -> dict[Path, str]:
        return {
            self.config: "# vl_lightning config",
            self.changes: r'\{"after_step": ',
            self.metrics: r"step(\n|,.*train/tokens_per_s|,(val|test)/(loss|reward),\"?(val|test)/)",
            self.samples: r'\{\s*"first": \{\s*"step": ',
            self.evaluations: r'\{"split": "\w+", "weights": ',
            self.statistics: r'\{\s*"train": \{\s*"rows": \d+,\s*"tokens": ',
            self.skipped: r'\{"split": "\w+", "where": ',
            self.gallery: _GALLERY,
            self.test_gallery: _GALLERY,
            self.report: r'(?s)<!DOCTYPE html>.*<p class="muted">vl_lightning run report',
        }

    @staticmethod
    def added_to(model_folder: Path) -> list[Path]:
        """What someone else has put into a result or a checkpoint."""
        return [path for path in model_folder.glob("*") if not _MODEL_FILE.fullmatch(path.name)]

    def write_config(self, text: str, step: int) -> None:
        """One that differs is kept beside it."""
        if self.config.exists():
            if self.config.read_text(encoding="utf-8", errors="replace") == CONFIG_HEADER + text:
                return
            names = (f"config.until-step-{step}{f'-{number}' * (number > 1)}.yaml" for number in count(1))
            kept = next(self.path / name for name in names if not (self.path / name).exists())
            with atomic_file(kept) as draft:
                draft.write_bytes(self.config.read_bytes())
        with atomic_file(self.config) as draft:
            draft.write_text(CONFIG_HEADER + text, encoding="utf-8")

    def record_changes(self, step: int, changes: Mapping[str, tuple[Any, Any]]) -> None:
        for setting, (was, now) in changes.items():
            say(printable(f"Changed after step {step}: {setting} was {was}, and is {now}."))
            append_line(self.changes, {"after_step": step, "setting": setting, "was": was, "now": now})

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps a second run out, for as long as this process lives."""
        with ExitStack() as stack:
            try:
                is_alone = stack.enter_context(locked(self.path / ".lock", wait=False))
            except Timeout:
                message = f"Another run is using {self.path}. Stop it, or set another trainer.default_root_dir."
                raise UserError(message) from None
            except OSError as error:
                message = f"Cannot write to {self.path}: {error}. Set trainer.default_root_dir to another folder."
                raise UserError(message) from error
            if not is_alone:
                say(f"The file system of {self.path} has no locks, so nothing keeps a second run out of it.")
            yield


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

"""Reading a run's files. The run may be writing them now, or have died in the middle of a line."""

import csv
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from vl_lightning.errors import require
from vl_lightning.files import read_json
from vl_lightning.run_folder import DESCRIPTION, RunFolder

SHOWN_PER_KIND = 10

Curve = dict[int, float]
"""Values by step, in rising order of step."""


@dataclass
class SkippedKind:
    splits: Counter[str] = field(default_factory=Counter)
    examples: list[dict[str, Any]] = field(default_factory=list)


class RunRecords:
    """A missing file reads as empty. So does a broken one, which is listed in `unreadable`."""

    def __init__(self, folder: RunFolder, result: Path | None = None) -> None:
        """`result` is the folder of its weights, if that is not the adapter's."""
        path = folder.path
        self.path = path
        self.unreadable: list[str] = []
        self._looked_for: list[str] = []
        self.config: dict[str, Any] = self._read(folder.config, _config)
        self.curves: dict[str, Curve] = self._read(folder.metrics, _curves)
        self.data: dict[str, Any] = self._read(folder.statistics, read_json)
        self.skipped: dict[str, SkippedKind] = self._read(folder.skipped, _skipped)
        self.gallery: dict[str, Any] = self._read(folder.gallery, read_json)
        self.test_gallery: dict[str, Any] = self._read(folder.test_gallery, read_json)
        self.samples: dict[str, Any] = self._read(folder.samples, read_json)
        self.suspects: dict[str, Any] = self._read(folder.suspects_gallery, read_json)
        self.evaluations: list[Any] = self._read(folder.evaluations, json_lines).get("lines", [])
        self.changes: list[Any] = self._read(folder.changes, json_lines).get("lines", [])
        self._predictions = {"val": folder.val_predictions, "test": folder.test_predictions}
        self._scored_lines: dict[str, dict[object, dict[str, Any]]] = {}
        require(
            any((path / name).exists() for name in self._looked_for),
            f"{path} is not a run folder: it has none of {', '.join(self._looked_for)}. "
            "Give the folder that was the run's trainer.default_root_dir.",
        )
        self.description: dict[str, Any] = self._read((result or folder.result) / DESCRIPTION, read_json)
        """Of the run's result."""

    @property
    def lower_is_better(self) -> dict[str, bool]:
        match self.data:
            case {"val": {"lower_is_better": dict(declared)}}:
                return declared
        return {}

    def scored_lines(self, split: str) -> dict[object, dict[str, Any]]:
        """The predictions of its latest validation or test, by what tells that two runs were asked the same."""
        if split not in self._scored_lines:
            lines = self._read(self._predictions[split], json_lines).get("lines", [])
            self._scored_lines[split] = {
                (line["row"], str(line["id"]), str(line.get("references"))): line for line in lines if "scores" in line
            }
        return self._scored_lines[split]

    def _read(self, file: Path, reader: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
        self._looked_for.append(file.name)
        try:
            return reader(file) if file.exists() else {}
        except (OSError, ValueError, RecursionError, csv.Error, yaml.YAMLError):
            self.unreadable.append(file.name)
            return {}


def _config(path: Path) -> dict[str, Any]:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    # BaseLoader makes only strings, lists and dicts, whatever tags the file has.
    match yaml.load(text, yaml.BaseLoader):
        case {"model": {"name_or_path": str(model)}} as settings:
            return {"text": text, "model": model, "settings": settings}
    return {"text": text}


def _whole_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        # Without its newline, "1e-05" may have been cut to "1".
        yield from (line for line in file if line.endswith("\n"))


def json_lines(path: Path) -> dict[str, list[Any]]:
    return {"lines": [json.loads(line) for line in _whole_lines(path)]}


def _curves(path: Path) -> dict[str, Curve]:
    lines = csv.reader(_whole_lines(path))
    columns = next(lines, [])
    curves: dict[str, Curve] = {name: {} for name in columns}
    for cells in lines:
        try:
            values = {name: float(cell) for name, cell in zip(columns, cells, strict=True) if cell}
            step = int(values.pop("step"))
        except (ValueError, KeyError, OverflowError):
            continue
        for name, value in values.items():
            curves[name][step] = value
    return {name: dict(sorted(curve.items())) for name, curve in curves.items() if curve}


def _skipped(path: Path) -> dict[str, SkippedKind]:
    kinds: dict[str, SkippedKind] = defaultdict(SkippedKind)
    for line in _whole_lines(path):
        try:
            row = json.loads(line)
            split = str(row["split"])
            kind = kinds[str(row["kind"])]
        except (ValueError, KeyError, TypeError):
            continue
        kind.splits[split] += 1
        if len(kind.examples) < SHOWN_PER_KIND:
            kind.examples.append(row)
    return dict(sorted(kinds.items(), key=lambda item: -item[1].splits.total()))

"""Rows that are left out: counted, and listed in skipped.jsonl."""

import json
from dataclasses import asdict
from typing import Any

from vl_lightning.batching.summary import problem_list
from vl_lightning.console import say
from vl_lightning.datamodule import VLDataModule
from vl_lightning.errors import require
from vl_lightning.pack import Problem
from vl_lightning.training.output import Output


class Skips:
    def __init__(self, data: VLDataModule, stage: str, output: Output) -> None:
        self._data = data
        self._splits = data.splits(stage)
        self._output = output
        self._broken: dict[str, dict[int, Problem]] = {}

    def announce(self) -> None:
        """Lists the rows that the index found to be bad."""
        self._write()
        for split in self._splits:
            if count := len(self._data.dataset(split).problems):
                say(f"Skipping {count:,} bad row(s) of data.{split}; they are listed in {self._output.folder.skipped}.")

    def add(self, split: str, broken: dict[int, Problem]) -> None:
        """For rows that broke in mid-run. Every rank must get the same rows, so that all stop together."""
        known = self._broken.setdefault(split, {})
        new = [problem for number, problem in broken.items() if number not in known]
        if not new:
            return
        listed = problem_list(new, most=5)
        require(self._data.on_error == "skip", f"{listed}\nFix that and run again, or set data.on_error to skip.")
        known |= broken
        self._write()
        say(f"Skipping: {listed}")
        limit = min(self._data.max_skipped, max(2, len(self._data.dataset(split)) // 4))
        require(
            len(known) <= limit,
            f"{len(known)} rows of data.{split} broke in mid-run, and the limit is {limit} (data.max_skipped, or a "
            f"quarter of the rows). `vl-lightning check --deep` finds all such rows.",
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            split: [[number, asdict(item)] for number, item in rows.items()] for split, rows in self._broken.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._broken = {split: {number: Problem(**item) for number, item in rows} for split, rows in state.items()}

    def _write(self) -> None:
        """Keeps the lines of splits that other commands listed."""
        if not self._output.writes:
            return
        path = self._output.folder.skipped
        old = path.read_text(encoding="utf-8", errors="replace").splitlines(True) if path.is_file() else []
        ours = tuple(json.dumps({"split": split})[:-1] for split in self._splits)
        lines = [line for line in old if not line.startswith(ours)]
        for split in self._splits:
            problems = [*self._data.dataset(split).problems.values(), *self._broken.get(split, {}).values()]
            lines += [json.dumps({"split": split} | asdict(problem)) + "\n" for problem in problems]
        if lines != old:
            self._output.folder.record.write_text(path, "".join(lines))

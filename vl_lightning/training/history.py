"""metrics.csv, with one line for each step, and the trainer's other loggers."""

import csv
import io
from typing import Any

import xxhash
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from vl_lightning.errors import UserError
from vl_lightning.files import file_stamp, read_json
from vl_lightning.run_folder import RunFolder


def flush_loggers(trainer: Trainer) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else []:
        logger.save()
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.flush()


def has_training(folder: RunFolder) -> bool:
    if not folder.metrics.is_file():
        return False
    with folder.metrics.open("rb") as file:
        return b"epoch" in file.readline().strip().split(b",")


class History:
    """Use it on rank 0 only."""

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self.trainer = trainer
        self.path = folder.metrics
        self._folder = folder
        self._sent: dict[str, int] = {}
        self._columns: list[str] = []
        self._last: dict[str, Any] = {"step": -1}
        self._last_line = b""
        self._before_last = xxhash.xxh3_128()
        """Of the file up to its last line, so that the folder's record can follow it without reading it."""
        self._stamp: str | None = None

    def rewind(self, step: int) -> None:
        """Drops the lines after the step that a fit starts from: those steps will be taken again."""
        lines = self._read()
        self._sent = self._furthest_steps(lines, step)
        self._write({number: line for number, line in lines.items() if step and number <= step})

    @property
    def has_training(self) -> bool:
        return has_training(self._folder)

    def replace(self, step: int, prefix: str | tuple[str, ...], values: dict[str, Any]) -> None:
        """So that a line never mixes two evaluations."""
        lines = self._read()
        kept = {name: value for name, value in lines.get(step, {}).items() if not name.startswith(prefix)}
        self._write(lines | {step: kept | values})

    def log(self, step: int, values: dict[str, Any], to_loggers: bool) -> None:
        try:
            self._add(step, values)
        except OSError as error:
            raise UserError(f"Cannot write {self.path}: {error}. Free some space and resume.") from error
        unsent = {name: value for name, value in values.items() if step > self._sent.get(name, -1)}
        for logger in self.trainer.loggers if to_loggers else []:
            # TensorBoard drops its own later steps; other loggers would show them twice.
            if shown := values if isinstance(logger, TensorBoardLogger) else unsent:
                logger.log_metrics(shown, step)

    def _furthest_steps(self, lines: dict[int, dict[str, Any]], resumed_at: int) -> dict[str, int]:
        """For each metric, the last step that any attempt at this run has logged."""
        record = self._folder.logged_steps
        if not resumed_at or all(isinstance(logger, TensorBoardLogger) for logger in self.trainer.loggers):
            self._folder.record.remove(record)
            return {}
        steps = read_json(record) if self._folder.record.owns(record) else {}
        for step, line in lines.items():
            steps |= {name: max(step, steps.get(name, -1)) for name in line}
        self._folder.record.write_json(record, steps)  # the lines that tell this are about to be dropped
        return steps

    def _read(self) -> dict[int, dict[str, Any]]:
        text = self.path.read_text(encoding="utf-8", errors="replace") if self.path.is_file() else ""
        whole_lines = text[: text.rfind("\n") + 1].replace("\0", "")
        lines = [line for line in csv.DictReader(io.StringIO(whole_lines)) if (line.get("step") or "").isdigit()]
        return {int(line["step"]): {key: value for key, value in line.items() if key and value} for line in lines}

    def _write(self, lines: dict[int, dict[str, Any]]) -> None:
        self._columns = list(dict.fromkeys(["step", *(column for line in lines.values() for column in line)]))
        ordered = [lines[step] | {"step": step} for step in sorted(lines)]
        *earlier, self._last_line = [self._line(self._columns), *map(self._cells, ordered)]
        self._last = ordered[-1] if ordered else {"step": -1}
        self._before_last = xxhash.xxh3_128(b"".join(earlier))
        with self._folder.record.writing(self.path) as draft:
            draft.write_bytes(b"".join([*earlier, self._last_line]))
        self._stamp = file_stamp(self.path)

    def _add(self, step: int, values: dict[str, Any]) -> None:
        is_as_left = file_stamp(self.path) == self._stamp
        if step < self._last["step"] or not set(values) <= set(self._columns) or not is_as_left:
            lines = self._read()
            self._write(lines | {step: lines.get(step, {"step": step}) | values})
            return
        before = self._digest()
        replaced = len(self._last_line)
        if step > self._last["step"]:
            self._before_last.update(self._last_line)
            self._last = {"step": step}
            replaced = 0
        self._last |= values
        self._last_line = self._cells(self._last)
        self._folder.record.expect(self.path, before, self._digest())
        with self.path.open("r+b") as file:
            file.seek(-replaced, io.SEEK_END)
            file.write(self._last_line)
            file.truncate()
        self._stamp = file_stamp(self.path)

    def _digest(self) -> str:
        hasher = self._before_last.copy()
        hasher.update(self._last_line)
        return hasher.hexdigest()

    def _cells(self, values: dict[str, Any]) -> bytes:
        return self._line([values.get(column, "") for column in self._columns])

    @staticmethod
    def _line(cells: list[Any]) -> bytes:
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(cells)
        return line.getvalue().encode()

"""metrics.csv, with one line for each step, and the trainer's other loggers."""

import csv
import io
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from vl_lightning.errors import UserError
from vl_lightning.files import atomic_file, read_json, write_json
from vl_lightning.run_folder import RunFolder


def flush_loggers(trainer: Trainer) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else []:
        logger.save()
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.flush()


class History:
    """Use it on rank 0 only."""

    def __init__(self, trainer: Trainer) -> None:
        folder = RunFolder(trainer.default_root_dir)
        self.trainer, self.path, self._record = trainer, folder.metrics, folder.logged_steps
        self._sent: dict[str, int] = {}
        self._write(self._read())

    def rewind(self, step: int) -> None:
        """Drops the lines after the step that a fit starts from: those steps will be taken again."""
        lines = self._read()
        self._sent = self._furthest_steps(lines, step)
        self._write({number: line for number, line in lines.items() if step and number <= step})

    @property
    def has_training(self) -> bool:
        return "epoch" in self._columns

    def replace(self, step: int, prefix: str, values: dict[str, Any]) -> None:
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
        record = self._record
        if not resumed_at or all(isinstance(logger, TensorBoardLogger) for logger in self.trainer.loggers):
            record.unlink(missing_ok=True)
            return {}
        steps = read_json(record) if record.is_file() else {}
        for step, line in lines.items():
            steps |= {name: max(step, steps.get(name, -1)) for name in line}
        write_json(record, steps)  # the lines that tell this are about to be dropped
        return steps

    def _read(self) -> dict[int, dict[str, Any]]:
        text = self.path.read_text(encoding="utf-8", errors="replace") if self.path.is_file() else ""
        whole_lines = text[: text.rfind("\n") + 1].replace("\0", "")
        lines = [line for line in csv.DictReader(io.StringIO(whole_lines)) if (line.get("step") or "").isdigit()]
        return {int(line["step"]): {key: value for key, value in line.items() if key and value} for line in lines}

    def _write(self, lines: dict[int, dict[str, Any]]) -> None:
        self._columns = list(dict.fromkeys(["step", *(column for line in lines.values() for column in line)]))
        self._last: dict[str, Any] = {"step": -1}
        with atomic_file(self.path) as draft, draft.open("wb") as file:
            file.write(self._line(self._columns))
            for step in sorted(lines):
                self._last, self._last_offset = lines[step] | {"step": step}, file.tell()
                file.write(self._line([self._last.get(column, "") for column in self._columns]))
            self._size: int = file.tell()

    def _add(self, step: int, values: dict[str, Any]) -> None:
        is_as_left = self.path.is_file() and self.path.stat().st_size == self._size  # `validate` writes here too
        if step < self._last["step"] or not set(values) <= set(self._columns) or not is_as_left:
            lines = self._read()
            self._write(lines | {step: lines.get(step, {"step": step}) | values})
        else:
            with self.path.open("r+b") as file:
                if step > self._last["step"]:
                    self._last, self._last_offset = {"step": step}, file.seek(0, io.SEEK_END)
                self._last |= values
                file.seek(self._last_offset)
                file.write(self._line([self._last.get(column, "") for column in self._columns]))
                self._size = file.truncate()

    @staticmethod
    def _line(cells: list[Any]) -> bytes:
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(cells)
        return line.getvalue().encode()

"""Lines of predictions: one for each input row, in input order."""

import signal
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from vl_lightning import signals
from vl_lightning.batching.pace import run_seed
from vl_lightning.console import say
from vl_lightning.data.dataset import Dataset
from vl_lightning.data.media.access import name_of
from vl_lightning.data.row import Image, Row
from vl_lightning.datamodule import VLDataModule
from vl_lightning.files import digest
from vl_lightning.metrics.confidence.rating import Rater
from vl_lightning.metrics.predictions import prediction_record
from vl_lightning.pack import Batch, Exchange, Generated, PackedRow, Problem
from vl_lightning.strategies.placement import failing_together, from_every_rank, placement_of
from vl_lightning.training.calibrating import rater_for, why_raw
from vl_lightning.training.output import Output
from vl_lightning.training.precision import base_dtype
from vl_lightning.training.prediction_file import Line, PredictionFile, read_lines
from vl_lightning.training.row_scores import RowScore
from vl_lightning.training.skips import Skips
from vl_lightning.training.stopping import agreed_signal, stop_for
from vl_lightning.training.trained import Trained

_UNANSWERED = {"confidence": 0.0, "calibrated": False}


def pack_lines(batch: Batch, head_predictions: dict[str, list[Any]], dataset: Dataset) -> list[Line]:
    lines = []
    for number, row in enumerate(batch.pack.rows):
        of_heads = {name: values[number] for name, values in head_predictions.items()}
        lines.append(row_line(row, batch.answers[row.place] if batch.answers else None, of_heads, dataset))
    return lines


def row_line(
    row: PackedRow | RowScore, answer: Generated | None, of_heads: Mapping[str, Any], dataset: Dataset
) -> Line:
    exchange = row.exchange or Exchange(None, "", (), (), None)
    input_row = int(dataset.input_rows[row.number])
    line: Line = {"row": input_row, "id": input_row if exchange.id is None else exchange.id}
    line |= prediction_record(exchange, answer, of_heads)
    if row.exchange:
        line["question"] = exchange.question
        line |= media_names(exchange)
    if exchange.references:
        line["references"] = list(exchange.references)
    return line


def media_names(exchange: Exchange) -> dict[str, list[str | list[str]]]:
    """The paths or URLs of what the row shows, under the keys that a record would have them."""
    names: dict[str, list[str | list[str]]] = {}
    for part in Row(exchange.turns).media:
        source = part.source
        name = [name_of(frame.source) for frame in source] if isinstance(source, tuple) else name_of(source)
        names.setdefault("images" if isinstance(part, Image) else "videos", []).append(name)
    return names


def failed_lines(dataset: Dataset, problems: Mapping[int, Problem]) -> list[Line]:
    """`problems` is by input row."""
    lines = []
    for row, problem in problems.items():
        error = f"{problem.where}: {problem.kind}: {problem.detail}"
        lines.append({"row": row, "id": dataset.input_id(row), "prediction": None, "error": error} | _UNANSWERED)
    return lines


def by_input_row(dataset: Dataset, broken: dict[int, Problem]) -> dict[int, Problem]:
    return {int(dataset.input_rows[number]): problem for number, problem in broken.items()}


class PredictionWriter(Callback):
    """Writes as the ranks go. A job with the same weights, rows and settings goes on after the last whole line."""

    def __init__(self, output: Output, data: VLDataModule, trained: Trained, skips: Skips) -> None:
        self._output = output
        self._data = data
        self._trained = trained
        self._skips = skips
        self._path = output.predictions("predict")
        self._file: PredictionFile | None = None
        self._next_row: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._data.predicted_rows = lambda: self._open(trainer)

    def _open(self, trainer: Trainer) -> int:
        """Returns the first input row that has no line yet."""
        if self._next_row is not None:
            return self._next_row
        dataset = self._data.dataset("predict")
        job = self._job(trainer, dataset)
        with failing_together():
            if trainer.is_global_zero:
                self._file = PredictionFile(self._path, job, dataset.input_count, dataset.input_id)
        done = from_every_rank(self._file.lines if self._file else 0)[0]
        self._next_row = done
        return done

    def _job(self, trainer: Trainer, dataset: Dataset) -> str:
        tuning = self._data.needs.tuning
        values = self._trained.digest(placement_of(trainer.strategy), base_dtype(trainer))
        weights = (tuning.spec.digest, tuning.quantization, self._trained.origin.hash, values)
        rows = (dataset.fingerprint, dataset.media_fingerprint, dataset.input_count, list(dataset.problems))
        settings = (self._data.generation.stored(), asdict(tuning.preprocessing), run_seed(), trainer.precision)
        curves = self._rater().calibration.curves
        return digest(weights, rows, settings, curves, type(trainer.lightning_module).__qualname__)

    def _rater(self) -> Rater:
        return rater_for(self._data, self._trained.description.calibration)

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        signals.defer(signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
        dataset = self._data.dataset("predict")
        done = self._open(trainer)
        if done:
            say(f"{self._path} has the first {done:,} of {dataset.input_count:,} rows already.")
        left_out = {row: problem for row, problem in dataset.problems.items() if row >= done}
        self._waiting = {line["row"]: line for line in failed_lines(dataset, left_out)}
        self._earlier = read_lines(self._path) if done and trainer.predict_loop.return_predictions else []
        self._truncated = 0
        self._rate = self._rater().rate
        self._has_raw = False

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        outputs: list[Line],
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Leaves in `outputs` the lines that are due, so that `trainer.predict` returns all rows in their order."""
        dataset = self._data.dataset("predict")
        places = {int(dataset.input_rows[row.number]): row.place for row in batch.pack.rows}
        for line in (line for line in outputs if "prediction" in line):  # an embedding is none
            claims = self._rate(line, batch.answers[places[line["row"]]] if batch.answers else None)
            self._has_raw |= bool(claims) and not line["calibrated"]
        ranks = from_every_rank((outputs, batch.broken))
        broken = {number: problem for _, of_rank in ranks for number, problem in of_rank.items()}
        self._skips.add("predict", broken)
        lines = [line for of_rank, _ in ranks for line in of_rank]
        lines += failed_lines(dataset, by_input_row(dataset, broken))
        self._waiting |= {line["row"]: line for line in lines}
        due: list[Line] = []
        first = self._open(trainer)
        while first + len(due) in self._waiting:
            due.append(self._waiting.pop(first + len(due)))
        self._next_row = first + len(due)
        self._truncated += sum("truncated" in line for line in due)
        if self._file:
            self._file.add(due)
        outputs[:] = self._earlier + due
        self._earlier = []
        cause = agreed_signal()
        if cause and self._next_row < dataset.input_count:
            stop_for(trainer, cause, f"after {self._next_row:,} of {dataset.input_count:,} rows", self._next_row)

    def on_predict_end(self, trainer: Trainer, module: LightningModule) -> None:
        rows = self._open(trainer)
        say(f"Wrote {rows:,} lines to {self._path}.")
        if self._truncated:
            limit = self._data.generation.longest
            say(
                f"{self._truncated:,} answers were cut off at model.generation.max_new_tokens ({limit}), and marked so."
            )
        if self._has_raw:
            say(why_raw(self._rater()))
        if self._output.writes:
            self._output.record_evaluation("predict", self._trained.origin, self._data, rows, {"scores": {}})

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._data.predicted_rows = int
        if self._file:
            self._file.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, module, "predict")

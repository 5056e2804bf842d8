"""Files of predictions: one line for each input row, in input order."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from vl_lightning.console import say
from vl_lightning.data.dataset import Dataset
from vl_lightning.files import atomic_file, json_line, naming
from vl_lightning.metrics.predictions import prediction_record
from vl_lightning.pack import Batch, Exchange, Generated, PackedRow, Problem
from vl_lightning.strategies.placement import from_every_rank
from vl_lightning.training.row_scores import RowScore, means
from vl_lightning.training.run import Run, RunCallback

Line = dict[str, Any]


def prediction_records(batch: Batch, head_predictions: dict[str, list[Any]], dataset: Dataset) -> list[Line]:
    lines = []
    for number, row in enumerate(batch.pack.rows):
        of_heads = {name: values[number] for name, values in head_predictions.items()}
        lines.append(_line(row, batch.answers[row.place] if batch.answers else None, of_heads, dataset))
    return lines


def write_scored_predictions(
    run: Run, split: str, rows: list[RowScore], broken: dict[int, Problem], path: Path
) -> None:
    dataset = run.data.dataset(split)
    lines = _failed(dataset, dataset.problems) + _failed(dataset, _by_input_row(dataset, broken))
    for row in rows:
        line = _line(row, row.answer, row.head_predictions, dataset)
        question = {"question": row.exchange.question} if row.exchange else {}
        lines.append(line | question | {"scores": run.row_scores(row) | means([row])})
    with atomic_file(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(map(json_line, sorted(lines, key=lambda line: line["row"])))


class PredictionWriter(RunCallback):
    """Writes as the ranks go."""

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._path, self._dataset = self.run.predictions_path, self.run.data.dataset("predict")
        self._written = self._truncated = 0
        if trainer.is_global_zero:
            self._waiting = {line["row"]: line for line in _failed(self._dataset, self._dataset.problems)}
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text("")

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        outputs: list[Line],
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        ranks = from_every_rank((outputs, batch.broken))
        broken = {number: problem for _, own in ranks for number, problem in own.items()}
        self.run.skips.add("predict", broken)
        if not trainer.is_global_zero:
            return
        lines = [line for own, _ in ranks for line in own]
        self._truncated += sum("truncated" in line for line in lines)
        lines += _failed(self._dataset, _by_input_row(self._dataset, broken))
        self._waiting |= {line["row"]: line for line in lines}
        with naming(self._path), self._path.open("a", encoding="utf-8") as file:
            while self._written in self._waiting:
                file.write(json_line(self._waiting.pop(self._written)))
                self._written += 1

    def on_predict_end(self, trainer: Trainer, module: LightningModule) -> None:
        say(f"Wrote {self._written:,} lines to {self._path}.")
        if self._truncated:
            say(f"{self._truncated:,} answers were cut off at model.generation.max_new_tokens, and are marked so.")
        if self.run.writes:
            self.run.record_evaluation("predict", self._written)


def _line(row: PackedRow | RowScore, answer: Generated | None, of_heads: Mapping[str, Any], dataset: Dataset) -> Line:
    exchange, input_row = row.exchange or Exchange(None, "", (), (), None), int(dataset.input_rows[row.number])
    line = {"row": input_row, "id": input_row if exchange.id is None else exchange.id}
    line |= prediction_record(exchange, answer, of_heads)
    return line | ({"references": list(exchange.references)} if exchange.references else {})


def _by_input_row(dataset: Dataset, broken: dict[int, Problem]) -> dict[int, Problem]:
    return {int(dataset.input_rows[number]): problem for number, problem in broken.items()}


def _failed(dataset: Dataset, problems: dict[int, Problem]) -> list[Line]:
    return [
        {"row": row, "id": dataset.input_id(row), "prediction": None, "error": f"{it.where}: {it.kind}: {it.detail}"}
        for row, it in problems.items()
    ]

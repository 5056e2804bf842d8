"""predictions.jsonl: one line for each input row, in input order, written as the ranks go."""

import json
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from vl_lightning.console import say
from vl_lightning.data.dataset import Dataset
from vl_lightning.metrics.predictions import prediction_record
from vl_lightning.model.network import Outputs
from vl_lightning.pack import Batch, Exchange, Pack, Problem
from vl_lightning.strategies.placement import from_every_rank
from vl_lightning.training.run import RunCallback


def prediction_records(pack: Pack, outputs: Outputs, dataset: Dataset) -> list[dict[str, Any]]:
    records = []
    for place, row in enumerate(pack.rows):
        exchange, input_row = row.exchange or Exchange(None, "", (), (), None), int(dataset.input_rows[row.number])
        of_heads = {name: values[place] for name, values in outputs.head_predictions.items()}
        record = {"row": input_row, "id": input_row if exchange.id is None else exchange.id}
        record |= prediction_record(exchange, outputs.answers[place] if outputs.answers else None, of_heads)
        records.append(record | ({"references": list(exchange.references)} if exchange.references else {}))
    return records


class PredictionWriter(RunCallback):
    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._path, self._written = self.run.folder.predictions, 0
        problems = self.run.data.dataset("predict").problems
        self._waiting = {row: _failed(row, problem) for row, problem in problems.items()}
        if trainer.is_global_zero:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text("")

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        outputs: list[dict[str, Any]],
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        ranks, input_rows = from_every_rank((outputs, batch.broken)), self.run.data.dataset("predict").input_rows
        broken = {number: problem for _, own in ranks for number, problem in own.items()}
        self.run.skips.add("predict", broken)
        if not trainer.is_global_zero:
            return
        failed = [_failed(int(input_rows[number]), problem) for number, problem in broken.items()]
        self._waiting |= {record["row"]: record for record in [*failed, *(item for own, _ in ranks for item in own)]}
        with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            while self._written in self._waiting:
                file.write(json.dumps(self._waiting.pop(self._written), ensure_ascii=False) + "\n")
                self._written += 1

    def on_predict_end(self, trainer: Trainer, module: LightningModule) -> None:
        say(f"Wrote {self._written:,} lines to {self._path}.")


def _failed(row: int, problem: Problem) -> dict[str, Any]:
    return {"row": row, "id": row, "prediction": None, "error": f"{problem.where}: {problem.kind}: {problem.detail}"}

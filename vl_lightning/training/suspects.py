"""At the end of training: suspects.jsonl, and the first of its rows with their pictures for the report."""

from contextlib import suppress

from lightning.pytorch import Callback, LightningModule, Trainer

from vl_lightning.datamodule import VLDataModule
from vl_lightning.errors import UserError
from vl_lightning.files import json_line
from vl_lightning.strategies.placement import failing_together
from vl_lightning.training.gallery import labelled_entry
from vl_lightning.training.output import Output
from vl_lightning.training.row_losses import RowLosses
from vl_lightning.training.trained import Trained

_LISTED = 10_000  # each costs a read of its record
_SHOWN = 24


class SuspectWriter(Callback):
    """`goes_on` is whether the fit goes on from the weights as they are, with no checkpoint."""

    def __init__(self, output: Output, data: VLDataModule, trained: Trained, goes_on: bool) -> None:
        self._output = output
        self._data = data
        self._trained = trained
        self._goes_on = goes_on

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """A checkpoint's losses are loaded after this."""
        fingerprint = self._data.dataset("train").fingerprint
        if not self._goes_on or self._trained.row_losses.fingerprint != fingerprint:
            self._trained.row_losses = RowLosses(fingerprint)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        with failing_together():
            try:
                if self._output.writes and len(self._trained.row_losses):
                    self._write()
            except OSError as error:
                path = self._output.folder.suspects
                raise UserError(f"Cannot write {path}: {error}. Free some space and run again.") from error

    def _write(self) -> None:
        dataset = self._data.dataset("train")
        ranked = self._trained.row_losses.ranked(_LISTED)
        lines = {}
        for number, figures in sorted(ranked):  # in the files' order, in which they are quickest to read
            row = int(dataset.input_rows[number])
            lines[number] = {"id": dataset.input_id(row), "row": row, "where": dataset.where(number)} | figures
        shown = []
        for number, _ in ranked[:_SHOWN]:
            with suppress(UserError):  # a file that has changed since its last pass must not cost the result
                sample = dataset.sample(number)
                if sample.row:  # a preset has only tokens
                    shown.append(lines[number] | labelled_entry(sample, self._data.encoder))
        folder = self._output.folder
        folder.record.write_text(folder.suspects, "".join(json_line(lines[number]) for number, _ in ranked))
        folder.record.write_json(folder.suspects_gallery, {"total": len(self._trained.row_losses), "rows": shown})

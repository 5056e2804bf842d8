"""Where a run writes, and whether this process does."""

from functools import cached_property
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from vl_lightning.checkpoint.weights import StoredWeights, Weights
from vl_lightning.datamodule import VLDataModule
from vl_lightning.files import digest
from vl_lightning.run_folder import RunFolder
from vl_lightning.training.history import History


class Output:
    def __init__(self, trainer: Trainer, predictions_path: str | None = None) -> None:
        self._trainer = trainer
        self._predictions_path = predictions_path
        self.folder = RunFolder(trainer.default_root_dir)

    @property
    def is_real(self) -> bool:
        """False in a `fast_dev_run`, which leaves no files."""
        return not self._trainer.fast_dev_run  # type: ignore[attr-defined]

    @property
    def writes(self) -> bool:
        return self._trainer.is_global_zero and self.is_real

    @cached_property
    def history(self) -> History:
        return History(self._trainer, self.folder)

    def predictions(self, stage: str) -> Path:
        default = self.folder.test_predictions if stage == "test" else self.folder.predictions
        return Path(self._predictions_path or default).expanduser()

    def has_trained(self, weights: Weights) -> bool:
        """Whether they are of the run in this folder."""
        if not isinstance(weights, StoredWeights):
            return False
        folder = weights.folder.resolve()
        run = RunFolder.around(folder)
        return run is not None and run.path == self.folder.path.resolve() and folder not in (run.start, run.base)

    def record_evaluation(
        self, split: str, weights: Weights, data: VLDataModule, rows: int, results: dict[str, Any]
    ) -> None:
        dataset = data.dataset(split)
        names = [str(source.path) for source in data.sources[split]]
        held_out = [f"{source.path} (held out)" for source in data.sources["train"]]
        line = {
            "split": split,
            "weights": weights.name,
            **weights.identity(),
            "sources": names or held_out,
            "rows": rows,
            "fingerprint": digest(dataset.fingerprint, dataset.media_fingerprint),
            "predictions": None if split == "val" else str(self.predictions(split)),
        }
        self.folder.record.append_line(self.folder.evaluations, line | results)

"""What earlier training settles about a run's rows: those that it held out, left out, or has learned from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from vl_lightning.data.dataset import Dataset
from vl_lightning.errors import UserError, require
from vl_lightning.migrations.rows import upgraded_rows
from vl_lightning.run_folder import RunFolder

_FILE_FAULTS = ("missing file", "unreadable file")


@dataclass(frozen=True)
class EarlierRows:
    stored: dict[str, Any] = field(default_factory=dict)
    """The `rows` of the weights' description."""
    run: str = ""
    folder: Path | None = None
    """Of the weights."""
    resumes: bool = False
    starts_anew: bool = False
    """A new run begins from the weights. With neither flag, they are scored."""

    def unfetched(self, split: str) -> list[int] | None:
        return self.stored.get("unfetched", []) if self.resumes and split == "train" else None

    def skips(self, dataset: Dataset) -> bool:
        """Whether the bad rows are those that a resumed run has to go on without."""
        if not self.resumes:
            return False
        kinds = {problem.kind for row, problem in dataset.problems.items() if row not in dataset.unfetched}
        return not kinds or self.stored.get("skips_bad_rows", False) and kinds.isdisjoint(_FILE_FAULTS)

    def kept(self, whole: Dataset, fraction: float, was_skipping: bool) -> dict[str, Any]:
        """The `rows` of a run on this dataset."""
        stored = upgraded_rows(self.stored, whole, fraction, self.folder, was_skipping)
        kept: dict[str, Any] = {}
        if "held_out" in stored and (stored["count"], stored["fraction"]) == (whole.input_count, fraction):
            kept = {key: stored[key] for key in ("count", "fraction", "held_out")}
        if self.resumes and stored.get("skips_bad_rows"):
            kept["skips_bad_rows"] = True
        if whole.unfetched:
            kept["unfetched"] = whole.unfetched
        return kept

    def seen(self) -> np.ndarray:
        """The sorted keys of all that the runs before this one trained on."""
        run = self.folder and RunFolder.around(self.folder)
        if not run or not run.seen_rows.is_file():
            return np.zeros(0, np.uint64)
        try:
            with safe_open(run.seen_rows, "np") as file:
                is_of_these_weights = (file.metadata() or {}).get("run") == self.run
                before = file.get_tensor("before")
                if self.folder == run.start.resolve():
                    return before
                if not is_of_these_weights:
                    return before[:0]
                return np.union1d(before, file.get_tensor("trained")) if self.starts_anew else before
        except SafetensorError as error:
            raise UserError(f"{run.seen_rows} is damaged ({error}). Restore it, or remove it.") from error

    def without_seen(self, val: Dataset, training_rows: Callable[[], Dataset | None]) -> Dataset:
        """Leaves out the rows that ask what an earlier run trained on, unless the user scores on training rows."""
        is_seen = np.isin(val.columns["question"], self.seen())
        if not is_seen.any():
            return val
        train = training_rows()
        if train is not None and np.isin(val.columns["question"], train.columns["question"]).all():
            return val
        require(
            not is_seen.all(),
            "An earlier run trained these weights on every row of data.val. Give other rows, or data.val_fraction.",
        )
        return val.without(is_seen, "left out, as an earlier run trained on it")


def write_seen(path: Path, run: str, before: np.ndarray, train: Dataset) -> None:
    trained = np.union1d(train.keys(), train.columns["question"])
    save_file({"before": before, "trained": trained}, path, {"run": run})

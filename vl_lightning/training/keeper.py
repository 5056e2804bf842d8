"""Holds a run's folder: keeps other runs out, sets an earlier one aside, and takes in what this one starts from."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer

from vl_lightning.checkpoint.weights import StoredWeights, Weights, newest_checkpoint
from vl_lightning.console import say
from vl_lightning.datamodule import VLDataModule
from vl_lightning.earlier_rows import write_seen
from vl_lightning.errors import UserError, require
from vl_lightning.export.folder import copy_recorded
from vl_lightning.files import set_aside
from vl_lightning.record import RECORD, STATE, recorded_folder
from vl_lightning.run_folder import DESCRIPTION, RunFolder, claim
from vl_lightning.strategies.placement import failing_together
from vl_lightning.training.output import Output
from vl_lightning.training.prediction_file import is_stream
from vl_lightning.training.trained import Trained
from vl_lightning.tuning.adapter import HEADS, OWN, WEIGHTS, Adapter, Description, description_in, write_description
from vl_lightning.tuning.bases import is_made_by_a_run


def claim_files(output: Output, stage: str, data: VLDataModule, *others: Path) -> None:
    """Raises UserError if the run would replace something of the user's."""
    reads = _reads(data)
    folder = output.folder
    spec = data.needs.tuning.spec
    paths = [*folder.written_by(stage), *others]
    if stage == "fit" and spec.adapter and spec.adapter.folder != folder.start.resolve():
        paths.append(folder.start)
    if stage == "fit" and _needs_keeping(spec.folder, folder):
        paths.append(folder.base)
    if output.is_real:
        folder.claim(paths, reads)
    if stage in ("test", "predict") and not is_stream(output.predictions(stage)):
        claim([output.predictions(stage).resolve()], reads, "trainer.default_root_dir or --output")


class Keeper(Callback):
    """`so_far` is the description of a run that goes on."""

    def __init__(self, output: Output, data: VLDataModule, trained: Trained, so_far: Description | None) -> None:
        self._output = output
        self._data = data
        self._trained = trained
        self._start = trained.origin
        self._so_far = so_far
        self._lock = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        with failing_together():
            if self._output.writes:
                self._lock.enter_context(self._output.folder.exclusive(trainer))
            claim_files(self._output, stage, self._data)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """As late as this, so that a run which is refused has changed nothing."""
        if not self._output.writes:
            return
        folder = self._output.folder
        before = self._data.needs.earlier.seen()
        start = self._make_room(self._start)
        self._keep_start(start)
        if not self._so_far or not folder.seen_rows.exists():
            with folder.record.writing(folder.seen_rows) as draft:
                write_seen(draft, self._trained.description.run, before, self._data.dataset("train"))
        if "held_out" in self._data.kept_rows:
            folder.record.write_json(folder.kept_rows, self._data.kept_rows)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._lock.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._lock.close()

    def _make_room(self, start: Weights) -> Weights:
        """Returns `start`, at the place that it has afterwards."""
        folder = self._output.folder
        result = _description_of(folder.result)
        newest, faults = newest_checkpoint(folder)
        present = description_in(newest) if newest else result
        if self._so_far and (present is None or present.run == self._so_far.run):
            is_ahead = result and (result.run != self._so_far.run or result.run_steps > self._so_far.step)
            if is_ahead:
                set_aside(folder.result)
            return start
        if not (present or faults or (folder.result / DESCRIPTION).is_file()):
            folder.forget_training()
            return start
        had_start = self._output.has_trained(start)
        aside = folder.set_run_aside(_reads(self._data))
        say(f"Set the earlier run in {folder.path} aside, with its result, as {aside}.")
        if had_start and isinstance(start, StoredWeights):
            return replace(start, folder=aside / start.folder.resolve().relative_to(folder.path.resolve()))
        return start

    def _keep_start(self, start: Weights) -> None:
        """So that the run needs no other run, which may move or train on."""
        folder = self._output.folder
        spec = self._data.needs.tuning.spec
        if _needs_keeping(spec.folder, folder) and not (self._so_far and folder.base.exists()):
            with recorded_folder(folder.base) as draft:
                copy_recorded(spec.folder, draft)
        if not (isinstance(start, StoredWeights) and Adapter.is_at(start.folder)):
            return
        is_parent = start.hash == self._trained.description.parent.get("hash")
        if not is_parent or start.folder == folder.start.resolve() or self._so_far and folder.start.exists():
            return
        ours = self._trained.description
        on_base = {key: value for key, value in vars(ours).items() if key.startswith("base")}
        with recorded_folder(folder.start) as draft:
            for path in _adapter_files(start.folder):
                shutil.copyfile(path, draft / path.name)
            write_description(draft, replace(description_in(start.folder), **on_base))


def _reads(data: VLDataModule) -> list[Path]:
    spec = data.needs.tuning.spec
    return [*data.paths(), spec.folder, spec.weights_folder, *spec.merged_from]


def _needs_keeping(base: Path, run: RunFolder) -> bool:
    return is_made_by_a_run(base) and not base.is_relative_to(run.path.resolve())


def _description_of(folder: Path) -> Description | None:
    try:
        return description_in(folder) if (folder / DESCRIPTION).is_file() else None
    except UserError:
        return Description(run="damaged")


def _adapter_files(folder: Path) -> list[Path]:
    """Its weights and its processor."""
    small = [path for pattern in ("*.json", "*.jinja", "*.txt") for path in folder.glob(pattern)]
    paths = [*(folder / name for name in (WEIGHTS, HEADS, OWN)), *small]
    require(paths[0].is_file(), f"{paths[0]} has been removed since it was loaded. Restore it.")
    return [path for path in paths if path.is_file() and path.name not in (STATE, RECORD)]

"""At the end of training: adapter/ and report.html. The module is left with the result's weights."""

from dataclasses import replace
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from vl_lightning.checkpoint.format import Snapshot, read_checkpoint, read_state
from vl_lightning.checkpoint.weights import Weights, weights_in
from vl_lightning.console import say
from vl_lightning.datamodule import VLDataModule
from vl_lightning.errors import UserError
from vl_lightning.export.folder import write_result
from vl_lightning.files import workspace
from vl_lightning.record import recorded_folder
from vl_lightning.report import write_report
from vl_lightning.strategies.placement import failing_together, from_every_rank, placement_of
from vl_lightning.training.calibrating import result_summary
from vl_lightning.training.checkpointer import best_checkpoint
from vl_lightning.training.output import Output
from vl_lightning.training.tally import Tally
from vl_lightning.training.trained import Trained
from vl_lightning.tuning.adapter import description_in, write_adapter
from vl_lightning.tuning.assembly import with_tied_copy
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.spec import ModelSpec


def adapter_snapshot(
    trained: Trained, tuning: Tuning, weights: dict[str, Tensor], step: int, scores: dict[str, float]
) -> Snapshot:
    """With no training state."""
    # After a fit the module has its best weights, and a checkpoint those of the last step.
    calibration = {key: item for key, item in trained.description.calibration.items() if item["step"] == step}
    description = replace(trained.description, step=step, run_steps=step, metrics=scores, calibration=calibration)
    peft_config = tuning.targets.peft_config(tuning.spec.name, tuning.spec.revision)
    return Snapshot(with_tied_copy(trained.network, weights), peft_config, description, None, {})


class ResultWriter(Callback):
    def __init__(self, output: Output, data: VLDataModule, trained: Trained, tally: Tally) -> None:
        self._output = output
        self._data = data
        self._trained = trained
        self._tally = tally
        self._last: dict[str, Tensor] | None = None

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        name = f"the weights trained in {self._output.folder.path}, after step {trainer.global_step}"
        self._trained.origin = Weights(name, self._trained.description.run, trainer.global_step)
        self._trained.set_calibration({})

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._last = self._trained.gathered(placement_of(trainer.strategy))

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        last = self._last
        self._last = None
        if not trainer.global_step or not self._output.is_real:
            return
        best = best_checkpoint(trainer)
        if last is None and not (best or trainer.ckpt_path):  # a second `fit` that had no step left
            return
        # Without a step in this job, the last weights are those of the checkpoint.
        source = best or (Path(str(trainer.ckpt_path)) if last is None else None)
        with failing_together():
            if trainer.is_global_zero:
                self._write(source, last, trainer.global_step)
        folder = self._output.folder.result
        written = (weights_in(folder), description_in(folder).calibration) if trainer.is_global_zero else None
        written = from_every_rank(written)[0]
        assert written is not None
        result, calibration = written
        self._trained.set_calibration(calibration)
        if best and result.step != trainer.global_step:
            placement = placement_of(trainer.strategy)
            last = self._trained.gathered(placement) if last is None else last
            self._trained.load(read_checkpoint(best).weights, placement, best)
            self._trained.last_step = last
        name = f"the weights trained in {self._output.folder.path}, after step {result.step}"
        self._trained.origin = replace(result, name=name, folder=result.folder.resolve())

    def _write(self, checkpoint: Path | None, last: dict[str, Tensor] | None, steps: int) -> None:
        folder = self._output.folder
        tuning = self._data.needs.tuning
        # Without LoRA there is no PEFT adapter, so the result is a whole model.
        merge = tuning.targets.lora is None and not tuning.spec.random_weights
        try:
            with recorded_folder(folder.result) as draft, workspace(folder.result) as scratch:
                if checkpoint:
                    read_state(checkpoint)  # it may be old, and is not to be passed on damaged
                else:
                    final = adapter_snapshot(self._trained, tuning, last or {}, steps, self._tally.scores)
                    write_adapter(scratch, final.weights, final.peft_config, final.description)
                saved = description_in(checkpoint or scratch)
                # A run that takes no step, and so saves no checkpoint, keeps the name that its checkpoints have.
                run = saved.run if last is None else self._trained.description.run
                description = replace(self._trained.description, run=run, run_steps=steps, step=saved.step)
                description = replace(description, metrics=saved.metrics, calibration=saved.calibration)
                spec = ModelSpec(str(checkpoint or scratch), base=tuning.spec.name)
                notes = write_result(spec, draft, merge, description)
            write_report(folder.path)
        except OSError as error:
            message = f"Cannot write the result in {folder.path}: {error}. Free some space and run again."
            raise UserError(message) from error
        facts = ["a whole model"] if merge else []
        facts.append(f"step {saved.step}" if saved.step == steps else f"step {saved.step}, the best of {steps}")
        notes = [*(notes if merge else []), *result_summary(saved.calibration)]
        say("\n".join([*notes, f"Wrote {folder.result} ({', '.join(facts)}) and {folder.report}."]))

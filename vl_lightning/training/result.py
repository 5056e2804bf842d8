"""At the end of training: adapter/ and report.html."""

import shutil

from lightning.pytorch import LightningModule, Trainer

from vl_lightning.checkpoint.format import Snapshot, read_state, step_folder
from vl_lightning.console import say
from vl_lightning.errors import UserError
from vl_lightning.export.folder import write_result
from vl_lightning.files import atomic_folder, remove
from vl_lightning.report import write_report
from vl_lightning.training.run import RunCallback
from vl_lightning.tuning.adapter import write_adapter
from vl_lightning.tuning.spec import ModelSpec


class ResultWriter(RunCallback):
    _final: Snapshot | None = None

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.run.checkpointing:  # otherwise the last checkpoint has these weights
            self._final = self.run.adapter(self.run.weights())

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        run, folder, spec = self.run, self.run.folder, self.run.tuning.spec
        final, self._final = self._final, None
        if not run.writes or not (final or run.result_step):
            return
        source = folder.scratch if final else step_folder(folder.checkpoints, run.result_step)
        # Without LoRA there is no PEFT adapter, so the result is a whole model.
        merge = run.tuning.targets.lora is None and not spec.random_weights
        try:
            write_report(folder.path)
            if final:
                remove(source)
                source.mkdir()
                write_adapter(source, final.weights, final.peft_config, final.description)
            else:
                read_state(source)  # the best checkpoint may be old, and is not to be passed on damaged
            with atomic_folder(folder.result) as draft:
                write_result(ModelSpec(str(source), base=spec.name), draft, merge)
                for added in folder.added_to(folder.result):  # the user's files stay
                    if not (draft / added.name).exists():
                        (shutil.copytree if added.is_dir() else shutil.copy2)(added, draft / added.name)
        except OSError as error:
            message = f"Cannot write the result in {folder.path}: {error}. Free some space and run again."
            raise UserError(message) from error
        finally:
            remove(folder.scratch)
        step = run.result_step or trainer.global_step
        say(f"Wrote {folder.result} ({'a whole model, ' * merge}step {step}) and {folder.report}.")

"""fit, validate, test and predict; and continue, which is a fit from another run's result."""

import json
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser

from vl_lightning.batching.pace import Pace
from vl_lightning.checkpoint.format import read_state, require_optimizer_state
from vl_lightning.checkpoint.weights import StoredWeights, result_of
from vl_lightning.cli.choosing import checkpoint_to_resume, score_chosen_weights, start_as_before
from vl_lightning.cli.continuing import continued
from vl_lightning.cli.hardware import hardware_arguments, sound_precision
from vl_lightning.cli.loggers import continue_wandb, default_logger, join_wandb, settle_wandb
from vl_lightning.cli.parsing import KitCLI
from vl_lightning.cli.progress import StepProgress
from vl_lightning.cli.saved_config import read_config, write_config
from vl_lightning.console import printable, say, table
from vl_lightning.errors import UserError, require
from vl_lightning.export.annotations import Tool, annotations_for, asking_for_boxes
from vl_lightning.heads.runner import describe_heads
from vl_lightning.record import Record
from vl_lightning.report import write_report
from vl_lightning.run_folder import changed_settings
from vl_lightning.training.checkpointer import Checkpointer, best_checkpoint
from vl_lightning.training.identity import adjustable_settings, run_identity
from vl_lightning.training.keeper import claim_files
from vl_lightning.training.output import Output
from vl_lightning.training.prediction_file import is_stream
from vl_lightning.training.resume import resumable_state
from vl_lightning.training.slurm import task_folder
from vl_lightning.training.stopping import stock_callback_has_stopped, stop_for
from vl_lightning.tuning.adapter import description_in

Changes = dict[str, tuple[Any, Any]]


def run(command: str, arguments: list[str]) -> None:
    TrainingCLI(["fit", *continued(arguments)] if command == "continue" else [command, *arguments], run=True)


class _OnceTheFolderIsOurs(Callback):
    """By these hooks, an earlier run has been set aside."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._actions = [action]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        while self._actions:
            self._actions.pop()()

    on_fit_end = on_train_start


class TrainingCLI(KitCLI):
    def __init__(self, arguments: list[str], run: bool, **parser_kwargs: Any) -> None:
        self._command = arguments[0]
        self._names_the_model = any(item.startswith("--model.name_or_path") for item in arguments)
        self._checkpoint: Path | None = None
        self._state: dict[str, Any] | None = None
        super().__init__(arguments, run, **parser_kwargs)

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that was asked for, as each takes a while to build."""
        return {self._command: KitCLI.subcommands()[self._command]}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        if self._command in ("test", "predict"):
            parser.add_argument("--output", type=str, help="The file for the predictions: model.predictions_path.")
        if self._command == "predict":
            text = "Also write the predicted boxes for this annotation tool, beside the predictions."
            parser.add_argument("--format", choices=get_args(Tool), help=text)

    def before_instantiate_classes(self) -> None:
        settings = self.settings
        trainer = settings.trainer
        trainer.default_root_dir = str(task_folder(self.run_folder.path, trains=self._command == "fit"))
        super().before_instantiate_classes()
        trainer.precision = trainer.precision or sound_precision(trainer.accelerator)
        if trainer.max_epochs is None:
            trainer.max_epochs = 1 if trainer.max_steps == -1 and not trainer.max_time else -1
        settle_wandb(trainer.logger, self.run_folder)
        self._hardware = hardware_arguments(trainer)
        self._given_checkpoint = settings.ckpt_path
        settings.ckpt_path = None
        if self._command != "fit":
            score_chosen_weights(settings.model, self._given_checkpoint, self.run_folder, self._names_the_model)
            settings.model.predictions_path = settings.get("output") or settings.model.predictions_path
            return
        self._as_given = settings.clone()
        if self._given_checkpoint or not trainer.fast_dev_run:
            self._checkpoint = checkpoint_to_resume(self._given_checkpoint, self.run_folder)
        self._checkpoints_seen = self.run_folder.checkpoint_folders()
        if self._checkpoint:
            self._state = read_state(self._checkpoint)
            start_as_before(settings.model, self.run_folder, self._checkpoint)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        built = self.config_init[self.subcommand]
        callbacks = built.trainer.callbacks or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        self.checkpointer = Checkpointer(built.checkpoint, built.hub)
        if built.trainer.enable_checkpointing is not False:
            callbacks.append(self.checkpointer)
        else:
            require(not built.hub.repo_id, "hub.repo_id needs trainer.enable_checkpointing.")
        if built.trainer.enable_progress_bar is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(StepProgress())
        if built.trainer.logger in (None, True):
            resumed_at = self._state["step"] if self._state else 0
            kwargs["logger"] = self.subcommand == "fit" and default_logger(self.run_folder, resumed_at)
        try:
            return super().instantiate_trainer(**kwargs | self._hardware | {"callbacks": callbacks})
        except ValueError as error:
            raise UserError(f"trainer: {error}") from error

    def fit(self, **kwargs: Any) -> None:
        trainer = self.trainer
        folder = self.run_folder
        output = Output(trainer)
        if self.settings.test_after_fit:
            self._check("test", folder.report)
        self.model.coming_checkpoint = self._checkpoint
        self._check("fit", folder.config)
        config = self._parser("fit").dump(self._as_given, skip_none=False)
        changes = changed_settings(read_config(folder.config), yaml.safe_load(config)) if self._state else {}
        changes = {key: change for key, change in changes.items() if key not in ("", "trainer.default_root_dir")}
        if self._state and (result := self._finished_result(self._state)):
            self._finish_up(self._state["step"], result, changes)
            return
        if output.writes and self.checkpointer.hub.repo_id:
            self.checkpointer.uploader.check(describe_heads(self.model.tuning.heads))
        with folder.exclusive(trainer) if output.writes else nullcontext():
            if output.writes:
                is_as_seen = folder.checkpoint_folders() == self._checkpoints_seen
                require(is_as_seen, f"Another run has used {folder.path} since this one started. Start it again.")
                continue_wandb(trainer.loggers, folder, resumes=bool(self._state))
            trainer.callbacks.insert(0, _OnceTheFolderIsOurs(partial(self._record_settings, config, changes)))  # type: ignore[attr-defined]
            trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=self._checkpoint)
            if self.settings.test_after_fit and trainer.global_step >= self._steps_to_finish():
                if cause := self.checkpointer.late_signal:
                    stop_for(trainer, cause, "before the test", trainer.global_step)
                self._score("test")

    def _steps_to_finish(self) -> float:
        """0 if the run has stopped early, or has no end but trainer.max_time."""
        states = {callback.state_key: callback.state_dict() for callback in self.trainer.early_stopping_callbacks}
        has_stopped = self.checkpointer.has_stopped_early or stock_callback_has_stopped(self.trainer, states)
        total = self.datamodule.pace.total_steps
        return 0 if has_stopped or total == float("inf") or not self.settings.trainer.max_time else total

    def _record_settings(self, config: str, changes: Changes) -> None:
        if not Output(self.trainer).writes:
            return
        step = self._state["step"] if self._state else 0
        write_config(self.run_folder, config, step)
        # The run names the others itself, from the checkpoint.
        present = adjustable_settings(self.trainer, self.model.settings, self.datamodule)
        known = (self._state or {}).get("settings") or {"model": present["model"]}
        covered = tuple(f"{section}.{key}" for section, keys in known.items() for key in keys)
        others = {key: change for key, change in changes.items() if not key.startswith(covered)}
        self.run_folder.record_changes(step, others)

    def validate(self, **kwargs: Any) -> None:
        self._score("validate")

    def test(self, **kwargs: Any) -> None:
        self._score("test")

    def predict(self, **kwargs: Any) -> None:
        data = self.datamodule
        tool = self.settings.format
        path = Output(self.trainer, self.model.settings.predictions_path).predictions("predict")
        for_tool = path.with_suffix(f".{tool}.json")
        if tool:
            require(not is_stream(path), "--format needs a file as --output.")
            self.model.trainer = self.trainer
            if self.model.data_needs(is_fit=False).templates.prompt is None:  # else the run's own is asked
                data.sources["predict"] = [asking_for_boxes(source, data.cache) for source in data.sources["predict"]]
        self._check("predict", *([for_tool] if tool else []))
        self.trainer.predict(self.model, datamodule=data, return_predictions=False)
        if tool and self.trainer.is_global_zero:
            content, summary = annotations_for(tool, path, data.dataset("predict"))
            Record(for_tool.parent).write_text(for_tool, json.dumps(content))
            say(f"Wrote {for_tool}: {summary}")

    def _score(self, stage: str) -> None:
        self._check(stage, self.run_folder.report)
        if stage == "test":
            join_wandb(self.run_folder, Path(self.model.name_or_path))
        [scores] = getattr(self.trainer, stage)(self.model, datamodule=self.datamodule, verbose=False)
        found = self.model.tally.evaluation
        say(printable(table([[name, f"{value:.4f}", found.described(name)] for name, value in scores.items()])))
        if Output(self.trainer).writes:
            write_report(self.run_folder.path)

    def _check(self, stage: str, *also_written: Path) -> None:
        """Before the rendezvous, so that a slow index times nobody out and a mistake is reported once."""
        self.model.trainer = self.trainer
        self.datamodule.serve(self.model.data_needs(is_fit=stage == "fit", is_predicting=stage == "predict"))
        self.datamodule.ready(stage)
        claim_files(Output(self.trainer, self.model.settings.predictions_path), stage, self.datamodule, *also_written)

    def _finished_result(self, state: dict[str, Any]) -> StoredWeights | None:
        """adapter/, if nothing is left to train and it is as these settings want it. Refuses another run's state."""
        assert self._checkpoint
        pace = Pace(self.trainer, self.datamodule.sampler().plan.steps_per_epoch)
        identity = run_identity(self.trainer, self.model.settings, self.datamodule, pace.steps_per_epoch)
        resumable_state(state, identity, self.datamodule, self._checkpoint)
        if saved := state["callbacks"].get(self.checkpointer.state_key):
            self.checkpointer.load_state_dict(saved)
        has_stopped = self.checkpointer.has_stopped_early or stock_callback_has_stopped(
            self.trainer, state["callbacks"]
        )
        if state["step"] < pace.total_steps and not has_stopped:
            require_optimizer_state(state, self._checkpoint)
            return None
        best = best_checkpoint(self.trainer)
        if best is None and state["best"] and self.checkpointer.options.use_best is not False:
            best = None if self.checkpointer.options.monitor else self._checkpoint.with_name(state["best"])
        result = result_of(self.run_folder)
        if result is None or result.folder != self.run_folder.result:
            return None
        if best and not best.is_dir():  # adapter/ is all that is left of it
            return result
        return result if result.step == description_in(best or self._checkpoint).step else None

    def _finish_up(self, step: int, result: StoredWeights, changes: Changes) -> None:
        """What an earlier job may have left undone: the upload, and the test."""
        is_test_due = self.settings.test_after_fit and not self._has_been_tested(result)
        lines = [f"The run in {self.run_folder.path} is finished, after step {step}."]
        if not is_test_due:
            lines[0] += " No file was changed."
        if changes:
            lines.append("These settings differ from the run's, and have not been applied:")
            lines += [f"  {setting} was {was}, and is {now}" for setting, (was, now) in changes.items()]
            lines.append("Raise trainer.max_steps or max_epochs to train on, or set another trainer.default_root_dir.")
        say(printable("\n".join(lines)))
        self.checkpointer.upload(self.trainer)
        if is_test_due:
            self.config.fit = self._as_given
            score_chosen_weights(self.settings.model, str(result.folder), self.run_folder, False)
            self.model = self.parser.instantiate(self.config).fit.model
            self._score("test")

    def _has_been_tested(self, result: StoredWeights) -> bool:
        with suppress(OSError, ValueError, KeyError):
            lines = map(json.loads, self.run_folder.evaluations.read_bytes().splitlines())
            tested = [(line["step"], line.get("hash", result.hash)) for line in lines if line["split"] == "test"]
            return (result.step, result.hash) in tested
        return False

"""fit, validate, test and predict."""

from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser

from vl_lightning.batching.pace import Pace
from vl_lightning.checkpoint.format import STATE, read_state, require_optimizer_state, require_same_run, step_folder
from vl_lightning.cli.hardware import hardware_arguments, sound_precision
from vl_lightning.cli.loggers import continue_wandb, default_logger, settle_wandb
from vl_lightning.cli.parsing import KitCLI
from vl_lightning.cli.progress import StepProgress
from vl_lightning.console import printable, say, table
from vl_lightning.errors import UserError, require
from vl_lightning.report import write_report
from vl_lightning.run_folder import CONFIG_HEADER, changed_settings
from vl_lightning.training.checkpointer import Checkpointer
from vl_lightning.training.run import Run
from vl_lightning.tuning.adapter import DESCRIPTION, Adapter, Description, read_description


def run(command: str, arguments: list[str]) -> None:
    TrainingCLI([command, *arguments], run=True)


class TrainingCLI(KitCLI):
    def __init__(self, arguments: list[str], run: bool, **parser_kwargs: Any) -> None:
        self._command = arguments[0]
        self._names_the_model = any(item.startswith("--model.name_or_path") for item in arguments)
        super().__init__(arguments, run, **parser_kwargs)

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that was asked for, as each takes a while to build."""
        return {self._command: KitCLI.subcommands()[self._command]}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        if self._command in ("test", "predict"):
            parser.add_argument("--output", type=str, help="The file for the predictions: model.predictions_path.")

    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        settings, trainer = self.settings, self.settings.trainer
        trainer.default_root_dir = str(self.run_folder.path)
        trainer.precision = trainer.precision or sound_precision(trainer.accelerator)
        if trainer.max_epochs is None:
            trainer.max_epochs = 1 if trainer.max_steps == -1 and not trainer.max_time else -1
        settle_wandb(trainer.logger, self.run_folder)
        self._hardware = hardware_arguments(trainer)
        self._checkpoint = self._find_checkpoint(settings.ckpt_path)
        self._to_load: str | None = None
        if self.subcommand == "fit" and self._checkpoint and not settings.model.revision:
            description = Adapter.open(self._checkpoint).description
            if description.base == settings.model.name_or_path:
                settings.model.revision = description.settings.get("base_revision")
        if self.subcommand != "fit":
            self._choose_weights()
            settings.model.predictions_path = settings.get("output") or settings.model.predictions_path
        self._state = read_state(self._checkpoint) if self._checkpoint and self.subcommand == "fit" else None

    def _find_checkpoint(self, given: str | None) -> Path | None:
        if given == "best":
            return Checkpointer.best_in(self.run_folder.path)
        is_fit = self.subcommand == "fit"
        if given == "last" or not given and is_fit and not self.settings.trainer.fast_dev_run:
            newest = Checkpointer.newest(self.run_folder.path)
            if given and not newest:
                missing = f"--ckpt_path is last, and {self.run_folder.checkpoints} has no checkpoint."
                require(is_fit, f"{missing} Check trainer.default_root_dir, or leave --ckpt_path out.")
                say(f"{missing} Training starts from the beginning.")
            return newest
        return Path(given).expanduser() if given else None

    def _choose_weights(self) -> None:
        """With the config of a finished run, it is that run's result that the user wants scored."""
        model, result = self.settings.model, self.run_folder.result
        source = self._checkpoint
        if source:
            Adapter.open(source)
        elif model.merge_adapter or not self._wants_named_weights():
            source = result if (result / DESCRIPTION).is_file() else Checkpointer.newest(self.run_folder.path)
        if not source:
            return
        if self.subcommand != "predict" and (checkpoint := self._with_its_reference(source)):
            self._to_load = str(checkpoint)
            return
        is_base = not (model.merge_adapter or Adapter.is_at(Path(model.name_or_path)))
        if Adapter.is_at(source):
            model.base = model.name_or_path if is_base and Path(model.name_or_path).is_dir() else model.base
        else:
            model.base, model.config_overrides = None, {}
        model.name_or_path, model.merge_adapter, model.revision = str(source), False, None

    def _with_its_reference(self, source: Path) -> Path | None:
        """A pair's scores are against the weights that the run started from, so those load first."""
        description = read_description(source / DESCRIPTION) if (source / DESCRIPTION).is_file() else Description()
        if not description.settings.get("uses_reference"):
            return None
        folder = source if (source / STATE).is_file() else step_folder(self.run_folder.checkpoints, description.step)
        return folder if folder.is_dir() else None

    def _wants_named_weights(self) -> bool:
        """A trained folder in a run's own config is only where that run started."""
        name = self.settings.model.name_or_path
        is_trained = (Path(name) / DESCRIPTION).is_file() or Adapter.is_at(Path(name))
        started_from = self._saved_config().get("model", {}).get("name_or_path")
        return is_trained and (self._names_the_model or started_from != name)

    def _saved_config(self) -> dict[str, Any]:
        """Empty unless a run wrote one."""
        with suppress(OSError, ValueError, yaml.YAMLError):
            text = self.run_folder.config.read_text(encoding="utf-8")
            if text.startswith(CONFIG_HEADER) and isinstance(saved := yaml.safe_load(text), dict):
                return saved
        return {}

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
        is_first = self.trainer.is_global_zero
        with self.run_folder.exclusive() if is_first else nullcontext():
            if self._checkpoint:
                self.model.split_rule = Adapter.open(self._checkpoint).description.split_rule
            run = self._check("fit", self.run_folder.config)
            if self.settings.test_after_fit:
                self._check("test")
            self.settings.ckpt_path = None
            config = self._parser("fit").dump(self.settings, skip_none=False)
            changes = changed_settings(self._saved_config(), yaml.safe_load(config)) if self._state else {}
            step = self._state["step"] if self._state else 0
            if self._state and self._is_finished(run, self._state):
                self._say_finished(step, changes)
                return
            if is_first and run.is_real:
                continue_wandb(self.trainer.loggers, self.run_folder, resumes=bool(self._state))
                self.run_folder.write_config(config, step)
                # The run names the others itself, from the checkpoint.
                known = (self._state or {}).get("settings") or {"model": run.adjustable()["model"]}
                covered = tuple(f"{section}.{key}" for section, keys in known.items() for key in keys)
                others = {key: change for key, change in changes.items() if not key.startswith(covered)}
                self.run_folder.record_changes(step, others)
            self.trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=self._checkpoint)
            if self.settings.test_after_fit:
                is_earlier = 0 < self.model.run.result_step < self.trainer.global_step
                self._score("test", self.checkpointer.best_model_path if is_earlier else None)

    def validate(self, **kwargs: Any) -> None:
        self._score("validate", self._to_load)

    def test(self, **kwargs: Any) -> None:
        self._score("test", self._to_load)

    def predict(self, **kwargs: Any) -> None:
        self._check("predict")
        self.trainer.predict(self.model, datamodule=self.datamodule, return_predictions=False)

    def _score(self, stage: str, weights: str | None = None) -> None:
        self._check(stage, self.run_folder.report)
        [scores] = getattr(self.trainer, stage)(
            self.model, datamodule=self.datamodule, ckpt_path=weights, verbose=False
        )
        say(printable(table([[name, f"{value:.4f}"] for name, value in scores.items()])))
        if self.trainer.is_global_zero and not self.settings.trainer.fast_dev_run:
            write_report(self.run_folder.path)

    def _say_finished(self, step: int, changes: dict[str, tuple[Any, Any]]) -> None:
        lines = [f"The run in {self.run_folder.path} is finished, after step {step}. No file was changed."]
        if changes:
            lines.append("These settings differ from the run's, and have not been applied:")
            lines += [f"  {setting} was {was}, and is {now}" for setting, (was, now) in changes.items()]
            lines.append("Raise trainer.max_steps or max_epochs to train on, or set another trainer.default_root_dir.")
        say(printable("\n".join(lines)))

    def _check(self, stage: str, *also_written: Path) -> Run:
        """Before the rendezvous, so that a slow index times nobody out and a mistake is reported once."""
        self.model.trainer = self.trainer
        self.datamodule.ready(self.model, stage)
        run = self.model.new_run(stage, self.datamodule)
        run.claim_files(*also_written)
        return run

    def _is_finished(self, run: Run, state: dict[str, Any]) -> bool:
        """Also refuses a checkpoint of another run."""
        pace = Pace(self.trainer, self.datamodule.sampler().plan.steps_per_epoch)
        require_same_run(state, run.identity(pace.steps_per_epoch), self._checkpoint)
        saved = state["callbacks"].get(self.checkpointer.state_key)
        if saved:
            self.checkpointer.load_state_dict(saved)
        result = self.run_folder.result / DESCRIPTION
        is_over = state["step"] >= pace.total_steps or self.checkpointer.has_stopped_early
        if not is_over:
            require_optimizer_state(state, self._checkpoint)
        return is_over and result.is_file() and read_description(result).step == self.checkpointer.result_step

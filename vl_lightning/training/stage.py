"""One fit, validation, test or prediction: makes its callbacks, and gives each the few things that it uses."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor

from vl_lightning.checkpoint.format import Snapshot, require_same_run
from vl_lightning.checkpoint.io import SNAPSHOT
from vl_lightning.checkpoint.weights import weights_in
from vl_lightning.datamodule import VLDataModule
from vl_lightning.errors import require
from vl_lightning.files import file_digest
from vl_lightning.record import recorded_folder
from vl_lightning.rollouts import Setup
from vl_lightning.strategies.placement import from_every_rank, placement_of
from vl_lightning.strategies.reference import Reference
from vl_lightning.training.averaging import Averaging
from vl_lightning.training.evaluation import Evaluator
from vl_lightning.training.identity import describe_run
from vl_lightning.training.keeper import Keeper
from vl_lightning.training.loop_state import stage_of
from vl_lightning.training.needs import checkpoint_description
from vl_lightning.training.output import Output
from vl_lightning.training.predictions import PredictionWriter
from vl_lightning.training.preflight import check_setup
from vl_lightning.training.ranks import RankCheck
from vl_lightning.training.rates import Rates
from vl_lightning.training.remote_loggers import guard_loggers
from vl_lightning.training.result import ResultWriter, adapter_snapshot
from vl_lightning.training.resume import Continuation
from vl_lightning.training.settings import Settings
from vl_lightning.training.skips import Skips
from vl_lightning.training.startup import Startup
from vl_lightning.training.step import Step
from vl_lightning.training.step_log import StepLog
from vl_lightning.training.suspects import SuspectWriter
from vl_lightning.training.tally import Tally
from vl_lightning.training.trained import Trained
from vl_lightning.training.trainer_settings import TrainerSettings
from vl_lightning.tuning.adapter import WEIGHTS, Description, write_adapter

_DECIDE_THE_SCORES = ("the base model", "model.lora.alpha", "model.lora.rslora", "model.new_tokens")
_START = "the adapter to start from (model.name_or_path)"
_FOR_EVERY_STAGE = (RankCheck, Keeper, TrainerSettings, Startup)
_FOR_SOME = (Continuation, StepLog, Evaluator, Rates, PredictionWriter, SuspectWriter, ResultWriter)


class Stage:
    """`so_far` is the checkpoint that is about to load, or whether a fit goes on from the weights as they are."""

    def __init__(
        self, trainer: Trainer, settings: Settings, data: VLDataModule, trained: Trained, so_far: Path | bool
    ) -> None:
        self.trainer = trainer
        self._name = stage_of(trainer)
        self._settings = settings
        self._data = data
        self._trained = trained
        self._output = Output(trainer, settings.predictions_path)
        self._skips = Skips(data, self._name, self._output)
        self._states: dict[str, dict[str, Tensor]] = {}
        self.goes_on = self._name == "fit" and bool(so_far)
        self._has_checkpoint = isinstance(so_far, Path)
        self._so_far: Description | None = None
        if self.goes_on and isinstance(so_far, Path):
            self._so_far = checkpoint_description(so_far)
        elif self.goes_on:
            self._so_far = replace(trained.description, step=trainer.global_step)
        self.tally = Tally(step=trainer.global_step if self._name == "fit" else trained.origin.step)
        self.rates = Rates(settings, data, self.tally)
        self.continuation = Continuation(settings, data, trained, self.tally, self.rates, self._skips)

    def callbacks(self) -> list[Callback]:
        """In the order in which they must run."""
        settings = self._settings
        data = self._data
        trained = self._trained
        output = self._output
        guard_loggers(self.trainer)
        given = self.trainer.callbacks  # type: ignore[attr-defined]
        given[:] = [self._adapted(item) for item in given if not isinstance(item, _FOR_EVERY_STAGE + _FOR_SOME)]
        common = [
            RankCheck(),
            Keeper(output, data, trained, self._so_far),
            TrainerSettings(settings, data, trained, self.goes_on),
            Startup(settings, data, trained, self._skips, output),
        ]
        if self._name == "predict":
            return [*common, PredictionWriter(output, data, trained, self._skips)]
        evaluator = Evaluator(settings, data, trained, self.tally, self._skips, output)
        if self._name != "fit":
            return [*common, evaluator]
        step_log = StepLog(data, trained, self.tally, self._skips, output)
        suspect_writer = SuspectWriter(output, data, trained, self.goes_on and not self._has_checkpoint)
        result_writer = ResultWriter(output, data, trained, self.tally)
        return [*common, self.continuation, step_log, evaluator, self.rates, suspect_writer, result_writer]

    def _adapted(self, callback: Callback) -> Callback:
        inner = callback.inner if isinstance(callback, Averaging) else callback
        return Averaging(inner, self._trained) if isinstance(inner, WeightAveraging) else callback

    def begin(self, arguments: dict[str, Any]) -> None:
        """Once the data are set up. `arguments` are those of the module that its settings do not hold."""
        check_setup(self.trainer, self._settings, self._data)
        if self._name == "fit":
            start = self._trained.origin
            description = describe_run(self._output.folder, self._settings, self._data, start, self._so_far)
            self._trained.description = replace(description, arguments=arguments)
            self._start_engine()

    def _start_engine(self) -> None:
        rollouts = self._settings.objective.rollouts
        if not (rollouts and rollouts.engine):
            return
        tuning = self._data.needs.tuning
        setup = Setup(
            folder=self._output.folder.served,
            encoder=self._data.encoder,
            prompts=self._data.dataset("train"),
            temperature=rollouts.temperature,
            peft_config=tuning.targets.peft_config(tuning.spec.name),
            vision_modules=tuning.spec.family.vision_modules,
            rank=self.trainer.global_rank,
            from_every_rank=from_every_rank,
        )
        rollouts.engine.start(setup)
        rollouts.owes_comparison = True

    def step(self, reference: Reference | None) -> Step:
        """For the split that the Trainer is at."""
        split = "train" if self.trainer.training else self._data.splits(self._name)[-1]
        state = self.continuation.objective_state if split == "train" else self._states.setdefault(split, {})
        placement = placement_of(self.trainer.strategy)
        network = self._trained.network
        return Step(split, network, self._settings, self._data, placement, reference, self.tally, state, self._save)

    def _save(self, folder: Path) -> None:
        """The present weights, for an engine."""
        require(not any(from_every_rank(Path(folder).exists())), f"{folder} exists. Save each step's weights anew.")
        weights = self._trained.gathered(placement_of(self.trainer.strategy))
        if self.trainer.is_global_zero:
            snapshot = adapter_snapshot(self._trained, self._data.needs.tuning, weights, self.trainer.global_step, {})
            with recorded_folder(Path(folder)) as draft:
                write_adapter(draft, snapshot.weights, snapshot.peft_config, snapshot.description)
        self.trainer.strategy.barrier()

    def take_up(self, checkpoint: dict[str, Any], reference_start: Path | None) -> None:
        snapshot: Snapshot = checkpoint[SNAPSHOT]
        folder = Path(self.trainer.ckpt_path or "")
        if self._name == "fit":
            self.continuation.load(self.trainer, checkpoint)
            if self.continuation.resumed is None:
                return
            for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(callback, Averaging):
                    callback.take_up(snapshot.extras)
        else:
            identity = self._data.needs.tuning.identity()
            needed = {key: value for key, value in identity.items() if key.startswith(_DECIDE_THE_SCORES)}
            if self._settings.objective.uses_reference and self._name != "predict":
                needed[_START] = reference_start and file_digest(reference_start / WEIGHTS)
            require_same_run(snapshot.state, needed, folder)
            del checkpoint["callbacks"]  # scoring an old checkpoint must not make them forget a later best one
            self._trained.description = snapshot.description
            self.tally.step = snapshot.state["step"]
        self._trained.origin = replace(weights_in(folder), folder=folder.resolve())

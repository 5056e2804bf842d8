"""One fit, validation, test or prediction: all that its callbacks share."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from vl_lightning.checkpoint.format import Snapshot
from vl_lightning.checkpoint.optimizer_state import to_host
from vl_lightning.configured import described
from vl_lightning.data.layouts.reader import TEXT_AS_CAPTION
from vl_lightning.datamodule import VLDataModule
from vl_lightning.files import append_line, digest
from vl_lightning.metrics import Scorer
from vl_lightning.metrics.direction import lower_is_better
from vl_lightning.model.network import Network
from vl_lightning.objectives import Objective
from vl_lightning.options import Checkpointing, Generation, Optimizer, Scheduler
from vl_lightning.run_folder import RunFolder
from vl_lightning.strategies.placement import Placement, placement_of
from vl_lightning.training.history import History
from vl_lightning.training.row_scores import PackResult, RowScore
from vl_lightning.training.skips import Skips
from vl_lightning.tuning.assembly import own_state, stored_tensors, with_tied_copy
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.schedule import FollowsSchedule, Schedule


@dataclass(frozen=True)
class Settings:
    """Those of `VLModule` that do not decide which weights train."""

    objective: Objective
    optimizer: Optimizer
    scheduler: Scheduler
    generation: Generation
    scorer: Scorer
    activation_checkpointing: bool | Literal["auto"]
    score_untuned: bool
    token_loss_weight: float
    router_loss_weight: float
    predictions_path: str | None
    compile: bool | Literal["auto"]

    def stored(self) -> dict[str, Any]:
        """For the adapter's description and model card."""
        return {
            "objective": described(self.objective, "model.objective"),
            "optimizer": asdict(self.optimizer),
            "scheduler": asdict(self.scheduler),
            "generation": asdict(self.generation),
            "token_loss_weight": self.token_loss_weight,
            "router_loss_weight": self.router_loss_weight,
        }


class Weights(NamedTuple):
    """Which weights a module has."""

    name: str
    step: int
    folder: Path | None = None
    """Where they were loaded from, or the run that trained them."""


@dataclass
class Run:
    trainer: Trainer
    stage: str
    settings: Settings
    tuning: Tuning
    data: VLDataModule
    checkpointing: Checkpointing | None
    """Those of the trainer's `Checkpointer`."""
    loaded: Weights
    """Those that the module had at the start, or got from a checkpoint."""
    model_paths: list[Path]
    """The folders that the module reads."""

    resumed: Snapshot | None = None
    """The checkpoint that was loaded, until training has taken up its state."""
    packs: list[PackResult] = field(default_factory=list)
    """Of the optimizer step in progress."""
    figures: dict[str, float] = field(default_factory=dict)
    """What the objective has logged for that step."""
    logged: dict[str, list[tuple[Any, int]]] = field(default_factory=dict)
    """What the user has passed to `self.log` since it was last recorded, each value with its rows."""
    objective_states: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """By split."""
    averages: dict[str, Tensor] = field(default_factory=dict)
    """With weight averaging: what is saved in place of the weights."""
    latest: dict[str, float] = field(default_factory=dict)
    """What the last step logged."""
    scores: dict[str, float] = field(default_factory=dict)
    """Of the last validation or test."""
    rows_in_batch: int = 1
    trained_steps: int = 0
    result_step: int = 0
    """The checkpoint that is to become the result."""

    def __post_init__(self) -> None:
        self.folder = RunFolder(self.trainer.default_root_dir)
        self.placement: Placement = placement_of(self.trainer.strategy)

    @property
    def network(self) -> Network:
        """Lightning loads the weights after `setup`."""
        return cast(Network, self.trainer.lightning_module.network)

    def tensors(self) -> dict[str, Tensor]:
        """All that is saved, under the adapter's names."""
        return stored_tensors(self.network) | own_state(self.trainer.lightning_module, self.network)

    @property
    def is_real(self) -> bool:
        """False in a `fast_dev_run`, which leaves no files."""
        return not self.trainer.fast_dev_run  # type: ignore[attr-defined]

    @property
    def writes(self) -> bool:
        """Whether this process writes the run's files."""
        return self.trainer.is_global_zero and self.is_real

    @property
    def step(self) -> int:
        """The steps that the weights have been trained for."""
        if self.stage != "fit":
            return self.loaded.step
        return self.resumed.state["step"] if self.resumed else self.trainer.global_step

    @property
    def origin(self) -> Weights:
        """Of the weights as they are now."""
        if self.stage != "fit" or not self.trained_steps:
            return self.loaded
        name = f"the weights trained in {self.folder.path}, after step {self.trained_steps}"
        return Weights(name, self.trained_steps, self.folder.path)

    @property
    def predictions_path(self) -> Path:
        default = self.folder.test_predictions if self.stage == "test" else self.folder.predictions
        return Path(self.settings.predictions_path or default).expanduser()

    def claim_files(self, *others: Path) -> None:
        """Raises UserError if the run would replace something of the user's."""
        paths = [*self.folder.written_by(self.stage), *others]
        if self.stage in ("test", "predict"):
            paths.append(self.predictions_path)
        if self.is_real or self.stage == "predict":
            self.folder.claim(paths, [*self.data.paths(), *self.model_paths])

    def record_evaluation(self, split: str, rows: int) -> None:
        dataset, sources = self.data.dataset(split), self.data.sources[split] or self.data.sources["train"]
        names = [str(source.path) + " (held out)" * (not self.data.sources[split]) for source in sources]
        line = {"split": split, "weights": self.origin.name, "step": self.step, "sources": names, "rows": rows}
        line["fingerprint"] = digest(dataset.fingerprint, dataset.media_fingerprint)
        line["predictions"] = None if split == "val" else str(self.predictions_path)
        append_line(self.folder.evaluations, line | {"scores": self.scores})

    def row_scores(self, row: RowScore) -> dict[str, float]:
        """Those of the built-in metrics and of the heads."""
        scores = self.settings.scorer.row_scores(row.scored_answer) if row.scored_answer else {}
        return scores | self.network.heads.scores(row.head_predictions, row.targets)

    def falls(self, metric: str, mode: str) -> bool:
        """Whether lower is better."""
        return lower_is_better(metric, self.settings.scorer.lower_is_better) if mode == "auto" else mode == "min"

    @cached_property
    def schedule(self) -> Schedule:
        options = self.settings.scheduler
        return Schedule(options, self.data.pace.total_steps, self.falls(options.monitor, options.mode))

    @cached_property
    def skips(self) -> Skips:
        return Skips(self.data, self.stage, self.folder.skipped if self.trainer.is_global_zero else None)

    @cached_property
    def history(self) -> History:
        return History(self.trainer)

    @cached_property
    def knows_captions(self) -> bool:
        """Whether this fit, or one before it, learns a record's `text` as the answer."""
        return self.data.needs.knows_captions or TEXT_AS_CAPTION in self.data.dataset("train").notes

    def set_rates(self) -> None:
        """Puts the schedule's present rates into the optimizer, after a resume or a cut."""
        for scheduler in (config.scheduler for config in self.trainer.lr_scheduler_configs):
            if isinstance(scheduler, FollowsSchedule):
                scheduler.last_epoch = step = self.trainer.global_step
                for group, peak in zip(self.trainer.optimizers[0].param_groups, scheduler.base_lrs, strict=True):
                    group["lr"] = peak * self.schedule.factor(step)

    def identity(self, steps_per_epoch: int) -> dict[str, Any]:
        """What must stay the same for a run to resume. The keys are part of the checkpoint's format."""
        own = {
            "model.objective": described(self.settings.objective, "model.objective"),
            "model.optimizer.name": self.settings.optimizer.name,
            "steps in an epoch": steps_per_epoch,
        }
        if self.tuning.spec.random_weights:  # ZeRO-3 builds the model sharded, and so draws other weights
            is_zero_3 = getattr(self.trainer.strategy, "zero_stage_3", False)
            own["the random base (drawn anew under ZeRO-3; see trainer.strategy)"] = is_zero_3
        return self.tuning.identity() | self.data.identity() | own

    def adjustable(self) -> dict[str, Any]:
        """The settings that change what is learned and may change on a resume, as JSON values."""
        trainer, data = self.trainer, self.data
        names = ("precision", "gradient_clip_val", "max_steps", "max_epochs")
        settings = {
            "model": self.settings.stored(),
            "data": {"on_error": data.on_error, "transform": data.transform and data.transform.name},
            "trainer": {name: getattr(trainer, name) for name in names},
        }
        return json.loads(json.dumps(settings, default=str))

    def scored_on(self) -> str:
        """Validation scores can be compared while this stays the same."""
        rows = self.data.dataset("val") if self.data.has("val") else None
        generation = self.settings.generation if "val" in self.data.needs.generation else None
        return digest(rows and (rows.fingerprint, rows.media_fingerprint), generation)

    def weights(self) -> dict[str, Tensor]:
        """Only what trains, whole, under the adapter's names. With several ranks all call this, and rank 0 gets it."""
        weights = {}
        for name, tensor in (self.tensors() | self.averages).items():
            whole = self.placement.gather(tensor)
            if self.trainer.is_global_zero:
                weights[name] = to_host(whole)
        return weights

    def adapter(self, weights: dict[str, Tensor]) -> Snapshot:
        """With no training state."""
        settings = self.settings.stored() | {"global_batch_size": self.data.global_batch_size}
        settings["split_rule"] = self.data.needs.split_rule
        if self.settings.objective.uses_reference:
            settings["uses_reference"] = True
        if self.knows_captions:
            settings["text_is_caption"] = True
        description = self.tuning.description(settings, self.trainer.global_step, self.scores)
        peft_config = self.tuning.targets.peft_config(self.tuning.spec.name)
        return Snapshot(with_tied_copy(self.network, weights), peft_config, description, None, {})


class RunCallback(Callback):
    """The module's `setup` gives the run to each of these. They share state through it alone."""

    run: Run

    def begin(self, run: Run) -> None:
        self.run = run

"""What a run puts into a checkpoint, and how it takes that up again."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor

from vl_lightning.checkpoint.format import Snapshot, require_optimizer_state, require_same_run
from vl_lightning.checkpoint.io import EXTRAS, SNAPSHOT
from vl_lightning.checkpoint.optimizer_state import gather_optimizer, learned_group_values, restore_optimizer
from vl_lightning.console import say
from vl_lightning.datamodule import VLDataModule
from vl_lightning.migrations.rows import settled_state, why_scores_differ
from vl_lightning.run_folder import changed_settings
from vl_lightning.strategies.placement import placement_of
from vl_lightning.training import own_schedulers
from vl_lightning.training.checkpointer import best_checkpoint
from vl_lightning.training.identity import adjustable_settings, run_identity, scored_on
from vl_lightning.training.loop_state import is_validation_due, loop_state
from vl_lightning.training.output import Output
from vl_lightning.training.rates import Rates
from vl_lightning.training.result import adapter_snapshot
from vl_lightning.training.settings import Settings
from vl_lightning.training.skips import Skips
from vl_lightning.training.stopping import for_a_new_job, stock_callback_has_stopped
from vl_lightning.training.tally import Tally
from vl_lightning.training.trained import Trained

_OBJECTIVE = "objective."
_SKIPS = "Skips"  # among the callbacks in state.json


def resumable_state(
    state: dict[str, Any], identity: dict[str, Any], data: VLDataModule, checkpoint: Path
) -> tuple[dict[str, Any], bool]:
    """Refuses the checkpoint of another run. Also says whether this release reads the run's rows otherwise."""
    state, is_reread = settled_state(state, identity, data.dataset("train"), checkpoint, data.needs.earlier.stored)
    require_same_run(state, identity, checkpoint)
    return state, is_reread


class Continuation(Callback):
    """The module calls `save` and `load`, as Lightning leaves callbacks out of some checkpoints."""

    def __init__(
        self, settings: Settings, data: VLDataModule, trained: Trained, tally: Tally, rates: Rates, skips: Skips
    ) -> None:
        self._settings = settings
        self._data = data
        self._trained = trained
        self._tally = tally
        self._rates = rates
        self._skips = skips
        self.resumed: Snapshot | None = None
        """Until training has taken up its state."""
        self.objective_state: dict[str, Tensor] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Taken now, since a checkpoint may be saved after the data module has gone on to other rows."""
        self._pace = self._data.pace
        self._tuning = self._data.needs.tuning
        self._identity = run_identity(trainer, self._settings, self._data, self._pace.steps_per_epoch)
        self._adjustable = adjustable_settings(trainer, self._settings, self._data)
        self._scored_on = scored_on(self._settings, self._data)

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        placement = placement_of(trainer.strategy)
        weights = self._trained.last_step or checkpoint["state_dict"]
        snapshot = adapter_snapshot(self._trained, self._tuning, weights, trainer.global_step, self._tally.scores)
        if "optimizer_states" in checkpoint:
            snapshot.optimizer = gather_optimizer(placement, self._trained.in_optimizer(placement))
            of_objective = {_OBJECTIVE + name: value for name, value in self.objective_state.items()}
            snapshot.extras = checkpoint.get(EXTRAS, {}) | of_objective | self._trained.row_losses.state_dict()
        epoch, done = self._pace.position()
        stateful = [*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks]
        callbacks = checkpoint.get("callbacks") or {item.state_key: item.state_dict() for item in stateful}
        best = best_checkpoint(trainer)
        snapshot.state = {
            "step": trainer.global_step,
            "epoch": epoch,
            "step_in_epoch": done,
            "best": best and best.name,
            "validation_due": is_validation_due(trainer),
            "identity": self._identity,
            "settings": self._adjustable,
            "scored_on": self._scored_on,
            "schedule": self._rates.schedule.state_dict(),
            "plateau_schedulers": own_schedulers.plateau_states(trainer),
            "group_values": learned_group_values(trainer.optimizers[0]),
            "loss_scale": placement.loss_scale,
            "callbacks": callbacks | {_SKIPS: self._skips.state_dict()},
        }
        checkpoint[SNAPSHOT] = snapshot

    def load(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        snapshot: Snapshot = checkpoint[SNAPSHOT]
        step = snapshot.state["step"]
        folder = Path(trainer.ckpt_path or "")
        checkpoint["loops"] = loop_state(trainer, step, self._pace.steps_per_epoch)
        if folder.name.startswith(".lr_find"):  # the Tuner puts back the weights that it started from
            del checkpoint["callbacks"]
            return
        state, is_reread = resumable_state(snapshot.state, self._identity, self._data, folder)
        callbacks = checkpoint["callbacks"] = for_a_new_job(trainer, state["callbacks"])
        skipped = callbacks.pop(_SKIPS, {})
        if is_reread:  # all of these go by the rows' numbers
            say(
                "This release reads some of the run's rows otherwise than the one that began it (see CHANGELOG.md). "
                "The run goes on under the corrected reading, and keeps the rows that it held out."
            )
        else:
            self._skips.load_state_dict(skipped)
            if trainer.is_global_zero:
                self._trained.row_losses.load_state_dict(snapshot.extras)
            saved = {name: value for name, value in snapshot.extras.items() if name.startswith(_OBJECTIVE)}
            self.objective_state |= {name.removeprefix(_OBJECTIVE): value for name, value in saved.items()}
        self.resumed = replace(snapshot, state=state)
        self._tally.step = step
        self._tally.scores = snapshot.description.metrics
        trainer.should_stop |= stock_callback_has_stopped(trainer, callbacks)
        if step < self._pace.total_steps:
            self._restart_searches(state, callbacks)

    def _restart_searches(self, state: dict[str, Any], callbacks: dict[str, Any]) -> None:
        """Where new scores cannot be held against the best so far."""
        saved = callbacks.get("Checkpointer", {}).get("best", {})
        searches = [(saved.get("metric"), saved, {"value": None, "waited": 0, "step": None, "loss": None})]
        if self._settings.scheduler.name == "plateau":
            searches.append((self._settings.scheduler.monitor, state["schedule"], {"best": None, "waited": 0}))
        val = self._data.dataset("val") if self._data.has("val") else None
        for metric, search, start in searches:
            if not metric:
                continue
            reason = why_scores_differ(state, metric, val, "val" in self._data.needs.generates)
            if reason is None and state["scored_on"] != self._scored_on:
                reason = "The validation rows or generation settings have changed"
            if reason:
                say(f"{reason}, so the search for the best {metric} starts anew.")
                search |= start
                self._tally.scores = {}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        snapshot = self.resumed
        self.resumed = None
        if snapshot:
            self._restore(trainer, snapshot)
        self._rates.apply(trainer)
        if snapshot and snapshot.state["validation_due"] and trainer.enable_validation:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True

    def _restore(self, trainer: Trainer, snapshot: Snapshot) -> None:
        """Only now has every strategy an optimizer."""
        state = snapshot.state
        placement = placement_of(trainer.strategy)
        require_optimizer_state(state, trainer.ckpt_path)
        restore_optimizer(placement, self._trained.in_optimizer(placement), snapshot)
        self._rates.schedule.load_state_dict(state["schedule"])
        own_schedulers.catch_up(trainer, state["plateau_schedulers"], self._pace.steps_per_epoch)
        output = Output(trainer)
        if output.writes:
            earlier = state["settings"] or {"model": snapshot.description.settings}
            output.folder.record_changes(state["step"], changed_settings(earlier, self._adjustable))
        say(f"Resuming from {trainer.ckpt_path}, after step {trainer.global_step}.")
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and callback._every_n_train_steps:
                callback._last_global_step_saved = trainer.global_step  # or the next pack saves this step again

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.fit_loop._restarting = False  # or Lightning would not step a plateau scheduler after a resumed epoch

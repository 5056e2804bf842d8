"""What a run puts into a checkpoint, and how it takes that up again."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from vl_lightning.checkpoint.format import require_optimizer_state, require_same_run
from vl_lightning.checkpoint.io import EXTRAS, SNAPSHOT
from vl_lightning.checkpoint.optimizer_state import gather_optimizer, learned_group_values, restore_optimizer
from vl_lightning.console import say
from vl_lightning.errors import require
from vl_lightning.run_folder import changed_settings
from vl_lightning.strategies.placement import from_every_rank
from vl_lightning.training import own_schedulers, skips
from vl_lightning.training.run import Run, RunCallback, Weights
from vl_lightning.tuning.assembly import trainable

_OBJECTIVE = "objective."


def add_snapshot(run: Run, checkpoint: dict[str, Any]) -> None:
    trainer, pace, snapshot = run.trainer, run.data.pace, run.adapter(checkpoint["state_dict"])
    if "optimizer_states" in checkpoint:
        snapshot.optimizer = gather_optimizer(run.placement, trainable(run.tensors()))
        of_objective = {_OBJECTIVE + name: value for name, value in run.objective_states.get("train", {}).items()}
        snapshot.extras = checkpoint.get(EXTRAS, {}) | of_objective
    epoch, done = pace.position()
    callbacks = checkpoint.get("callbacks") or {c.state_key: c.state_dict() for c in trainer.checkpoint_callbacks}
    snapshot.state = {
        "step": trainer.global_step,
        "epoch": epoch,
        "step_in_epoch": done,
        "validation_due": _is_validation_due(trainer),
        "identity": run.identity(pace.steps_per_epoch),
        "settings": run.adjustable(),
        "scored_on": run.scored_on(),
        "schedule": run.schedule.state_dict(),
        "plateau_schedulers": own_schedulers.plateau_states(trainer),
        "group_values": learned_group_values(trainer.optimizers[0]),
        "loss_scale": run.placement.loss_scale,
        "callbacks": callbacks | {skips.STATE_KEY: run.skips.state_dict()},
    }
    checkpoint[SNAPSHOT] = snapshot


def accept_snapshot(run: Run, checkpoint: dict[str, Any]) -> None:
    trainer = run.trainer
    snapshot = checkpoint[SNAPSHOT]
    step, folder = snapshot.state["step"], Path(trainer.ckpt_path or "")
    if folder.name.startswith(".lr_find"):  # the Tuner puts back the weights that it started from
        del checkpoint["callbacks"]
        checkpoint["loops"] = _loop_state(trainer, step, run.data.pace.steps_per_epoch)
        return
    run.resumed = snapshot
    run.loaded = Weights(f"the trained weights in {folder} (step {step})", step, folder)
    if run.stage != "fit":
        keys = ("the base model (model.name_or_path)", "model.lora.alpha", "model.lora.rslora", "model.new_tokens")
        identity = {key: value for key, value in run.tuning.identity().items() if key in keys}
        require_same_run(snapshot.state, identity, trainer.ckpt_path)
        del checkpoint["callbacks"]  # scoring an old checkpoint must not make them forget a later best one
        return
    steps_per_epoch = run.data.pace.steps_per_epoch
    require_same_run(snapshot.state, run.identity(steps_per_epoch), trainer.ckpt_path)
    checkpoint["loops"] = _loop_state(trainer, step, steps_per_epoch)
    run.skips.load_state_dict(checkpoint["callbacks"].pop(skips.STATE_KEY, {}))
    run.scores = snapshot.description.metrics
    saved_state = {name: value for name, value in snapshot.extras.items() if name.startswith(_OBJECTIVE)}
    run.objective_states["train"] = {name.removeprefix(_OBJECTIVE): value for name, value in saved_state.items()}
    if run.writes:
        earlier = snapshot.state.get("settings") or {"model": snapshot.description.settings}
        run.folder.record_changes(step, changed_settings(earlier, run.adjustable()))
    if snapshot.state.get("scored_on") not in (None, run.scored_on()):
        say("The validation rows or generation settings have changed, so the search for the best score starts anew.")
        snapshot.state["schedule"] |= {"best": None, "waited": 0}
        if saved := checkpoint["callbacks"].get("Checkpointer"):
            saved["best"] |= {"value": None, "waited": 0, "step": None}
        run.scores = {}


class Continuation(RunCallback):
    """Restores the optimizer once every strategy has one."""

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        own = (self.run.step, self.run.data.dataset("train").fingerprint, self.run.tuning.spec.revision)
        steps, rows, revisions = zip(*from_every_rank(own), strict=True)
        require(len(set(revisions)) == 1, "The ranks got different commits of the base model. Set model.revision.")
        require(len(set(rows)) == 1, "The ranks have different training rows. Give each the same, in the same order.")
        require(
            len(set(steps)) == 1,
            f"The ranks would resume from different steps: {sorted(set(steps))}. "
            "Put trainer.default_root_dir on a file system that all nodes share.",
        )

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        run = self.run
        snapshot, run.resumed = run.resumed, None
        if snapshot:
            require_optimizer_state(snapshot.state, trainer.ckpt_path)
            restore_optimizer(run.placement, trainable(run.tensors()), snapshot)
            run.schedule.load_state_dict(snapshot.state["schedule"])
            plateaus = snapshot.state.get("plateau_schedulers", [])
            own_schedulers.catch_up(trainer, plateaus, run.data.pace.steps_per_epoch)
            say(f"Resuming from {trainer.ckpt_path}, after step {trainer.global_step}.")
            for callback in trainer.checkpoint_callbacks:
                if isinstance(callback, ModelCheckpoint) and callback._every_n_train_steps:
                    callback._last_global_step_saved = trainer.global_step  # or the next pack saves this step again
        run.set_rates()
        if snapshot and snapshot.state["validation_due"] and trainer.enable_validation:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.fit_loop._restarting = False  # or Lightning would not step a plateau scheduler after a resumed epoch


def _is_validation_due(trainer: Trainer) -> bool:
    """Lightning's ModelCheckpoint saves by steps before it has validated that step."""
    loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    packs = loop.batch_progress.total
    is_in_a_step = packs.completed < packs.processed  # type: ignore[attr-defined]
    return fetcher is not None and is_in_a_step and loop._should_check_val_fx(fetcher)


def _loop_state(trainer: Trainer, step: int, steps_per_epoch: int) -> dict[str, Any]:
    """Lightning's counters after `step` steps. They count packs, so they are made anew for the present accumulation."""
    epoch, done = divmod(step, steps_per_epoch)
    state, packs = trainer.fit_loop.state_dict(), trainer.accumulate_grad_batches

    def fill(progress: dict[str, Any], total: int, current: int) -> None:
        progress["total"] = dict.fromkeys(progress["total"], total)
        progress["current"] = dict.fromkeys(progress["current"], current)

    fill(state["epoch_loop.batch_progress"], step * packs, done * packs)
    fill(state["epoch_loop.scheduler_progress"], step, done)
    for progress in state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"].values():
        fill(progress, step, done)
    fill(state["epoch_progress"], epoch, epoch)
    for counts in state["epoch_progress"].values():
        counts["ready"] = counts["started"] = epoch + (done > 0)
    state["epoch_loop.state_dict"]["_batches_that_stepped"] = step
    return {"fit_loop": state}

"""Refuses combinations that cannot work, before the weights load."""

from lightning.pytorch import Trainer, callbacks

from vl_lightning.datamodule import VLDataModule
from vl_lightning.errors import did_you_mean, require
from vl_lightning.metrics.direction import is_of_one_part
from vl_lightning.objectives import SFT
from vl_lightning.strategies.placement import placement_of
from vl_lightning.training.checkpointer import checkpointer_of
from vl_lightning.training.episode_check import require_playable
from vl_lightning.training.precision import base_dtype
from vl_lightning.training.reward_check import score_references, try_judges
from vl_lightning.training.settings import Settings
from vl_lightning.tuning.schedule import Schedule

_ROWS_TO_REWARD = 16
_REFUSED_CALLBACKS = {
    callbacks.GradientAccumulationScheduler: "a step's size is data.global_batch_size, whatever the accumulation",
    callbacks.BatchSizeFinder: "data.global_batch_size does not decide the memory. Use `vl-lightning check`",
    callbacks.StochasticWeightAveraging: "it would copy the base and replace the schedule. Use WeightAveraging",
    callbacks.BaseFinetuning: "what trains is settled before the weights load. Use model.train and model.lora",
    callbacks.ModelPruning: "the frozen base is not saved, so its pruning would be lost",
}


def check_callbacks(trainer: Trainer) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        reason = next((text for kind, text in _REFUSED_CALLBACKS.items() if isinstance(callback, kind)), None)
        if isinstance(callback, callbacks.LearningRateFinder) and not callback._early_exit:
            reason = "the schedule is made before it runs. Call Tuner(trainer).lr_find, and then fit"
        if isinstance(callback, callbacks.WeightAveraging) and placement_of(trainer.strategy).shards_optimizer:
            reason = "it cannot average sharded weights. Use one device or ddp"
        require(not reason, f"{type(callback).__name__} cannot be used here: {reason}.")


def check_setup(trainer: Trainer, settings: Settings, data: VLDataModule) -> None:
    base_dtype(trainer)
    tuning = data.needs.tuning
    spec = tuning.spec
    placement = placement_of(trainer.strategy)
    targets = tuning.targets
    if not spec.random_weights:
        spec.weight_files()
    if teacher := data.needs.teacher:
        teacher.identity()  # reads its files and finds its adapter's layers, which ZeRO-3 would do sharded later
    require(
        not (tuning.is_quantized and placement.shards_optimizer),
        "Quantized weights cannot be used with ZeRO or FSDP. Use trainer.strategy ddp, or remove model.quantization.",
    )
    require(
        "bitsandbytes" not in settings.optimizer.name.replace("8bit", "bitsandbytes") or not placement.shards_optimizer,
        "8-bit optimizer state cannot be sharded. Use model.optimizer.name adamw, or trainer.strategy ddp.",
    )
    require(
        placement.can_resize or max(tuning.token_pieces, default=0) < spec.config.text_config.vocab_size,
        "The new tokens do not fit in the embedding's spare rows, and FSDP cannot enlarge it. Use ZeRO-3, or fewer.",
    )
    require(
        not settings.router_loss_weight or spec.family.moe,
        f"model.router_loss_weight is set, but {spec.name} has no router.",
    )
    _check_scoring(trainer, settings, data)
    if trainer.state.fn != "fit":
        return
    require(
        targets.lora or targets.full_modules or targets.full_tensors or targets.token_ids or tuning.heads,
        "Nothing is set to train.",
    )
    require(
        trainer.lightning_module.automatic_optimization,
        "Manual optimization cannot be used here: the kit counts, saves and resumes by Lightning's optimizer steps.",
    )
    Schedule(settings.scheduler, data.pace.total_steps)
    require(data.has("val") or not settings.score_untuned, "model.score_untuned needs data.val or data.val_fraction.")
    if settings.scheduler.name == "plateau":
        _check_monitor(trainer, settings, data, settings.scheduler.monitor, "model.scheduler.monitor")
    checkpointer = checkpointer_of(trainer)
    if checkpointer and checkpointer.options.monitor:
        _check_monitor(trainer, settings, data, checkpointer.options.monitor, "checkpoint.monitor")


def _check_scoring(trainer: Trainer, settings: Settings, data: VLDataModule) -> None:
    splits = {"fit": ["train", "val"], "validate": ["val"], "test": ["test"]}.get(trainer.state.fn or "", [])
    for split in filter(data.has, splits):
        if settings.objective.rollouts:
            require_playable(settings.objective.rollouts, data, split)
            score_references(settings.objective.rollouts, data.dataset(split), _ROWS_TO_REWARD)
        if split != "train":
            try_judges(settings.scorer, data.dataset(split))


def _check_monitor(trainer: Trainer, settings: Settings, data: VLDataModule, metric: str, key: str) -> None:
    """The scores of a head, a subclass, another objective or a `score_by` are known only once there are some."""
    require(data.has("val"), f"{key} needs data.val or data.val_fraction.")
    sources = data.sources["val"] or data.sources["train"]
    hooks = ("terms", "validation_step", "on_validation_epoch_end")
    owners = [getattr(type(trainer.lightning_module), hook).__module__ for hook in hooks]
    is_subclass = not all(owner.startswith(("vl_lightning.", "lightning.")) for owner in owners)
    if is_subclass or not isinstance(settings.objective, SFT) or any(source.score_by for source in sources):
        return
    prefixes = ["val/", *(f"val/{name}/" for name in data.dataset("val").source_names)]
    known = [prefix + name for prefix in prefixes for name in ("loss", "token_accuracy", *settings.scorer.names)]
    of_heads = tuple(f"{prefix}{head}/" for prefix in prefixes for head in data.needs.tuning.heads)
    require(
        metric in known or metric.startswith(of_heads) or is_of_one_part(metric) and metric.rpartition("/")[0] in known,
        f"{key} is {metric!r}, which this run does not log.{did_you_mean(metric, known)} Add it to model.metrics, "
        f"or use one of: {', '.join(known)}.",
    )

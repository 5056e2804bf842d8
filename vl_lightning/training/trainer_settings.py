"""The one place that adjusts the Trainer. Users count optimizer steps, and Lightning counts packs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from vl_lightning.checkpoint.io import AdapterCheckpointIO
from vl_lightning.datamodule import VLDataModule
from vl_lightning.errors import require
from vl_lightning.strategies.placement import placement_of
from vl_lightning.training.checkpointer import checkpointer_of
from vl_lightning.training.loop_state import stage_of
from vl_lightning.training.network_setup import load_subclass_tensors, open_feature_cache, set_up_blocks
from vl_lightning.training.settings import Settings
from vl_lightning.training.trained import Trained


class TrainerSettings(Callback):
    """What it changes for a stage, it puts back afterwards, so that the Trainer can be used again."""

    def __init__(self, settings: Settings, data: VLDataModule, trained: Trained, resumes: bool) -> None:
        self._settings = settings
        self._data = data
        self._trained = trained
        self._resumes = resumes
        self._changes = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        if not isinstance(strategy.checkpoint_io, AdapterCheckpointIO):
            strategy.checkpoint_io = AdapterCheckpointIO()
        if placement_of(strategy).shards_optimizer:  # their weights are refilled in place, which inference mode forbids
            for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
                loop.inference_mode = False
        self._set(strategy, setup=partial(self._set_up_strategy, strategy.setup))
        if trainer.world_size > 1:
            self._set(strategy, teardown=partial(_teardown_in_place, strategy, strategy.teardown))
        if stage == "predict" or stage == "fit" and checkpointer_of(trainer):
            self._set(trainer, _signal_connector=_NoHandlers(trainer))
        if stage != "fit":
            return
        fault = self._data.needs.tuning.spec.family.gradient_fault(strategy.root_device)
        require(not fault, str(fault))
        if not self._data.has("val"):
            self._set(trainer, limit_val_batches=0)
        if self._resumes:
            self._set(trainer, num_sanity_val_steps=0)
        elif self._settings.score_untuned:
            self._set(trainer, num_sanity_val_steps=float("inf"))
        self._count_in_packs(trainer, self._data.pace.steps_per_epoch, self._data.train_sampler.accumulation)

    def _set_up_strategy(self, stock: Callable[[Trainer], None], trainer: Trainer) -> None:
        """Only now has a subclass's `configure_model` ended. No hook comes here, nor all of ours in `lr_find`."""
        module = trainer.lightning_module
        load_subclass_tensors(module, self._trained, self._data.needs.tuning.spec, placement_of(trainer.strategy))
        stock(trainer)
        open_feature_cache(trainer, self._trained.network, self._data, stage_of(trainer))
        if trainer.state.fn == "fit":
            require(len(trainer.optimizers) == 1, "configure_optimizers must give one optimizer.")
            set_up_blocks(trainer, self._trained.network, self._settings, self._data)

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        """The last step is validated in whichever epoch it falls. Else the result has no scores or calibration."""
        is_last = trainer.should_stop or trainer.global_step >= self._data.pace.total_steps
        if is_last and trainer.check_val_every_n_epoch not in (None, 1):
            self._set(trainer, check_val_every_n_epoch=1)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._changes.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if isinstance(trainer._signal_connector, _NoHandlers):
            trainer._signal_connector.teardown()
        self._changes.close()

    def _count_in_packs(self, trainer: Trainer, steps_per_epoch: int, packs: int) -> None:
        require(
            getattr(trainer, "_val_check_time_interval", None) is None,
            "Ranks cannot agree on a trainer.val_check_interval in time. Give it in steps, or as a share of the epoch.",
        )
        interval = trainer.val_check_interval
        steps = steps_per_epoch
        if isinstance(interval, float):
            steps = max(1, int(interval * steps_per_epoch))
        elif interval is not None and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            steps = interval
            self._set(trainer, check_val_every_n_epoch=None)  # so that it counts across epochs
        self._set(trainer, accumulate_grad_batches=packs, val_check_interval=steps * packs)
        if trainer.limit_train_batches != 0:
            self._set(trainer, limit_train_batches=steps_per_epoch * packs)

    def _set(self, owner: object, **values: object) -> None:
        self._changes.enter_context(_replaced(owner, **values))


@contextmanager
def _replaced(owner: object, **values: object) -> Iterator[None]:
    """Attributes or methods of one object, for the length of the block."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


def _teardown_in_place(strategy: Strategy, stock: Callable[[], None]) -> None:
    """Lightning would copy every rank's model and optimizer into the memory of their one host."""
    module = strategy.lightning_module
    with _replaced(module, cpu=lambda: module), _replaced(strategy, _optimizers=[]):
        stock()


class _NoHandlers(_SignalConnector):
    """Lightning's handlers save and run collectives at whatever moment the signal comes, which hangs the ranks."""

    def register_signal_handlers(self) -> None:
        self._original_handlers = self._get_current_signal_handlers()

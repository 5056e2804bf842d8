"""The one place that adjusts the Trainer. Users count optimizer steps, and Lightning counts packs."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from vl_lightning.checkpoint.io import AdapterCheckpointIO
from vl_lightning.errors import require
from vl_lightning.training.network_setup import load_own_tensors, set_up_blocks
from vl_lightning.training.run import Run, RunCallback


class TrainerSettings(RunCallback):
    """What it changes for a fit, it puts back afterwards, so that the Trainer can be used again."""

    def __init__(self) -> None:
        self._given: dict[str, object] = {}
        self._patches = ExitStack()

    def begin(self, run: Run) -> None:
        super().begin(run)
        trainer = run.trainer
        if not isinstance(trainer.strategy.checkpoint_io, AdapterCheckpointIO):
            trainer.strategy.checkpoint_io = AdapterCheckpointIO()
        if run.placement.shards_optimizer:  # sharded weights are refilled in place, which inference mode forbids
            for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
                loop.inference_mode = False
        self._patches.enter_context(
            patch.object(trainer.strategy, "setup", partial(self._setup, trainer.strategy.setup))
        )
        if trainer.world_size > 1:
            stay = partial(_teardown_in_place, trainer.strategy, trainer.strategy.teardown)
            self._patches.enter_context(patch.object(trainer.strategy, "teardown", stay))
        if run.stage != "fit":
            return
        if run.checkpointing:
            trainer._signal_connector = _NoHandlersInFit(trainer)
        if not run.data.has("val"):
            self._set(limit_val_batches=0)
        self._count_in_packs(trainer, run.data.pace.steps_per_epoch, run.data.train_sampler.accumulation)

    def _setup(self, stock: Callable[[Trainer], None], trainer: Trainer) -> None:
        """Only now has a subclass's `configure_model` ended. No hook comes here, nor all of ours in `lr_find`."""
        load_own_tensors(self.run)
        stock(trainer)
        if self.run.stage == "fit":
            require(len(trainer.optimizers) == 1, "configure_optimizers must give one optimizer.")
            set_up_blocks(self.run)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.run.resumed:
            self._set(num_sanity_val_steps=0)
        elif self.run.settings.score_untuned:
            self._set(num_sanity_val_steps=float("inf"))

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.restore()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self.restore()

    def restore(self) -> None:
        self._patches.close()
        while self._given:
            setattr(self.run.trainer, *self._given.popitem())

    def _count_in_packs(self, trainer: Trainer, steps_per_epoch: int, packs: int) -> None:
        require(
            getattr(trainer, "_val_check_time_interval", None) is None,
            "Ranks cannot agree on a trainer.val_check_interval in time. Give it in steps, or as a share of the epoch.",
        )
        interval, steps = trainer.val_check_interval, steps_per_epoch
        if isinstance(interval, float):
            steps = max(1, int(interval * steps_per_epoch))
        elif interval is not None and self.run.is_real:
            steps = interval
            self._set(check_val_every_n_epoch=None)  # so that it counts across epochs
        self._set(accumulate_grad_batches=packs, val_check_interval=steps * packs)
        if trainer.limit_train_batches != 0:
            self._set(limit_train_batches=steps_per_epoch * packs)

    def _set(self, **settings: object) -> None:
        for name, value in settings.items():
            self._given[name] = getattr(self.run.trainer, name)
            setattr(self.run.trainer, name, value)


def _teardown_in_place(strategy: Strategy, stock: Callable[[], None]) -> None:
    """Lightning would copy every rank's model and optimizer into the memory of their one host."""
    module = strategy.lightning_module
    with patch.object(module, "cpu", lambda: module), patch.object(strategy, "_optimizers", []):
        stock()


class _NoHandlersInFit(_SignalConnector):
    """Lightning's handlers save and run collectives at whatever moment the signal comes, which hangs the ranks."""

    def register_signal_handlers(self) -> None:
        if self.trainer.state.fn == "fit":
            self._original_handlers = self._get_current_signal_handlers()
        else:
            super().register_signal_handlers()

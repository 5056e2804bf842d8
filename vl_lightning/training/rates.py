"""Keeps the optimizer's rates on the schedule, after a resume or a plateau."""

from functools import cached_property

from lightning.pytorch import Callback, LightningModule, Trainer

from vl_lightning.datamodule import VLDataModule
from vl_lightning.training.settings import Settings
from vl_lightning.training.tally import Tally
from vl_lightning.tuning.schedule import FollowsSchedule, Schedule


class Rates(Callback):
    def __init__(self, settings: Settings, data: VLDataModule, tally: Tally) -> None:
        self._settings = settings
        self._data = data
        self._tally = tally

    @cached_property
    def schedule(self) -> Schedule:
        options = self._settings.scheduler
        return Schedule(options, self._data.pace.total_steps, self._settings.falls(options.monitor, options.mode))

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.schedule.observe(self._tally.scores)
            self.apply(trainer)

    def apply(self, trainer: Trainer) -> None:
        for scheduler in (config.scheduler for config in trainer.lr_scheduler_configs):
            if isinstance(scheduler, FollowsSchedule):
                scheduler.last_epoch = step = trainer.global_step
                for group, peak in zip(trainer.optimizers[0].param_groups, scheduler.base_lrs, strict=True):
                    group["lr"] = peak * self.schedule.factor(step)

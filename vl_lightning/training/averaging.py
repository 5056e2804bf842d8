"""Lightning's weight averaging, over the weights that train."""

from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn

from vl_lightning.checkpoint.io import EXTRAS
from vl_lightning.checkpoint.optimizer_state import to_host
from vl_lightning.strategies.placement import placement_of
from vl_lightning.training.trained import Trained

_COUNT = "averaging.count"
_CURRENT = "averaging.current."


class _StandIn(LightningModule):
    def __init__(self, parameters: list[nn.Parameter], device: torch.device) -> None:
        super().__init__()
        self.tensors = nn.ParameterList(parameters)
        self.to(device)


class Averaging(Callback):
    """Takes the place of the user's callback, which would copy and average the frozen base too.

    The checkpoints and the result hold the averages. Checkpoints also hold the weights that training goes on from.
    """

    def __init__(self, inner: WeightAveraging, trained: Trained) -> None:
        self.inner = inner
        self._trained = trained
        self._saved: dict[str, Tensor] = {}

    @property
    def state_key(self) -> str:
        return self.inner.state_key

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state)

    def take_up(self, extras: dict[str, Tensor]) -> None:
        """Those of a checkpoint. Lightning tells callbacks of one only after `on_fit_start`."""
        self._saved = extras

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """After a resume, the module has the averages at this point."""
        self._current = self._trained.in_optimizer(placement_of(trainer.strategy))
        self._stand_in = _StandIn(list(self._current.values()), module.device)
        self.inner.setup(trainer, self._stand_in, "fit")
        self._model = cast(Any, self.inner._average_model)
        self._trained.averages = dict(zip(self._current, self._model.module.tensors, strict=True))
        saved = self._saved
        self._saved = {}
        if _COUNT in saved:
            self._model.n_averaged.copy_(saved[_COUNT])
            for name, parameter in self._current.items():
                parameter.detach().copy_(saved[_CURRENT + name])

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *details: Any) -> None:
        self.inner.on_train_batch_end(trainer, self._stand_in, *details)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        count = int(self._model.n_averaged)
        self.inner.on_train_epoch_end(trainer, self._stand_in)
        if int(self._model.n_averaged) != count:  # these are not the weights that were just validated
            self._trained.set_calibration({})

    def on_validation_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._trained.averages:
            self.inner.on_validation_epoch_start(trainer, self._stand_in)

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._trained.averages:
            self.inner.on_validation_epoch_end(trainer, self._stand_in)

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._trained.averages:
            current = {_CURRENT + name: to_host(parameter.detach()) for name, parameter in self._current.items()}
            checkpoint[EXTRAS] = current | {_COUNT: to_host(self._model.n_averaged)}

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Later than the stock callback does it, so that the last checkpoint can be trained on."""
        self.inner.on_train_end(trainer, self._stand_in)
        self._trained.averages = {}

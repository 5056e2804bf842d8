"""Lightning's weight averaging, over the weights that train."""

from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn

from vl_lightning.checkpoint.io import EXTRAS
from vl_lightning.checkpoint.optimizer_state import to_host
from vl_lightning.training.run import RunCallback
from vl_lightning.tuning.assembly import trainable

_COUNT, _CURRENT = "averaging.count", "averaging.current."


class _Trained(LightningModule):
    def __init__(self, parameters: list[nn.Parameter], device: torch.device) -> None:
        super().__init__()
        self.tensors = nn.ParameterList(parameters)
        self.to(device)


class Averaging(RunCallback):
    """Takes the place of the user's callback, which would copy and average the frozen base too.

    The checkpoints and the result hold the averages. Checkpoints also hold the weights that training goes on from.
    """

    def __init__(self, inner: WeightAveraging) -> None:
        self.inner = inner

    @property
    def state_key(self) -> str:
        return self.inner.state_key

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """After a resume, the module has the averages at this point."""
        self._current = trainable(self.run.tensors())
        self._trained = _Trained(list(self._current.values()), module.device)
        self.inner.setup(trainer, self._trained, "fit")
        self._model = cast(Any, self.inner._average_model)
        self.run.averages = dict(zip(self._current, self._model.module.tensors, strict=True))
        if self.run.resumed and _COUNT in (saved := self.run.resumed.extras):
            self._model.n_averaged.copy_(saved[_COUNT])
            for name, parameter in self._current.items():
                parameter.detach().copy_(saved[_CURRENT + name])

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *details: Any) -> None:
        self.inner.on_train_batch_end(trainer, self._trained, *details)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.inner.on_train_epoch_end(trainer, self._trained)

    def on_validation_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.run.averages:
            self.inner.on_validation_epoch_start(trainer, self._trained)

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.run.averages:
            self.inner.on_validation_epoch_end(trainer, self._trained)

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.run.averages:
            current = {_CURRENT + name: to_host(parameter.detach()) for name, parameter in self._current.items()}
            checkpoint[EXTRAS] = current | {_COUNT: to_host(self._model.n_averaged)}

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Later than the stock callback does it, so that the last checkpoint can be trained on."""
        self.inner.on_train_end(trainer, self._trained)
        self.run.averages = {}

"""The weights that a module trains: which tensors they are, where they came from, and how they were trained."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

import torch
import xxhash
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from vl_lightning.checkpoint.optimizer_state import to_host
from vl_lightning.checkpoint.weights import Weights, weights_in
from vl_lightning.model.network import Network
from vl_lightning.strategies.placement import Placement, from_every_rank
from vl_lightning.training.row_losses import RowLosses
from vl_lightning.tuning.assembly import load_tensors, stored_tensors, subclass_tensors
from vl_lightning.tuning.spec import ModelSpec


class Trained:
    def __init__(self, module: LightningModule, spec: ModelSpec) -> None:
        self._module = module
        self._names: set[str] = set()
        self._noted: set[Tensor] = set()
        stored = weights_in(spec.weights_folder)
        is_base = not (spec.adapter or stored.step)
        self.origin: Weights = Weights(f"the base model {spec.name}, with no training") if is_base else stored
        self.description = spec.inherited
        self.averages: dict[str, Tensor] = {}
        """With weight averaging: what is saved in place of the weights."""
        self.last_step: dict[str, Tensor] | None = None
        """On rank 0, while the module holds its run's best weights: those that training would go on from."""
        self.row_losses = RowLosses()
        """Of their training, which a second `fit` may go on with."""

    @property
    def network(self) -> Network:
        """Lightning loads the weights after `setup`."""
        return cast(Network, self._module.network)

    def tensors(self, also: Iterable[str] = ()) -> dict[str, Tensor]:
        """All that is saved, under the adapter's names. What has once been set to train stays among them."""
        names = self._names.union(also)
        tensors = stored_tensors(self.network, names) | subclass_tensors(self._module, self.network, names)
        self._names.update(tensors)
        self._noted.update(tensors.values())
        return tensors

    def note(self, parameters: Iterable[Tensor]) -> None:
        """For those that are set to train only in mid-run."""
        if any(parameter.requires_grad and parameter not in self._noted for parameter in parameters):
            self.tensors()

    def in_optimizer(self, placement: Placement) -> dict[str, nn.Parameter]:
        """Each once, under its first name."""
        members = {parameter for group in placement.grouped() for parameter in group}
        names = {tensor: name for name, tensor in reversed(self.tensors().items()) if tensor in members}
        return {name: cast(nn.Parameter, tensor) for tensor, name in reversed(names.items())}

    def gathered(self, placement: Placement) -> dict[str, Tensor]:
        """Whole, on the host. All ranks call this, and rank 0 gets them."""
        weights = {}
        for name, tensor in (self.tensors() | self.averages).items():
            whole = placement.gather(tensor)
            if placement.strategy.is_global_zero:
                weights[name] = to_host(whole)
        return weights

    def digest(self, placement: Placement, dtype: torch.dtype) -> str:
        """Of their present values in that type, which is the same under every strategy."""
        hasher = xxhash.xxh3_128()
        for tensor in self.tensors().values():
            hasher.update(placement.gather(tensor).to("cpu", dtype).flatten().view(torch.uint8).numpy().data)
        return hasher.hexdigest()

    def load(self, values: Mapping[str, Tensor], placement: Placement, where: object) -> None:
        load_tensors(self.tensors(also=values), values, placement.scatter, where)
        self.last_step = None

    def set_calibration(self, calibration: dict[str, Any]) -> None:
        """Whatever changes the weights sets it to {}."""
        if calibration or self.description.calibration:
            self.description = replace(self.description, calibration=calibration)

    def forget_origin(self, placement: Placement) -> None:
        self.set_calibration({})
        self.origin = Weights("the weights given to load_state_dict", hash=self.digest(placement, torch.float32)[:16])

    def return_to_last_step(self, placement: Placement) -> None:
        last = self.last_step
        if last is not None:
            self.set_calibration({})
            for name, tensor in self.tensors().items():
                placement.scatter(tensor, from_every_rank(last.get(name))[0])  # type: ignore[arg-type]
            self.last_step = None

"""Where tensors live under a strategy. This base class serves one device and DDP, where each rank has them whole."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy, Strategy
from torch import Tensor, nn
from transformers import PreTrainedModel

from vl_lightning.errors import UserError, require
from vl_lightning.model.network import Network
from vl_lightning.tuning.loading import load_base
from vl_lightning.tuning.spec import ModelSpec

Value = TypeVar("Value")


class Placement:
    shards_weights = False
    shards_optimizer = False
    autocasts = True
    can_resize = True

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy

    @property
    def share_device(self) -> torch.device:
        """Where sharded weights rest."""
        return self.strategy.root_device

    def load(self, spec: ModelSpec, dtype: torch.dtype, quantization: str | None) -> PreTrainedModel:
        return load_base(spec, dtype, self.strategy.root_device, quantization)

    def place(self, network: Network, dtype: torch.dtype) -> None:
        for parameter in network.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()

    def place_own(self, module: nn.Module, tensors: Iterable[Tensor]) -> None:
        """For what a subclass of the LightningModule holds beside the network."""

    def share(self, tensor: Tensor) -> Tensor:
        """This rank's part of it. Once the strategy is set up, that is a view."""
        return tensor.detach()

    def release_gathered(self) -> None:
        """So that a change to the shares takes effect."""

    def gather(self, tensor: Tensor) -> Tensor:
        """The whole tensor at its highest precision. All ranks must call this together, as with all below."""
        return tensor.detach()

    def whole(self, tensor: Tensor) -> Tensor:
        """As the model computes with it. Unlike `gather`, this can be called within a step."""
        return self.gather(tensor)

    def take(self, tensor: Tensor) -> Tensor:
        """Gathers a tensor of a model that was loaded and will not be placed."""
        return self.gather(tensor)

    def scatter(self, tensor: Tensor, value: Tensor) -> None:
        tensor.detach().copy_(value)

    def grouped(self) -> list[list[nn.Parameter]]:
        """The parameters of each of the optimizer's groups."""
        return [group["params"] for group in self.strategy.optimizers[0].param_groups]

    def gather_state(self, parameter: nn.Parameter) -> dict[str, Any]:
        """The parameter's optimizer state."""
        state = self.strategy.optimizers[0].state.get(parameter, {})
        return {key: self.gather(value) if isinstance(value, Tensor) else value for key, value in state.items()}

    def scatter_states(self, states: dict[nn.Parameter, dict[str, Any]], weights: dict[nn.Parameter, Tensor]) -> None:
        """`weights` are for strategies that keep a master copy of them with the optimizer."""
        optimizer = self.strategy.optimizers[0]
        steps_on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
        for parameter, state in states.items():
            for key, value in state.items():
                if isinstance(value, Tensor):
                    value = value.clone() if key == "step" and not steps_on_device else self._like(parameter, value)
                optimizer.state[parameter][key] = value

    def _like(self, parameter: nn.Parameter, value: Tensor) -> Tensor:
        return value.to(parameter.device, copy=True)

    def norm_before_step(self, parameters: Iterable[nn.Parameter]) -> Tensor | None:
        """Of the whole step's gradient, before clipping."""
        return self.gather(nn.utils.get_total_norm([item.grad for item in parameters if item.grad is not None]))

    def norm_after_step(self) -> float | None:
        """For strategies that know the norm only then."""
        return None

    @property
    def loss_scale(self) -> dict[str, float] | None:
        """The fp16 loss scale, and the steps since it last overflowed."""
        state = self.strategy.precision_plugin.state_dict()
        return {"scale": state["scale"], "good_steps": state["_growth_tracker"]} if state else None

    def restore_loss_scale(self, scale: float, good_steps: int) -> None:
        plugin = self.strategy.precision_plugin
        if state := plugin.state_dict():
            plugin.load_state_dict(state | {"scale": scale, "_growth_tracker": good_steps % state["growth_interval"]})


def flat_share(whole: Tensor) -> Tensor:
    """This rank's, as ZeRO divides a tensor."""
    ranks = dist.get_world_size()
    return F.pad(whole.flatten(), (0, -whole.numel() % ranks)).chunk(ranks)[dist.get_rank()]


@dataclass
class Shard:
    share: Tensor
    """A `flat_share`."""
    shape: torch.Size
    device: torch.device
    group: dist.ProcessGroup | None = None

    def gathered(self) -> Tensor:
        flat = self.share.new_empty(dist.get_world_size(self.group) * len(self.share), device=self.device)
        dist.all_gather_into_tensor(flat, self.share.to(self.device), self.group)
        return flat[: self.shape.numel()].view(self.shape)


def placement_of(strategy: Strategy) -> Placement:
    if hasattr(strategy, "placement"):
        return strategy.placement
    require(
        not isinstance(strategy, DeepSpeedStrategy),
        "Lightning's DeepSpeedStrategy scales accumulated gradients twice and saves the frozen base. "
        "Use Trainer(strategy=vl_lightning.ZeroStrategy(stage=3)), which takes the same arguments.",
    )
    require(
        not isinstance(strategy, FSDPStrategy | ModelParallelStrategy),
        f"{type(strategy).__name__} is not supported. Use Trainer(strategy=vl_lightning.FSDP2Strategy()).",
    )
    return Placement(strategy)


def from_every_rank(value: Value) -> list[Value]:
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    with torch.inference_mode(False):
        dist.all_gather_object(values, value)
    return values


@contextmanager
def failing_together() -> Iterator[None]:
    """A UserError on any rank is raised on all, so that none is left waiting. All ranks must enter this."""
    failure = None
    try:
        yield
    except UserError as error:
        failure = str(error)
    for message in filter(None, from_every_rank(failure)):
        raise UserError(message)

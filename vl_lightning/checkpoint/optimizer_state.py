"""Moves the optimizer's state between a strategy and a snapshot."""

from typing import Any

from torch import Tensor, nn

from vl_lightning.checkpoint.format import Snapshot
from vl_lightning.strategies.placement import Placement
from vl_lightning.tuning.optim import group_name

_OURS = ("name", "params", "lr", "initial_lr", "weight_decay")


def gather_optimizer(placement: Placement, parameters: dict[str, nn.Parameter]) -> dict[str, dict[str, Any]]:
    """One parameter at a time, and kept on rank 0 alone."""
    states = {}
    for name, parameter in parameters.items():
        state = placement.gather_state(parameter)
        if placement.strategy.is_global_zero:
            states[name] = {key: to_host(item) if isinstance(item, Tensor) else item for key, item in state.items()}
    return states


def to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


def learned_group_values(optimizer: Any) -> dict[str, dict[str, Any]]:
    """Some optimizers keep running numbers in their groups."""
    defaults = getattr(optimizer, "optimizer", optimizer).defaults
    return {
        group_name(group, place): {
            key: value
            for key, value in group.items()
            if key not in _OURS and isinstance(value, int | float) and value != defaults.get(key)
        }
        for place, group in enumerate(optimizer.param_groups)
    }


def restore_optimizer(placement: Placement, parameters: dict[str, nn.Parameter], snapshot: Snapshot) -> None:
    stored = snapshot.optimizer or {}
    states = {parameter: stored[name] for name, parameter in parameters.items() if name in stored}
    placement.scatter_states(states, {parameter: snapshot.weights[name] for name, parameter in parameters.items()})
    for place, group in enumerate(placement.strategy.optimizers[0].param_groups):
        group.update(snapshot.state["group_values"].get(group_name(group, place), {}))
    if snapshot.state["loss_scale"]:
        placement.restore_loss_scale(**snapshot.state["loss_scale"])

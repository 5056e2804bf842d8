"""The weights that a run started from. Only what trains is held twice, and of that only this rank's share."""

import torch
from torch import nn

from vl_lightning.strategies.placement import Placement


class Reference:
    def __init__(self, network: nn.Module, placement: Placement) -> None:
        self._shares = {item: placement.share(item).clone() for item in network.parameters() if item.requires_grad}

    def swap(self, placement: Placement) -> None:
        """Exchanges them with the present ones. No graph may be waiting for its backward pass."""
        placement.release_gathered()
        for parameter, other in self._shares.items():
            own = placement.share(parameter)
            with torch.inference_mode(False):  # it outlives a validation
                self._shares[parameter] = own.clone()
            own.copy_(other)
        torch.clear_autocast_cache()

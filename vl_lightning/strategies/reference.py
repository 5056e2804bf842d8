"""Other weights that score a run's samples: those that it started from, or a teacher's."""

from collections.abc import Iterable

import torch
from torch import Tensor

from vl_lightning.strategies.frozen import FrozenModel
from vl_lightning.strategies.placement import Placement


class StartingWeights:
    """Only what trains is held twice, and of that only this rank's share."""

    def __init__(self, parameters: Iterable[Tensor], placement: Placement) -> None:
        self._shares = {parameter: placement.share(parameter).clone() for parameter in parameters}

    def swap(self, placement: Placement) -> None:
        """Exchanges them with the present ones. No graph may be waiting for its backward pass."""
        placement.release_gathered()
        for parameter, other in self._shares.items():
            present = placement.share(parameter)
            with torch.inference_mode(False):  # it outlives a validation
                self._shares[parameter] = present.clone()
            present.copy_(other)
        torch.clear_autocast_cache()


Reference = StartingWeights | FrozenModel

"""No token attends to the last layer's output. Where no loss or head reads, only its keys and values are needed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from vl_lightning.families.backbone import Backbone, wrap_forward


class LastLayerPruning:
    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._positions: Tensor | None = None  # while the layer runs: its projections get no keyword arguments
        wrap_forward(backbone.language.layers[-1], self._note_positions)

    def wrap_projections(self) -> None:
        """Once nothing else will change their `forward`."""
        layer = self._backbone.language.layers[-1]
        pruned = [layer.mlp]
        if hasattr(layer, "self_attn") and self._backbone.packs_attention:
            pruned += [layer.self_attn.q_proj, layer.self_attn.o_proj]
        for module in pruned:
            wrap_forward(module, self._only_at_positions)

    def _note_positions(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        pack_pass = kwargs.get("pack_pass")
        self._positions = pack_pass.pack.read_positions if pack_pass and pack_pass.is_pruned else None
        try:
            return forward(*args, **kwargs)
        finally:
            self._positions = None

    def _only_at_positions(self, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        if self._positions is None:
            return forward(hidden)
        update = forward(hidden.index_select(1, self._positions))
        return update.new_zeros(*hidden.shape[:-1], update.shape[-1]).index_copy(1, self._positions, update)

"""No token attends to the last layer's output. Where no loss or head reads, only its keys and values are needed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from vl_lightning.families.backbone import Backbone, wrap_forward


class LastLayerPruning:
    def __init__(self, backbone: Backbone) -> None:
        layer = backbone.language.layers[-1]
        pruned = [layer.mlp]
        if hasattr(layer, "self_attn") and backbone.packs_attention:
            pruned += [layer.self_attn.q_proj, layer.self_attn.o_proj]
        # Those get no keyword arguments. The positions stay until the next pass, for recomputation in backward.
        self._positions: Tensor | None = None
        wrap_forward(layer, self._note_positions)
        for module in pruned:
            wrap_forward(module, self._only_at_positions)

    def _note_positions(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self._positions = kwargs["pack_pass"].pack.read_positions if "pack_pass" in kwargs else None
        return forward(*args, **kwargs)

    def _only_at_positions(self, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        if self._positions is None:
            return forward(hidden)
        update = forward(hidden.index_select(1, self._positions))
        return update.new_zeros(*hidden.shape[:-1], update.shape[-1]).index_copy(1, self._positions, update)

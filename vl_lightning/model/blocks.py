"""How each block runs in training: compiled or not, and with or without recomputation in backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vl_lightning.families.backbone import Backbone, wrap_forward
from vl_lightning.model.fusion import Fusion


class Blocks:
    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self.recomputable = 0
        self.recomputed: set[nn.Module] = set()
        self.fusion: Fusion | None = None
        for block in backbone.blocks:
            wrap_forward(block, self._run, block)

    def _run(self, block: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if not block.training or not ("pack_pass" in kwargs or block in self.backbone.tower_blocks):
            return forward(*args, **kwargs)
        run: Callable[..., Tensor] = partial(forward, **kwargs)
        if self.fusion:
            run = self.fusion.trusted(block, forward, args, kwargs) or run
        if block in self.recomputed and torch.is_grad_enabled():
            # Reentrant checkpointing would leave vision LoRA without gradient.
            return checkpoint(run, *args, use_reentrant=False)
        return run(*args)

"""A second model that only runs forward. It is no part of the LightningModule, so nothing wraps, trains or saves it.

Its parameters are hollow but while they are at work. Each is then lent the student's tensor, or gathered from shards.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from vl_lightning.errors import require
from vl_lightning.families import int8
from vl_lightning.families.backbone import wrap_forward
from vl_lightning.model.memory import full_shape
from vl_lightning.model.network import Network
from vl_lightning.strategies.placement import Placement, Shard, flat_share
from vl_lightning.tuning.assembly import assemble, load_start
from vl_lightning.tuning.plan import Tuning


class FrozenModel:
    """It begins as a hollow twin of `base`, which must have no LoRA yet. Call `take` or `borrow`, then `finish`."""

    network: Network

    def __init__(self, base: PreTrainedModel, placement: Placement) -> None:
        self.device = placement.strategy.root_device
        self.shares_features = False
        """Whether its tower gives what the student's does."""
        self._placement = placement
        self._sources: dict[Tensor, Callable[[], Tensor]] = {}
        self._originals: dict[Tensor, Callable[[], Tensor]] = {}
        # An int8 layer's codes move to its `state`.
        stand_ins: dict[int, Any] = {id(layer.state): layer.state for layer in base.modules() if int8.is_int8(layer)}
        for name, parameter in base.named_parameters():
            is_quantized = not parameter.is_floating_point()
            stand_in = parameter if is_quantized else nn.Parameter(self._hollow(parameter), requires_grad=False)
            stand_ins[id(parameter)] = stand_in
            owner, _, attribute = name.rpartition(".")
            # Not the parameter itself, which FSDP replaces.
            self._originals[stand_in] = partial(getattr, base.get_submodule(owner), attribute)
        self._model = copy.deepcopy(base, stand_ins)

    def take(self) -> None:
        """The weights of a base that was loaded for this model alone."""
        for stand_in in list(self._originals):
            self._hold(stand_in, self._placement.take(self._originals.pop(stand_in)()))

    def borrow(self) -> None:
        """Those of the student's base, before anything is loaded into it. What the student trains is copied."""
        for stand_in, original in self._originals.items():
            if original().requires_grad:
                self._hold(stand_in, self._placement.gather(original())[: len(stand_in)].clone())
            elif original() is not stand_in:
                self._sources[stand_in] = partial(self._borrowed, original, len(stand_in))
        self._originals = {}

    def finish(self, tuning: Tuning, dtype: torch.dtype) -> None:
        """Puts its adapter on, if it has one."""
        is_sharded = self._placement.shards_weights
        if tuning.spec.adapter:
            self._make_room(max([*tuning.token_pieces, *tuning.targets.token_ids], default=0) + 1)
            self.network = assemble(self._model, tuning, self.whole, sharded=is_sharded, dropout=False)
            load_start(self.network, tuning, self.whole, partial(self._load, dtype))
        else:
            self.network = Network(self._model, tuning.spec.family, {}, sharded=is_sharded)
        network = self.network.requires_grad_(False).eval().to(self.device)
        network.tower.is_frozen = True
        network.tower.mergers_train = False
        if dtype == torch.float16 and not self._placement.shards_optimizer:
            network.tower.use_fp32()
        in_blocks = {parameter for block in network.backbone.blocks for parameter in block.parameters()}
        self._outer = [item for item in network.parameters() if item in self._sources and item not in in_blocks]
        for block in network.backbone.blocks:
            lent = [parameter for parameter in block.parameters() if parameter in self._sources]
            wrap_forward(block, self._run_block, lent, list(filter(int8.is_int8, block.modules())))
        self._empty(self._sources, list(filter(int8.is_int8, network.modules())))

    def whole(self, tensor: Tensor) -> Tensor:
        """All ranks call this together."""
        return self._sources[tensor]() if tensor in self._sources else tensor.detach()

    @contextmanager
    def at_work(self) -> Iterator[Network]:
        """All ranks make as many passes inside it."""
        with self._filled(self._outer, []):
            yield self.network

    def _run_block(
        self, lent: list[Tensor], int8_layers: list[Any], forward: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Tensor:
        with self._filled(lent, int8_layers):
            return forward(*args, **kwargs)

    @contextmanager
    def _filled(self, parameters: list[Any], int8_layers: list[Any]) -> Iterator[None]:
        for parameter in parameters:
            parameter.data = self.whole(parameter)
        _follow_codes(int8_layers)
        try:
            yield
        finally:
            self._empty(parameters, int8_layers)

    def _empty(self, parameters: Iterable[Tensor], int8_layers: list[Any]) -> None:
        for parameter in parameters:
            parameter.data = self._hollow(parameter)
        _follow_codes(int8_layers)

    def _hollow(self, like: Tensor) -> Tensor:
        with torch.inference_mode(False):
            return torch.zeros((), dtype=like.dtype, device=self.device).expand(full_shape(like))

    def _borrowed(self, original: Callable[[], Tensor], length: int) -> Tensor:
        """The student may have added rows to a matrix."""
        tensor = original()
        require(
            not tensor.requires_grad,
            "A weight that the teacher shares with the student was set to train after loading. Name it in model.train.",
        )
        return self._placement.whole(tensor)[:length]

    def _hold(self, parameter: Tensor, value: Tensor) -> None:
        value = value.to(self.device)
        if self._placement.shards_weights:
            share = flat_share(value).to(self._placement.share_device, copy=True)
            self._sources[parameter] = Shard(share, value.shape, self.device).gathered
            value = self._hollow(value)
        else:
            self._sources.pop(parameter, None)
        parameter.data = value

    def _load(self, dtype: torch.dtype, parameter: Tensor, value: Tensor) -> None:
        """LoRA's matrices are small, and stay whole."""
        if parameter in self._sources:
            self._hold(parameter, value.to(dtype))
        else:
            parameter.data = value.to(self.device, dtype)

    def _make_room(self, tokens: int) -> None:
        """For new tokens beyond the matrices' spare rows. The adapter has their values."""
        config = self._model.config.text_config
        if tokens <= config.vocab_size:
            return
        for matrix in dict.fromkeys([self._model.get_input_embeddings().weight, self._model.lm_head.weight]):
            self._hold(matrix, F.pad(self.whole(matrix), (0, 0, 0, tokens - config.vocab_size)))
        config.vocab_size = tokens


def _follow_codes(int8_layers: list[Any]) -> None:
    for layer in int8_layers:
        layer.state.CB = layer.weight.data

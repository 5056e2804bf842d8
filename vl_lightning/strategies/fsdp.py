"""FSDP2: each block's weights are sharded over all ranks."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from transformers.distributed import DistributedConfig

from vl_lightning.errors import require
from vl_lightning.model.network import Network
from vl_lightning.strategies.placement import Placement
from vl_lightning.tuning.loading import load_base, skeleton
from vl_lightning.tuning.spec import ModelSpec


class FSDP2Strategy(DDPStrategy):
    """Shards weights, gradients and optimizer state with torch's `fully_shard`. Takes DDPStrategy's arguments."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.placement = _FSDPPlacement(self)

    def setup(self, trainer: Trainer) -> None:
        """As DDP's, without wrapping the model: `place` has sharded it."""
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.model_to_device()
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()


class _FSDPPlacement(Placement):
    """LoRA must be in place before a block is sharded, yet no rank may hold the whole base.

    So transformers loads the base sharded, LoRA goes into a hollow twin, and the twin is filled a block at a time.
    """

    shards_weights = shards_optimizer = True
    can_resize = False
    strategy: DDPStrategy

    def __init__(self, strategy: DDPStrategy) -> None:
        super().__init__(strategy)
        self._shards: dict[Tensor, Tensor] = {}

    def load(self, spec: ModelSpec, dtype: torch.dtype, quantization: str | None) -> PreTrainedModel:
        if spec.random_weights or self.strategy.world_size == 1:
            return super().load(spec, dtype, quantization)
        fault = spec.family.fsdp_fault(spec.config)
        require(not fault, f"{spec.name} {fault}. Use trainer.strategy deepspeed_stage_3.")
        model = skeleton(spec, dtype)
        units = set(spec.family.backbone(model).blocks)
        plan = {name: "free_full_weight" for name, module in model.named_modules() if module in units}
        plan = {name.rpartition(".")[0] + ".*": style for name, style in plan.items()}
        sharding = DistributedConfig(fsdp_size=self.strategy.world_size, fsdp_plan=plan)
        loaded = load_base(spec, dtype, self.strategy.root_device, None, distributed_config=sharding)
        for name, _ in list(model.named_parameters()):
            shard = loaded.get_parameter(name)
            hollow = nn.Parameter(torch.zeros((), dtype=shard.dtype).expand(shard.shape), requires_grad=False)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, hollow)
            self._shards[hollow] = shard.detach()
        model.tie_weights()
        for name, buffer in model.named_buffers():
            buffer.copy_(loaded.get_buffer(name))
        loaded.to_empty(device="meta")  # so that each shard is freed once it has been used
        return model

    def place(self, network: Network, dtype: torch.dtype) -> None:
        device = self.strategy.root_device
        mesh = init_device_mesh(device.type, (self.strategy.world_size,))
        for unit in [*network.backbone.blocks, network]:
            for parameter in unit.parameters():
                if not isinstance(parameter, DTensor):
                    value = self.gather(parameter).to(device)
                    parameter.data = value.float() if parameter.requires_grad else value
                    self._shards.pop(parameter, None)
            for layer in unit.modules():
                # DoRA's magnitudes start as the norms of weights that were hollow when PEFT made them.
                for magnitude in getattr(layer, "lora_magnitude_vector", {}).values():
                    if not isinstance(magnitude.weight, DTensor):
                        magnitude.weight.data = layer.base_layer.weight.float().norm(dim=1)  # type: ignore[union-attr,operator]
            # By default the root stays whole after a pass with no backward, and an optimizer would get that copy.
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)

    def gather(self, tensor: Tensor) -> Tensor:
        tensor = self._shards.get(tensor, tensor).detach()
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def scatter(self, tensor: Tensor, value: Tensor) -> None:
        tensor.detach().copy_(self._like(tensor, value))

    def _like(self, parameter: Tensor, value: Tensor) -> Tensor:
        value = value.to(parameter.device, copy=True)
        if not isinstance(parameter, DTensor) or value.shape != parameter.shape:
            return value
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)

"""FSDP2: each block's weights are sharded over all ranks."""

import inspect
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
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
        require(
            "fsdp_plan" in inspect.signature(DistributedConfig).parameters,
            f"FSDP needs a newer transformers than {transformers.__version__}, such as 5.27, to load the weights "
            "sharded. Upgrade it, or use trainer.strategy deepspeed_stage_3.",
        )
        model = skeleton(spec, dtype)
        units = set(spec.family.backbone(model).blocks)
        plan = {name: "free_full_weight" for name, module in model.named_modules() if module in units}
        plan = {name.rpartition(".")[0] + ".*": style for name, style in plan.items()}
        sharding = DistributedConfig(fsdp_size=self.strategy.world_size, fsdp_plan=plan)
        device = self.strategy.root_device
        with _as_local_rank(device.index or 0):
            loaded = load_base(spec, dtype, device, None, distributed_config=sharding)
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
        # The weights that train are fp32, and the matmuls would cast them after they have been gathered.
        gathered_as = dtype if dtype == torch.bfloat16 else None
        policy = MixedPrecisionPolicy(gathered_as, torch.float32, cast_forward_inputs=False)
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
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        for method in ("sample", "advance"):
            register_fsdp_forward_method(network, method)

    def place_own(self, module: nn.Module, tensors: Iterable[Tensor]) -> None:
        unsharded = [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
        if not any(isinstance(tensor, nn.Parameter) for tensor in unsharded):
            return
        device = self.strategy.root_device
        for tensor in unsharded:
            tensor.data = tensor.data.to(device)
            torch.distributed.broadcast(tensor.data, src=0)
        fully_shard(module, mesh=init_device_mesh(device.type, (self.strategy.world_size,)), reshard_after_forward=True)
        for step in ("training_step", "validation_step", "test_step", "predict_step"):
            register_fsdp_forward_method(module, step)

    def share(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def gather(self, tensor: Tensor) -> Tensor:
        tensor = self._shards.get(tensor, tensor).detach()
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def take(self, tensor: Tensor) -> Tensor:
        return self.gather(self._shards.pop(tensor, tensor))

    def scatter(self, tensor: Tensor, value: Tensor) -> None:
        tensor.detach().copy_(self._like(tensor, value))

    def _like(self, parameter: Tensor, value: Tensor) -> Tensor:
        value = value.to(parameter.device, copy=True)
        if not isinstance(parameter, DTensor) or value.shape != parameter.shape:
            return value
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)


@contextmanager
def _as_local_rank(gpu: int) -> Iterator[None]:
    """transformers binds the GPU of this number. SLURM sets none, and with devices=[2, 3] it is not the GPU's."""
    before = os.environ.get("LOCAL_RANK")
    os.environ["LOCAL_RANK"] = str(gpu)
    try:
        yield
    finally:
        if before is None:
            del os.environ["LOCAL_RANK"]
        else:
            os.environ["LOCAL_RANK"] = before

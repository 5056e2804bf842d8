"""Gathering and scattering under ZeRO. Every use of DeepSpeed's internals is here."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import deepspeed
import torch
from deepspeed import utils as zero_utils
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from vl_lightning.errors import require
from vl_lightning.model.network import Network
from vl_lightning.strategies.placement import Placement, Shard, flat_share
from vl_lightning.tuning.spec import ModelSpec

_MASTER_LINKS = ("_z3_optimizer", "_hp_mapping")  # from a parameter to its fp32 master, in stage 3 and below


class ZeroPlacement(Placement):
    shards_optimizer = True
    autocasts = False
    strategy: Any

    def __init__(self, strategy: Any) -> None:
        super().__init__(strategy)
        self.shards_weights = strategy.zero_stage_3
        self._loading_config: HfDeepSpeedConfig | None = None

    def use_plain_collectives(self) -> None:
        """Otherwise DeepSpeed spends a minute compiling shared-memory collectives for CPU ranks."""
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    def load(self, spec: ModelSpec, dtype: torch.dtype, quantization: str | None) -> PreTrainedModel:
        # While this object lives, transformers and PEFT know that weights are sharded.
        self._loading_config = HfDeepSpeedConfig(self.strategy.config)
        return super().load(spec, dtype, quantization)

    def release(self) -> None:
        self._loading_config = None

    def place(self, network: Network, dtype: torch.dtype) -> None:
        """The engine computes in one dtype, and keeps fp32 masters of what trains."""
        for parameter in network.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)

    @contextmanager
    def new_engine(self, network: Network) -> Iterator[None]:
        """Lightning makes an engine for each fit, test or predict. Make it inside this."""
        if earlier := vars(network).pop("zero_engine", None):
            earlier.destroy()  # or its hooks would run beside the new ones
            for parameter, link in product(network.parameters(), _MASTER_LINKS):
                vars(parameter).pop(link, None)
        # A leaf is gathered whole, once a pass, so ranks may differ in what runs inside it: experts, rows, heads.
        leaves = [*network.backbone.blocks, *([network.heads] if network.heads else [])]
        for leaf in leaves if self.shards_weights else []:
            zero_utils.set_z3_leaf_module(leaf, True)
            if any(parameter.requires_grad for parameter in leaf.parameters()):
                leaf.register_forward_pre_hook(_track_input)
        # The engine casts buffers with the weights, and rotary frequencies do not survive that.
        buffers = [(owner, *item) for owner in network.modules() for item in owner.named_buffers(recurse=False)]
        values = [buffer.clone() for _, _, buffer in buffers]
        yield
        for (owner, name, _), value in zip(buffers, values, strict=True):
            setattr(owner, name, value.to(self.strategy.root_device))
        vars(network)["zero_engine"] = self.strategy.model  # not as a submodule

    def share(self, tensor: Any) -> Tensor:
        if not self.shards_weights:
            return tensor.detach()
        return tensor.ds_tensor.detach() if hasattr(tensor, "ds_tensor") else flat_share(tensor.detach())

    @property
    def share_device(self) -> torch.device:
        offload = self.strategy.config["zero_optimization"].get("offload_param") or {}
        return self.strategy.root_device if offload.get("device", "none") == "none" else torch.device("cpu")

    def whole(self, tensor: Any) -> Tensor:
        """From the shares, which leaves DeepSpeed's record of what is gathered alone."""
        if not hasattr(tensor, "ds_tensor"):
            return tensor.detach()
        return Shard(self.share(tensor), tensor.ds_shape, self.strategy.root_device, tensor.ds_process_group).gathered()

    def release_gathered(self) -> None:
        if self.shards_weights:
            self._optimizer.empty_partition_cache()

    def gather(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad and any(hasattr(tensor, link) for link in _MASTER_LINKS):
            return zero_utils.safe_get_full_fp32_param(tensor)
        with deepspeed.zero.GatheredParameters(tensor):
            return tensor.detach().clone()

    def scatter(self, tensor: Tensor, value: Tensor) -> None:
        with deepspeed.zero.GatheredParameters(tensor, modifier_rank=0):
            tensor.detach().copy_(value)

    def grouped(self) -> list[list[nn.Parameter]]:
        """The optimizer's own groups hold flat shares."""
        return (
            [group["params"] for group in self._optimizer.trainable_param_groups]
            if self.shards_weights
            else self._optimizer.bit16_groups
        )

    def gather_state(self, parameter: nn.Parameter) -> dict[str, Any]:
        flat = self._flat_groups()[0]
        state = {}
        for key, value in self._optimizer.optimizer.state.get(flat, {}).items():
            if isinstance(value, Tensor) and value.ndim:
                require(value.shape == flat.shape, f"The optimizer's {key} is not per value, which ZeRO needs.")
                fragment = getattr(parameter, "_hp_mapping", None)
                if fragment is not None and not fragment.optim_fragment:  # stage 2 links only its first group's state
                    self._optimizer._relink_hp_params_optimizer_state()
                value = zero_utils.safe_get_full_optimizer_state(parameter, key)
            state[key] = value
        return state

    def scatter_states(self, states: dict[nn.Parameter, dict[str, Any]], weights: dict[nn.Parameter, Tensor]) -> None:
        inner = self._optimizer.optimizer
        first = next(iter(states.values()), {})
        per_value = [key for key, value in first.items() if isinstance(value, Tensor) and value.ndim]
        for flat in self._flat_groups():  # state exists only after a step, so it is made here
            for key, value in first.items():
                if key in per_value:
                    value = torch.zeros_like(flat)
                elif isinstance(value, Tensor):
                    value = value.to(flat.device if inner.defaults.get("fused") else "cpu", copy=True)
                inner.state[flat][key] = value
        if not self.shards_weights:
            self._optimizer._relink_hp_params_optimizer_state()
        for parameter, weight in weights.items():
            self._set(parameter, weight.float(), None)
            for key in per_value:
                self._set(parameter, states[parameter][key].float(), key)

    def _set(self, parameter: Any, value: Tensor, key: str | None) -> None:
        if not self.shards_weights:
            parameter.set_full_hp_param(value, key)
            return
        # DeepSpeed's own setter fails on sizes that the ranks do not divide.
        self._optimizer.set_local_hp_param(flat_share(value), parameter, key)

    def norm_before_step(self, parameters: Iterable[nn.Parameter]) -> None:
        return None

    def norm_after_step(self) -> float:
        norm = self.strategy.model.get_global_grad_norm()
        return math.nan if norm is None or norm < 0 or self._optimizer.overflow else float(norm)

    @property
    def loss_scale(self) -> dict[str, float] | None:
        scaler = self._optimizer.loss_scaler
        if not self._optimizer.dynamic_loss_scale:
            return None
        return {"scale": scaler.cur_scale, "good_steps": scaler.cur_iter - scaler.last_overflow_iter - 1}

    def restore_loss_scale(self, scale: float, good_steps: int) -> None:
        scaler = self._optimizer.loss_scaler
        if self._optimizer.dynamic_loss_scale:
            scaler.cur_scale = scale
            scaler.cur_iter = good_steps
            scaler.last_overflow_iter = -1

    @property
    def _optimizer(self) -> Any:
        return self.strategy.model.optimizer

    def _flat_groups(self) -> list[Tensor]:
        """This rank's share of the fp32 masters."""
        if self.shards_weights:
            return self._optimizer.fp32_partitioned_groups_flat
        return self._optimizer.single_partition_of_fp32_groups


def _track_input(leaf: nn.Module, args: tuple[Any, ...]) -> None:
    """A leaf's gradients are reduced when that of its input is ready; with none, before they exist."""
    if torch.is_grad_enabled():
        args[0].requires_grad_()

"""DeepSpeed ZeRO, with exact accumulation and the kit's checkpoints."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, Strategy
from torch import Tensor

from vl_lightning.console import say
from vl_lightning.errors import require, require_extra
from vl_lightning.files import read_json
from vl_lightning.model.network import Network

_SET_ELSEWHERE = {
    "optimizer": "model.optimizer",
    "scheduler": "model.scheduler",
    "train_batch_size": "data.global_batch_size",
    "gradient_accumulation_steps": "data.max_pack_tokens",
}


class ZeroStrategy(DeepSpeedStrategy):
    """ZeRO stages 1 to 3. Further arguments are those of Lightning's DeepSpeedStrategy.

    Args:
        stage: 2 shards gradients and optimizer state; 3 also the weights.
        offload: Keep the optimizer state, and in stage 3 the weights, in host memory.
        config: Your own DeepSpeed JSON, as a path or a dict. It replaces the other arguments.
    """

    def __init__(
        self, stage: int = 3, offload: bool = False, config: str | Path | dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        require_extra("deepspeed", "A DeepSpeed strategy")
        from vl_lightning.strategies.zero_placement import ZeroPlacement

        if offload:
            kwargs |= {"offload_optimizer": True, "offload_parameters": stage == 3}
        kwargs.setdefault("logging_level", logging.ERROR)
        super().__init__(stage=stage, config=None if config is None else _own_config(config), **kwargs)
        assert isinstance(self.config, dict)
        zero = self.config.get("zero_optimization") or {}
        require(zero.get("stage") in (1, 2, 3), "The DeepSpeed config needs a zero_optimization.stage of 1, 2 or 3.")
        require(
            (zero.get("offload_optimizer") or {}).get("device") != "nvme",
            "Optimizer state on NVMe cannot be checkpointed. Set offload_optimizer.device to cpu.",
        )
        # torch's own optimizers serve offload too, and need no compiler.
        self.config |= {"zero_force_ds_cpu_optimizer": False, "zero_allow_untested_optimizer": True}
        if zero["stage"] > 1:  # else packs are added up in bf16, and their number changes the result
            self.config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
        self.config["train_micro_batch_size_per_gpu"] = 1  # one pack
        self.placement = ZeroPlacement(self)

    def setup_environment(self) -> None:
        """Lightning refuses CPU ranks here, though DeepSpeed runs on them."""
        if self.root_device.type == "cpu":
            self.parallel_devices = [torch.device("cpu", index) for index in range(self.num_processes)]
            self.placement.use_plain_collectives()
        DDPStrategy.setup_environment(self)

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """Inside `zero.Init`, LoRA B would not start at zero. transformers shards the base as it loads it."""
        self._init_config_if_needed()
        yield

    def setup(self, trainer: Trainer) -> None:
        assert isinstance(self.config, dict)
        self._init_config_if_needed()
        self.config["gradient_accumulation_steps"] = trainer.accumulate_grad_batches
        for key, dtype in (("bf16", "bf16"), ("fp16", "16")):
            require(
                bool(self.config.get(key, {}).get("enabled")) == trainer.precision.startswith(dtype),
                f"The DeepSpeed config's {key}.enabled disagrees with trainer.precision. Remove it from the config.",
            )
        with self.placement.new_engine(cast(Network, trainer.lightning_module.network)):
            super().setup(trainer)

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Lightning has divided by the accumulation already."""
        return super().backward(closure_loss, optimizer, *args, scale_wrt_gas=False, **kwargs)

    def teardown(self) -> None:
        self.placement.release()
        super().teardown()

    # Checkpoints take the same road as under every other strategy.
    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    save_checkpoint = Strategy.save_checkpoint
    load_checkpoint = Strategy.load_checkpoint
    load_model_state_dict = Strategy.load_model_state_dict

    def optimizer_state(self, optimizer: Any) -> dict[str, Tensor]:
        return {}


def _own_config(config: str | Path | dict[str, Any]) -> dict[str, Any]:
    values = _without_auto(config if isinstance(config, dict) else read_json(Path(config)))
    for key in ("optimizer", "scheduler"):
        if key in values and values[key].get("params") == {}:  # all of them were "auto"
            say(f"The DeepSpeed config's {key} sets no value, so {_SET_ELSEWHERE[key]} is used instead.")
            del values[key]
    for key, setting in _SET_ELSEWHERE.items():
        require(key not in values, f"Remove {key!r} from the DeepSpeed config: it follows from {setting}.")
    for key in ("bf16", "fp16"):
        if key in values and "enabled" not in values[key]:
            del values[key]  # left to trainer.precision
    return values


def _without_auto(values: dict[str, Any]) -> dict[str, Any]:
    """Configs written for transformers' Trainer leave some values as "auto"."""
    return {
        key: _without_auto(item) if isinstance(item, dict) else item for key, item in values.items() if item != "auto"
    }

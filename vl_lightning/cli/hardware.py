"""Trainer arguments that follow from the machine: precision, strategy and the SLURM allocation."""

from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch.strategies import StrategyRegistry

from vl_lightning.strategies.fsdp import FSDP2Strategy
from vl_lightning.strategies.zero import ZeroStrategy
from vl_lightning.training.slurm import allocation


def visible_gpus(accelerator: object) -> int:
    return torch.cuda.device_count() if accelerator in ("auto", "gpu", "cuda") else 0


def sound_precision(accelerator: object) -> str:
    if not visible_gpus(accelerator):
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def hardware_arguments(trainer: Namespace) -> dict[str, Any]:
    """`trainer` is the config's section of that name."""
    allocated = allocation(trainer.devices, trainer.num_nodes, visible_gpus(trainer.accelerator))
    devices, nodes = allocated or (trainer.devices, max(trainer.num_nodes, 1))
    arguments = {"devices": devices if trainer.devices in ("auto", -1) else trainer.devices, "num_nodes": nodes}
    name = trainer.strategy
    if name == "fsdp":
        arguments["strategy"] = FSDP2Strategy()
    elif isinstance(name, str) and name.startswith("deepspeed") and name in StrategyRegistry:
        arguments["strategy"] = ZeroStrategy(**{"stage": 2} | StrategyRegistry[name]["init_params"])
    return arguments

"""Trainer arguments that follow from the machine: precision, strategy and the SLURM allocation."""

import re
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch.strategies import StrategyRegistry

from vl_lightning.files import read_json
from vl_lightning.strategies.fsdp import FSDP2Strategy
from vl_lightning.strategies.zero import ZeroStrategy
from vl_lightning.training.slurm import allocation, device_count, tell_lightning


def visible_gpus(accelerator: object) -> int:
    return torch.cuda.device_count() if accelerator in ("auto", "gpu", "cuda") else 0


def sound_precision(accelerator: object) -> str:
    if not visible_gpus(accelerator):
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def hardware_arguments(trainer: Namespace) -> dict[str, Any]:
    """`trainer` is the config's section of that name."""
    allocated = allocation(trainer.devices, trainer.num_nodes, visible_gpus(trainer.accelerator))
    tell_lightning(allocated)
    devices, nodes = allocated or (trainer.devices, max(trainer.num_nodes, 1))
    arguments = {"devices": devices if trainer.devices in ("auto", -1) else trainer.devices, "num_nodes": nodes}
    name = trainer.strategy
    if name == "fsdp":
        arguments["strategy"] = FSDP2Strategy()
    elif isinstance(name, str) and name.startswith("deepspeed") and name in StrategyRegistry:
        arguments["strategy"] = ZeroStrategy(**{"stage": 2} | StrategyRegistry[name]["init_params"])
    return arguments


def planned_devices(trainer: Namespace) -> int:
    """As the config has them, on a machine that may have none."""
    on_each_node = device_count(trainer.devices) or max(1, visible_gpus(trainer.accelerator))
    return on_each_node * max(trainer.num_nodes, 1)


def sharding_of(strategy: str | Namespace) -> tuple[int, bool]:
    """The ZeRO stage that it amounts to, and whether it offloads."""
    name = (strategy if isinstance(strategy, str) else strategy.class_path).lower()
    if "fsdp" in name:
        return 3, False
    if isinstance(strategy, str):
        if not name.startswith("deepspeed"):
            return 0, False
        stage = re.search(r"stage_(\d)", name)
        return int(stage[1]) if stage else 2, "offload" in name
    if "zero" not in name:
        return 0, False
    given = strategy.init_args
    if not given.config:
        return given.stage, given.offload
    zero = (given.config if isinstance(given.config, dict) else read_json(Path(given.config)))["zero_optimization"]
    return zero.get("stage", 0), (zero.get("offload_optimizer") or {}).get("device") == "cpu"

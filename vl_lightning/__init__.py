"""Fine-tune Qwen-VL with PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vl_lightning.batching.sampler import GroupBatchSampler
    from vl_lightning.checkpoint.io import AdapterCheckpointIO
    from vl_lightning.data.row import Row
    from vl_lightning.data.sample import Sample
    from vl_lightning.datamodule import VLDataModule
    from vl_lightning.errors import RowError, UserError
    from vl_lightning.heads.base import Head, RowStates
    from vl_lightning.inference import Assistant, load
    from vl_lightning.module import VLModule
    from vl_lightning.objectives import (
        DPO,
        GRPO,
        KTO,
        SFT,
        Contrastive,
        Distill,
        Objective,
        Policy,
        Scored,
        Teacher,
        Term,
    )
    from vl_lightning.options import Checkpointing, Generation, Hub, LoRA, Optimizer, Scheduler, Source, Synthetic
    from vl_lightning.pack import Batch, StepTotals
    from vl_lightning.rollouts import VLLM, Drawn, Engine, Environment, Episode, Gymnasium, Rollouts, Weights
    from vl_lightning.strategies.fsdp import FSDP2Strategy
    from vl_lightning.strategies.zero import ZeroStrategy
    from vl_lightning.training.checkpointer import Checkpointer

__version__ = "0.3.0"

__all__ = [
    "AdapterCheckpointIO", "Assistant", "Batch", "Checkpointer", "Checkpointing", "Contrastive", "DPO", "Distill",
    "Drawn", "Engine", "Environment", "Episode", "FSDP2Strategy", "GRPO", "Generation", "GroupBatchSampler",
    "Gymnasium", "Head", "Hub", "KTO", "LoRA", "Objective", "Optimizer", "Policy", "Rollouts", "Row", "RowError",
    "RowStates", "SFT", "Sample", "Scheduler", "Scored", "Source", "StepTotals", "Synthetic", "Teacher", "Term",
    "UserError", "VLDataModule", "VLLM", "VLModule", "Weights", "ZeroStrategy", "load",
]  # fmt: skip

# Imported on first use, because torch and transformers take seconds to load.
_HOMES = {
    "checkpoint.io": ["AdapterCheckpointIO"],
    "data.row": ["Row"],
    "data.sample": ["Sample"],
    "batching.sampler": ["GroupBatchSampler"],
    "datamodule": ["VLDataModule"],
    "errors": ["RowError", "UserError"],
    "heads.base": ["Head", "RowStates"],
    "inference": ["Assistant", "load"],
    "module": ["VLModule"],
    "objectives": [
        "Contrastive",
        "DPO",
        "Distill",
        "GRPO",
        "KTO",
        "Objective",
        "Policy",
        "SFT",
        "Scored",
        "Teacher",
        "Term",
    ],
    "options": ["Checkpointing", "Generation", "Hub", "LoRA", "Optimizer", "Scheduler", "Source", "Synthetic"],
    "pack": ["Batch", "StepTotals"],
    "rollouts": ["Drawn", "Engine", "Environment", "Episode", "Gymnasium", "Rollouts", "VLLM", "Weights"],
    "strategies.fsdp": ["FSDP2Strategy"],
    "strategies.zero": ["ZeroStrategy"],
    "training.checkpointer": ["Checkpointer"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

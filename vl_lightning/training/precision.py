"""The type that the frozen base is held in."""

import torch
from lightning.pytorch import Trainer

from vl_lightning.errors import require

BASE_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def base_dtype(trainer: Trainer) -> torch.dtype:
    require(
        trainer.precision in BASE_DTYPES,
        f"trainer.precision {trainer.precision} would also cast the trained weights and the rotary frequencies. "
        "Use bf16-mixed, 16-mixed or 32-true.",
    )
    return BASE_DTYPES[trainer.precision]

"""A model family: its two sides, and what must be known of it before the weights load."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel, ProcessorMixin

from vl_lightning.data.frontend import Frontend
from vl_lightning.data.sample import Media
from vl_lightning.families.backbone import Backbone
from vl_lightning.families.serving import ServerFlags


class Family(ABC):
    vision_modules: tuple[str, ...]
    """The tower and its mergers by name. They are never quantized."""
    needs_transformers: str | None = None
    """A release that has it, if the oldest that we run on does not."""
    moe = False
    shares_prefixes = True
    prefix_cost = 0.125
    """The share of a prefix's memory that each further row needs: here its keys and values."""

    @abstractmethod
    def frontend(self, config: PretrainedConfig) -> Frontend: ...

    @abstractmethod
    def backbone(self, model: PreTrainedModel) -> Backbone: ...

    def make_small(self, folder: Path, model_type: str) -> None:
        """Saves a small model with random weights, and its processor. For `selftest`, as is `stock_inputs`."""
        raise NotImplementedError

    def stock_inputs(self, frontend: Frontend, input_ids: Tensor, media: Sequence[Media]) -> dict[str, Tensor]:
        """The arguments of the stock model's forward pass, for rows of one length."""
        raise NotImplementedError

    def loading(self, config: PretrainedConfig, files: list[Path]) -> AbstractContextManager[None]:
        """`from_pretrained` runs inside this."""
        return nullcontext()

    def fsdp_fault(self, config: PretrainedConfig) -> str | None:
        """Why FSDP cannot train this model."""
        return None

    def gradient_fault(self, device: torch.device) -> str | None:
        """Why the installed kernels must not train this family on that device, with the remedy."""
        return None

    def server_flags(self, config: PretrainedConfig, processor: ProcessorMixin, is_adapter: bool) -> ServerFlags:
        """`processor` has the run's settings. vLLM serves an adapter with its base's processor, which lacks them."""
        return ServerFlags()

    def notes(self) -> list[str]:
        """For the start of a run."""
        return []

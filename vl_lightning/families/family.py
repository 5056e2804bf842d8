"""A model family: its two sides, and what must be known of it before the weights load."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from transformers import PretrainedConfig, PreTrainedModel

from vl_lightning.data.frontend import Frontend
from vl_lightning.families.backbone import Backbone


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

    def loading(self, config: PretrainedConfig, files: list[Path]) -> AbstractContextManager[None]:
        """`from_pretrained` runs inside this."""
        return nullcontext()

    def fsdp_fault(self, config: PretrainedConfig) -> str | None:
        """Why FSDP cannot train this model."""
        return None

    def notes(self) -> list[str]:
        """For the start of a run."""
        return []

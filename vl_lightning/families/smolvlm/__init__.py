"""SmolVLM and SmolVLM2: a SigLIP tower over square tiles, and a Llama."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel, ProcessorMixin

from vl_lightning.data.frontend import Frontend
from vl_lightning.data.sample import Media
from vl_lightning.families.family import Family
from vl_lightning.families.serving import ServerFlags
from vl_lightning.families.smolvlm.backbone import SmolBackbone
from vl_lightning.families.smolvlm.frontend import SmolFrontend
from vl_lightning.families.smolvlm.small import make_model
from vl_lightning.pack import normalize


@dataclass(frozen=True)
class SmolVLM(Family):
    vision_modules = ("model.vision_model", "model.connector")
    takes_video: bool

    def frontend(self, config: PretrainedConfig) -> SmolFrontend:
        return SmolFrontend.of(config, self.takes_video)

    def backbone(self, model: PreTrainedModel) -> SmolBackbone:
        return SmolBackbone(model)

    def make_small(self, folder: Path, model_type: str) -> None:
        make_model(folder, model_type, width=32)

    def stock_inputs(self, frontend: Frontend, input_ids: Tensor, media: Sequence[Media]) -> dict[str, Tensor]:
        tiles = [
            frontend.picture(patches, (1, *item.grid[1:]))
            for item in media
            for patches in normalize(item.load(), item.stats).chunk(item.grid[0])
        ]
        pixels = {"pixel_values": torch.stack(tiles).unflatten(0, (len(input_ids), -1))} if tiles else {}
        return {"input_ids": input_ids} | pixels

    def server_flags(self, config: PretrainedConfig, processor: ProcessorMixin, is_adapter: bool) -> ServerFlags:
        size = {"longest_edge": processor.image_processor.size["longest_edge"]}
        return ServerFlags(vllm={"--mm-processor-kwargs": {"size": size}} if is_adapter else {})


FAMILIES = {"idefics3": SmolVLM(takes_video=False), "smolvlm": SmolVLM(takes_video=True)}

"""SmolVLM and SmolVLM2: a SigLIP tower over square tiles, and a Llama."""

from dataclasses import dataclass

from transformers import PretrainedConfig, PreTrainedModel

from vl_lightning.families.family import Family
from vl_lightning.families.smolvlm.backbone import SmolBackbone
from vl_lightning.families.smolvlm.frontend import SmolFrontend


@dataclass(frozen=True)
class SmolVLM(Family):
    vision_modules = ("model.vision_model", "model.connector")
    takes_video: bool

    def frontend(self, config: PretrainedConfig) -> SmolFrontend:
        return SmolFrontend.of(config, self.takes_video)

    def backbone(self, model: PreTrainedModel) -> SmolBackbone:
        return SmolBackbone(model)


FAMILIES = {"idefics3": SmolVLM(takes_video=False), "smolvlm": SmolVLM(takes_video=True)}

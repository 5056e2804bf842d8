"""SmolVLM's model side."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vl_lightning.families.backbone import Backbone, PackPass
from vl_lightning.pack import Grid, PackedMedia


class SmolBackbone(Backbone):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model, "model.text_model")
        self.tower, self.connector = model.model.vision_model, model.model.connector
        self.tower_blocks, self.mergers = list(self.tower.encoder.layers), [self.connector]

    def accept_packs(self, attention: str) -> None:
        """All tiles have one size, so the tower's own attention takes them as a batch."""
        self.model.set_attn_implementation({"vision_config": "sdpa", "text_config": attention})

    def features(self, patches: Tensor, grids: list[Grid], merged: bool) -> Tensor:
        """Calls the tower's parts, since its own `forward` waits for the device to learn that no tile is padded."""
        tower, side, patch = self.tower, grids[0][1], self.tower.patch_size
        cells = patches.view(-1, side, side, 3, patch, patch).permute(0, 3, 1, 4, 2, 5)
        tiles = cells.reshape(-1, 3, side * patch, side * patch).to(tower.embeddings.patch_embedding.weight.dtype)
        unpadded = torch.ones(len(tiles), side, side, dtype=torch.bool, device=tiles.device)
        hidden = tower.encoder(inputs_embeds=tower.embeddings(tiles, unpadded)).last_hidden_state
        inputs = self.connector.pixel_shuffle(tower.post_layernorm(hidden), self.connector.scale_factor)
        inputs = inputs.flatten(0, 1)[None]  # (1, tokens, scale_factor² x the tower's width)
        return self.merge(inputs) if merged else inputs

    def merge(self, inputs: Tensor) -> Tensor:
        return self.connector.modality_projection(inputs)

    def hidden(self, embeddings: Tensor, pack_pass: PackPass) -> Tensor:
        return self.language(
            inputs_embeds=embeddings,
            position_ids=pack_pass.pack.positions,
            # Never read. Given none, Llama would build an L x L mask from the positions.
            attention_mask=embeddings.new_zeros(1, 1, 1, 1),
            use_cache=False,
            pack_pass=pack_pass,
        ).last_hidden_state

    def generation_inputs(self, input_ids: Tensor, media: list[PackedMedia], features: list[Tensor]) -> dict[str, Any]:
        return {"mm_encoder_outputs": {"image": BaseModelOutputWithPooling(pooler_output=[own[0] for own in features])}}

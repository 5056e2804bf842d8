"""SmolVLM's model side."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from vl_lightning.families import stages
from vl_lightning.families.backbone import Backbone
from vl_lightning.families.passes import Fuse, PackPass, Staged, TokenPass
from vl_lightning.families.projection import project
from vl_lightning.families.token_layers import AttentionLayer, NotPlain, TokenLayer
from vl_lightning.pack import Grid


class SmolBackbone(Backbone):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model, "model.text_model")
        self.tower = model.model.vision_model
        self.connector = model.model.connector
        self.tower_blocks = list(self.tower.encoder.layers)
        self.mergers = [self.connector]

    def accept_packs(self, attention: str) -> None:
        """All tiles have one size, so the tower's own attention takes them as a batch."""
        self.model.set_attn_implementation({"vision_config": "sdpa", "text_config": attention})

    def features(self, patches: Tensor, grids: list[Grid], merged: bool) -> Tensor:
        """Calls the tower's parts, since its own `forward` waits for the device to learn that no tile is padded."""
        tower = self.tower
        side = grids[0][1]
        patch = self.tower.patch_size
        cells = patches.view(-1, side, side, 3, patch, patch).permute(0, 3, 1, 4, 2, 5)
        tiles = cells.reshape(-1, 3, side * patch, side * patch).to(tower.embeddings.patch_embedding.weight.dtype)
        unpadded = torch.ones(len(tiles), side, side, dtype=torch.bool, device=tiles.device)
        hidden = tower.encoder(inputs_embeds=tower.embeddings(tiles, unpadded)).last_hidden_state
        inputs = self.connector.pixel_shuffle(tower.post_layernorm(hidden), self.connector.scale_factor)
        inputs = inputs.flatten(0, 1)[None]  # (1, tokens, scale_factor² x the tower's width)
        return self.merge(inputs) if merged else inputs

    def merge(self, inputs: Tensor) -> Tensor:
        return self.connector.modality_projection(inputs)

    def hidden(self, embeddings: Tensor, positions: Tensor, **passing: PackPass | TokenPass) -> Tensor:
        # Never read. Given none, Llama would build an L x L mask from the positions.
        mask = embeddings.new_zeros(1, 1, 1, 1)
        inputs = {"inputs_embeds": embeddings, "position_ids": positions, "attention_mask": mask}
        return self.language(**inputs, use_cache=False, **passing).last_hidden_state

    def token_layer(self, block: nn.Module) -> TokenLayer:
        if self.language.config.model_type not in ("llama", "mistral"):  # others may have parts that it lacks
            raise NotPlain
        return AttentionLayer.of(block, self.plain_norms)

    def staged(self, block: nn.Module) -> Staged:
        return _tower_block if block in self.tower_blocks else stages.decoder_layer


def _tower_block(fuse: Fuse, block: Any, seed: Tensor, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
    attention = block.self_attn
    patches = hidden.flatten(0, 1)  # (tiles x patches, width)
    states = fuse(_before_tile_attention)(block, seed, patches)
    query, key, value = (item.view(*hidden.shape[:2], attention.num_heads, -1).transpose(1, 2) for item in states)
    attended = F.scaled_dot_product_attention(query, key, value, scale=attention.scale).transpose(1, 2)
    return fuse(_after_tile_attention)(block, seed, patches, attended.reshape(patches.shape)).view(hidden.shape)


def _before_tile_attention(block: Any, seed: Tensor, hidden: Tensor) -> list[Tensor]:
    attention = block.self_attn
    return project(block.layer_norm1(hidden), [attention.q_proj, attention.k_proj, attention.v_proj], seed)


def _after_tile_attention(block: Any, seed: Tensor, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + project(attended, [block.self_attn.out_proj], seed + 10)[0]
    return hidden + stages.mlp(block.mlp, block.layer_norm2(hidden), seed + 20)

"""Qwen's model side."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures
from transformers.vision_utils import get_vision_cu_seqlens, get_vision_window_index

from vl_lightning.families.backbone import Backbone, PackPass, wrap_forward
from vl_lightning.families.qwen.layers import add_deepstack, all_pictures_at_once, patch_matmul, row_by_row
from vl_lightning.pack import Grid, PackedMedia


class QwenBackbone(Backbone):
    expert_weights = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
    small_layers = ("hyper_connection", "shared_expert_gate")

    def __init__(self, model: PreTrainedModel, plain_norms: bool, row_mixers: tuple[str, ...]) -> None:
        super().__init__(model, "model.language_model")
        self.tower, self.tower_blocks = model.model.visual, list(model.model.visual.blocks)
        self.mergers = [self.tower.merger, *getattr(self.tower, "deepstack_merger_list", ())]
        self.plain_norms, self.row_mixers = plain_norms, row_mixers
        self.packs_attention = "self_attn" not in row_mixers

    def accept_packs(self, attention: str) -> None:
        text_attention = attention if self.packs_attention else "sdpa"
        self.model.set_attn_implementation({"vision_config": attention, "text_config": text_attention})
        projection = self.tower.patch_embed.proj
        projection.forward = partial(patch_matmul, projection)
        for block in self.tower.blocks:
            wrap_forward(block.attn, all_pictures_at_once)
        for layer in self.language.layers:
            for name in self.row_mixers:
                if getattr(layer, name, None) is not None:
                    wrap_forward(getattr(layer, name), row_by_row)
        for level, layer in enumerate(self.language.layers[: len(self.mergers) - 1]):
            wrap_forward(layer, add_deepstack, level)

    def features(self, patches: Tensor, grids: list[Grid], merged: bool) -> Tensor:
        tower, grid = self.tower, torch.tensor(grids)
        # Bounds that stay on the host spare each block a wait for the device.
        options = {"cu_seqlens": get_vision_cu_seqlens(grid)}
        if hasattr(tower, "window_size"):
            sizes = (tower.spatial_merge_size, tower.window_size, tower.patch_size)
            order, options["cu_window_seqlens"] = get_vision_window_index(grid, *sizes)
            options["window_index"] = order.to(patches.device)
        inputs: dict[nn.Module, Tensor] = {}
        watched = [] if merged else self.mergers
        hooks = [m.register_forward_pre_hook(lambda merger, args: inputs.update({merger: args[0]})) for m in watched]
        try:
            output = tower(patches, grid_thw=grid.to(patches.device), **options)
        finally:
            for hook in hooks:
                hook.remove()
        if merged:
            return torch.stack([output.pooler_output, *(getattr(output, "deepstack_features", None) or [])])
        tokens = len(output.pooler_output)
        stacked = torch.stack([inputs[merger].reshape(tokens, -1) for merger in watched])
        return stacked[:, options["window_index"].argsort()] if "window_index" in options else stacked

    def merge(self, inputs: Tensor) -> Tensor:
        width = inputs.shape[-1] // self.tower.spatial_merge_size**2
        return torch.stack([merger(level.view(-1, width)) for merger, level in zip(self.mergers, inputs, strict=True)])

    def hidden(self, embeddings: Tensor, pack_pass: PackPass) -> Tensor:
        pack = pack_pass.pack
        inputs = {"inputs_embeds": embeddings, "position_ids": pack.positions[:, None]}
        if getattr(self.language.config, "ple_layer_ids", None):
            inputs["ple_input_ids"] = pack.input_ids[None]
        return self.language(**inputs, use_cache=False, pack_pass=pack_pass).last_hidden_state

    def generation_inputs(self, input_ids: Tensor, media: list[PackedMedia], features: list[Tensor]) -> dict[str, Any]:
        config = self.model.config
        token_types = (input_ids == config.image_token_id) + 2 * (input_ids == config.video_token_id)
        inputs: dict[str, Any] = {"mm_token_type_ids": token_types, "mm_encoder_outputs": {}}
        for kind in ("image", "video"):
            places = [place for place, item in enumerate(media) if item.is_video == (kind == "video")]
            if not places:
                continue
            first, *deeper = zip(*(features[place] for place in places), strict=True)
            inputs["mm_encoder_outputs"][kind] = (
                BaseModelOutputWithDeepstackFeatures(pooler_output=first, deepstack_features=deeper)
                if hasattr(config.vision_config, "deepstack_visual_indexes")
                else BaseModelOutputWithPooling(pooler_output=first)
            )
            inputs[f"{kind}_grid_thw"] = input_ids.new_tensor([media[place].grid for place in places])
            if kind == "video" and hasattr(config.vision_config, "tokens_per_second"):
                inputs["second_per_grid_ts"] = torch.tensor([media[place].seconds_per_step for place in places])
        return inputs

    def idle_modules(self) -> set[nn.Module]:
        """Qwen4's indexers only choose what to attend to."""
        indexers = [module.indexer for module in self.model.modules() if hasattr(module, "indexer")]
        return {module for indexer in indexers for module in indexer.modules()}

    def routers(self) -> list[nn.Module]:
        return [layer.mlp.gate for layer in self.language.layers if hasattr(layer.mlp, "experts")]

    def kept_values(self, block: PreTrainedModel) -> int:
        values = 0
        for module in block.modules():
            if hasattr(module, "intermediate_dim"):  # fused experts
                chosen = self.language.config.num_experts_per_tok
                values += chosen * (3 * module.hidden_dim + 4 * module.intermediate_dim)
            if hasattr(module, "conv_dim"):  # the plain DeltaNet loop keeps its chunk states in fp32
                values += 16 * module.conv_dim
        return values

"""Qwen's model side."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel, vision_utils

from vl_lightning.families import stages
from vl_lightning.families.backbone import Backbone, wrap_forward
from vl_lightning.families.passes import PackPass, Staged, TokenPass
from vl_lightning.families.qwen import layers, recurrence
from vl_lightning.families.token_layers import AttentionLayer, TokenLayer
from vl_lightning.pack import Grid, upload


class QwenBackbone(Backbone):
    expert_weights = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
    small_layers = ("hyper_connection", "shared_expert_gate")

    def __init__(self, model: PreTrainedModel, plain_norms: bool, packs_attention: bool) -> None:
        super().__init__(model, "model.language_model")
        self.tower = model.model.visual
        self.tower_blocks = list(model.model.visual.blocks)
        self.mergers = [self.tower.merger, *getattr(self.tower, "deepstack_merger_list", ())]
        self.plain_norms = plain_norms
        self.packs_attention = packs_attention

    def accept_packs(self, attention: str) -> None:
        text_attention = attention if self.packs_attention else "sdpa"
        self.model.set_attn_implementation({"vision_config": attention, "text_config": text_attention})
        projection = self.tower.patch_embed.proj
        projection.forward = partial(layers.patch_matmul, projection)
        for block in self.tower.blocks:
            wrap_forward(block.attn, layers.all_pictures_at_once)
        for layer in self.language.layers:
            if not self.packs_attention:
                for mixer in filter(None, (getattr(layer, name, None) for name in ("linear_attn", "self_attn", "ple"))):
                    wrap_forward(mixer, layers.row_by_row)
            elif hasattr(layer, "linear_attn"):
                wrap_forward(layer.linear_attn, recurrence.linear_attention, layer.linear_attn)
        for level, layer in enumerate(self.language.layers[: len(self.mergers) - 1]):
            wrap_forward(layer, layers.add_deepstack, level)

    def staged(self, block: nn.Module) -> Staged | None:
        if block in self.tower_blocks:
            return layers.staged_tower_block
        if not self.packs_attention:
            return None
        return recurrence.staged_layer if hasattr(block, "linear_attn") else stages.decoder_layer

    def token_layer(self, block: nn.Module) -> TokenLayer:
        kind = recurrence.RecurrentLayer if hasattr(block, "linear_attn") else AttentionLayer
        return kind.of(block, self.plain_norms)

    def features(self, patches: Tensor, grids: list[Grid], merged: bool) -> Tensor:
        tower = self.tower
        grid = torch.tensor(grids)
        options = self._geometry(grid, patches.device)
        inputs: dict[nn.Module, Tensor] = {}
        watched = [] if merged else self.mergers
        hooks = [m.register_forward_pre_hook(lambda merger, args: inputs.update({merger: args[0]})) for m in watched]
        try:
            output = tower(patches, grid_thw=grid, **options)
        finally:
            for hook in hooks:
                hook.remove()
        if merged:
            return torch.stack([output.pooler_output, *(getattr(output, "deepstack_features", None) or [])])
        tokens = len(output.pooler_output)
        stacked = torch.stack([inputs[merger].reshape(tokens, -1) for merger in watched])
        return stacked[:, options["window_index"].argsort()] if "window_index" in options else stacked

    def _geometry(self, grid: Tensor, device: torch.device) -> dict[str, Tensor]:
        """Worked out on the host, since the tower would wait for the device to read the grid."""
        tower = self.tower
        merge = self.tower.spatial_merge_size
        on_host = {"cu_seqlens": vision_utils.get_vision_cu_seqlens(grid)}
        found = {"position_ids": vision_utils.get_vision_position_ids(grid, merge)}
        if hasattr(tower, "window_size"):
            windows = vision_utils.get_vision_window_index(grid, merge, tower.window_size, tower.patch_size)
            found["window_index"], on_host["cu_window_seqlens"] = windows
        if hasattr(tower, "num_grid_per_side"):
            found["interp_indices"], found["interp_weights"] = (
                vision_utils.get_vision_interpolation_indices_and_weights(
                    grid,
                    num_grid_per_side=tower.num_grid_per_side,
                    mode=tower.interpolation_mode,
                    align_corners=tower.interpolation_align_corners,
                    spatial_merge_size=merge,
                )
            )
        return on_host | {name: upload(values, device) for name, values in found.items()}

    def merge(self, inputs: Tensor) -> Tensor:
        width = inputs.shape[-1] // self.tower.spatial_merge_size**2
        return torch.stack([merger(level.view(-1, width)) for merger, level in zip(self.mergers, inputs, strict=True)])

    def hidden(self, embeddings: Tensor, positions: Tensor, **passing: PackPass | TokenPass) -> Tensor:
        inputs = {"inputs_embeds": embeddings, "position_ids": positions[:, None]}
        if self._has_ngrams and isinstance(pack_pass := passing["pack_pass"], PackPass):
            inputs["ple_input_ids"] = pack_pass.pack.input_ids[None]
        return self.language(**inputs, use_cache=False, **passing).last_hidden_state

    def padded_hidden(
        self, embeddings: Tensor, input_ids: Tensor, positions: Tensor, mask: Tensor, cache: Cache
    ) -> Tensor:
        ngrams = {"ple_input_ids": input_ids} if self._has_ngrams else {}
        # By position, as the cache's keyword differs between releases of transformers.
        return self.language(None, mask, positions, cache, embeddings, use_cache=True, **ngrams).last_hidden_state

    @property
    def _has_ngrams(self) -> bool:
        return bool(getattr(self.language.config, "ple_layer_ids", None))

    def state_values(self) -> int:
        mixers = [layer.linear_attn for layer in self.language.layers if hasattr(layer, "linear_attn")]
        return sum(mixer.value_dim * mixer.head_k_dim + mixer.conv_dim * mixer.conv_kernel_size for mixer in mixers)

    def idle_modules(self) -> set[nn.Module]:
        """Qwen4's indexers only choose what to attend to."""
        indexers = [module.indexer for module in self.model.modules() if hasattr(module, "indexer")]
        return {module for indexer in indexers for module in indexer.modules()}

    def routers(self) -> list[nn.Module]:
        return [layer.mlp.gate for layer in self.language.layers if hasattr(layer.mlp, "experts")]

    def kept_bytes(self, block: PreTrainedModel, value_bytes: int) -> int:
        kept = 0
        for module in block.modules():
            if hasattr(module, "intermediate_dim"):  # fused experts
                chosen = self.language.config.num_experts_per_tok
                kept += chosen * value_bytes * (2 * module.hidden_dim + 4 * module.intermediate_dim)
                if any(item.requires_grad for item in block.mlp.experts.parameters()):  # their inputs too
                    kept += chosen * value_bytes * (module.hidden_dim + module.intermediate_dim)
            if hasattr(module, "conv_dim"):  # the plain loop keeps its chunks in fp32
                heads = module.num_v_heads
                chunks = heads * (10 * module.head_k_dim + 9 * module.head_v_dim + 5 * 64)
                kept += 4 * (chunks + module.value_dim * module.head_k_dim // 64) + 2 * value_bytes * module.conv_dim
        return kept

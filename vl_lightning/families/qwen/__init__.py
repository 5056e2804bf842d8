"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3.5 and Qwen4, dense or with experts."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel, ProcessorMixin
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from vl_lightning.data.frontend import Frontend
from vl_lightning.data.sample import Media
from vl_lightning.errors import install_line
from vl_lightning.families.family import Family
from vl_lightning.families.qwen import fla_kernels
from vl_lightning.families.qwen.backbone import QwenBackbone
from vl_lightning.families.qwen.frontend import Boxes, QwenFrontend, VideoTime
from vl_lightning.families.qwen.serving import server_flags
from vl_lightning.families.qwen.small import make_model
from vl_lightning.families.serving import ServerFlags
from vl_lightning.pack import normalize

# From before transformers put the tower and the language model under `model`.
OLD_NAMES = [
    (re.compile(r"^visual\."), "model.visual."),
    (re.compile(r"^language_model\."), "model.language_model."),
    (re.compile(r"^model\.(?=layers\.|embed_tokens\.|norm\.)"), "model.language_model."),
]


@dataclass(frozen=True)
class Qwen(Family):
    vision_modules = ("model.visual",)
    video_time: VideoTime
    boxes: Boxes
    plain_norms: bool = True
    is_hybrid: bool = False
    """Most layers have linear attention."""
    prefix_cost: float = Family.prefix_cost
    shares_prefixes: bool = True
    moe: bool = False
    needs_transformers: str | None = None

    def frontend(self, config: PretrainedConfig) -> QwenFrontend:
        return QwenFrontend.of(config, self.video_time, self.boxes)

    def backbone(self, model: PreTrainedModel) -> QwenBackbone:
        return QwenBackbone(model, self.plain_norms, packs_attention=self.shares_prefixes)

    def make_small(self, folder: Path, model_type: str) -> None:
        make_model(folder, model_type, width=32)

    def stock_inputs(self, frontend: Frontend, input_ids: Tensor, media: Sequence[Media]) -> dict[str, Tensor]:
        types = (input_ids == frontend.image_id) + 2 * (input_ids == frontend.video_id)
        inputs = {"input_ids": input_ids, "mm_token_type_ids": types}
        for kind, pixels in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            if items := [item for item in media if item.is_video == (kind == "video")]:
                inputs[pixels] = torch.cat([normalize(item.load(), item.stats) for item in items])
                inputs[f"{kind}_grid_thw"] = torch.tensor([item.grid for item in items])
                if kind == "video" and self.video_time == "positions":
                    inputs["second_per_grid_ts"] = torch.tensor([item.seconds_per_step for item in items])
        return inputs

    @contextmanager
    def loading(self, config: PretrainedConfig, files: list[Path]) -> Iterator[None]:
        """Qwen3-VL's experts are published transposed, and saved again untransposed.

        transformers tells which by comparing with the parameter's shape. No shard has that shape, so under ZeRO-3
        and FSDP it would always transpose them.
        """
        kind = "qwen3_vl_moe"
        if config.model_type != kind or _has_transposed_experts(config, files):
            yield
            return
        conversions = get_checkpoint_conversion_mapping(kind)
        register_checkpoint_conversion_mapping(kind, [], overwrite=True)
        try:
            yield
        finally:
            register_checkpoint_conversion_mapping(kind, conversions, overwrite=True)

    def fsdp_fault(self, config: PretrainedConfig) -> str | None:
        has_ngrams = getattr(config.text_config, "ple_layer_ids", None)
        return "has n-gram embeddings, which give wrong results under FSDP" if has_ngrams else None

    def gradient_fault(self, device: torch.device) -> str | None:
        return fla_kernels.known_fault(device) if self.is_hybrid else None

    def server_flags(self, config: PretrainedConfig, processor: ProcessorMixin, is_adapter: bool) -> ServerFlags:
        return server_flags(config, processor, is_adapter)

    def notes(self) -> list[str]:
        if self.is_hybrid and find_spec("fla") is None:
            return [f"The linear-attention layers use a slow loop. For a fast one, run: {install_line('fla')}"]
        return []


def _has_transposed_experts(config: PretrainedConfig, files: list[Path]) -> bool:
    for path in files:
        with safe_open(path, "pt") as file:
            if name := next((name for name in file.offset_keys() if name.endswith("experts.down_proj")), None):
                return file.get_slice(name).get_shape()[1] != config.text_config.hidden_size
    return False


_QWEN3 = Qwen("stamps", "thousandths")
_QWEN3_5 = replace(_QWEN3, plain_norms=False, is_hybrid=True, prefix_cost=0.25)
# Ties in the indexer's top-k are broken by the row's length, so a prefix's output depends on what follows it.
_QWEN4 = replace(_QWEN3_5, shares_prefixes=False, needs_transformers="5.27")

FAMILIES = {
    "qwen2_vl": Qwen("index", "tagged"),
    "qwen2_5_vl": Qwen("positions", "pixels"),
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": replace(_QWEN3, moe=True),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": replace(_QWEN3_5, moe=True),
    "qwen4": _QWEN4,
    "qwen4_moe": replace(_QWEN4, moe=True),
    "qwen4_exp": replace(_QWEN4, moe=True),
}

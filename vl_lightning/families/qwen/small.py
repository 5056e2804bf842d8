"""Small models with Qwen's real architectures and processors, random weights and a byte-level vocabulary."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

_SPECIAL = (
    "endoftext im_start im_end object_ref_start object_ref_end box_start box_end "
    "vision_start vision_end vision_pad image_pad video_pad"
)
_MARKUP = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
_SPARE_ROWS = 14  # as in the published models, the embedding matrix is longer than the vocabulary
SHAPE_2B = {
    "tie_word_embeddings": True,
    "text_config": {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151_936,
        "initializer_range": 0.02,
        "rope_parameters": {"mrope_section": [24, 20, 20]},
    },
    "vision_config": {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "out_hidden_size": 2048,
        "depth": 24,
        "num_heads": 16,
        "initializer_range": 0.02,
        "deepstack_visual_indexes": [5, 11, 17],
    },
}
"""The overrides that give the default small model the shape of Qwen3-VL-2B."""


def make_model(
    folder: Path,
    model_type: str = "qwen3_vl",
    *,
    width: int = 64,
    layers: int = 3,
    tied: bool = False,
    initializer_range: float = 0.05,
    chat_template: str | None = None,
    seed: int = 0,
) -> Path:
    """Saves a model and its processor to `folder`."""
    processor = _processor(model_type, chat_template or Path(__file__).with_name("small_template.jinja").read_text())
    token_id = processor.tokenizer.convert_tokens_to_ids
    shared = {"initializer_range": initializer_range}
    text = _text_config(model_type, width, layers) | shared | {
        "vocab_size": len(processor.tokenizer) + _SPARE_ROWS,
        "tie_word_embeddings": tied,
        "bos_token_id": None,
        "eos_token_id": token_id("<|im_end|>"),
    }  # fmt: skip
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=_vision_config(model_type, width) | shared,
        tie_word_embeddings=tied,
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _processor(model_type: str, chat_template: str) -> transformers.ProcessorMixin:
    vocab = {symbol: number for number, symbol in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocab, merges=[], eos_token="<|im_end|>", pad_token="<|endoftext|>")
    tokenizer.add_tokens([f"<|{name}|>" for name in _SPECIAL.split()], special_tokens=True)
    tokenizer.add_tokens(_MARKUP)
    stamps = not model_type.startswith("qwen2")
    patch = 16 if stamps else 14
    cell = (2 * patch) ** 2  # pixels per token
    pixels = {"patch_size": patch, "size": {"shortest_edge": cell, "longest_edge": 64 * cell}}
    if stamps:
        pixels |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        videos = transformers.Qwen3VLVideoProcessor(
            **pixels | {"size": {"shortest_edge": cell, "longest_edge": 512 * cell}}, cap_pixels_per_frame=False
        )
    else:
        videos = transformers.Qwen2VLVideoProcessor(**pixels, cap_pixels_per_frame=False)
    name = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor"}.get(model_type, "Qwen3VLProcessor")
    return getattr(transformers, name)(
        transformers.Qwen2VLImageProcessor(**pixels), tokenizer, videos, chat_template=chat_template
    )


def _text_config(model_type: str, width: int, layers: int) -> dict[str, Any]:
    heads = width // 16
    is_qwen4 = model_type.startswith("qwen4")
    has_experts = model_type.endswith(("_moe", "_exp"))
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}
    config: dict[str, Any] = {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(1, heads // 2),
        "rope_parameters": rope,
    }
    if not model_type.startswith("qwen2"):
        config["head_dim"] = 16
    if has_experts:
        config |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width // 2}
    if is_qwen4 or model_type.startswith("qwen3_5"):
        rope |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
        attention = "indexed_attention" if is_qwen4 else "full_attention"
        config["layer_types"] = [attention if number % 2 else "linear_attention" for number in range(layers)]
        config |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        config |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        if has_experts:
            config["shared_expert_intermediate_size"] = width // 2
    if is_qwen4:
        config |= {"hc_count": 2, "hc_lowrank": 8, "indexer_n_heads": 16, "indexer_kv_heads": 1}
        config |= {"indexer_head_dim": 16, "indexer_budget": 32, "indexer_compress_ratio": 4}
        if has_experts:
            config |= {"ple_layer_ids": [1], "ple_embed_dim": 16, "heads_per_ngram": 2}
            config |= {"ngram_vocab_size_base": 100, "split_ngram_parts": 2}
    return config


def _vision_config(model_type: str, width: int) -> dict[str, Any]:
    config: dict[str, Any] = {"depth": 2, "num_heads": width // 16}
    if model_type == "qwen2_vl":
        return config | {"embed_dim": width, "hidden_size": width, "mlp_ratio": 2}
    config |= {"hidden_size": width, "intermediate_size": 2 * width, "out_hidden_size": width}
    if model_type == "qwen2_5_vl":
        return config | {"window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    config["num_position_embeddings"] = 64
    return config | ({"deepstack_visual_indexes": [0, 1]} if model_type.startswith("qwen3_vl") else {})

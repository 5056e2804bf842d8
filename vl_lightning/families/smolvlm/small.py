"""A small model with SmolVLM's real architecture and processor, random weights and a byte-level vocabulary."""

from importlib import import_module
from pathlib import Path

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

_TILE = 64
_PATCH = 8
_SCALE = 4
_SPECIAL = ["<|im_start|>", "<global-img>", "<fake_token_around_image>", "<image>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


def make_model(
    folder: Path, model_type: str, *, width: int = 64, tied: bool = False, initializer_range: float = 0.05
) -> Path:
    """Saves a model and its processor to `folder`."""
    processor = _processor(model_type)
    tokenizer = processor.tokenizer
    heads = width // 16
    shared = {"hidden_size": width, "intermediate_size": 2 * width, "initializer_range": initializer_range}
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    text = {"model_type": "llama", "num_hidden_layers": 3, "num_attention_heads": heads, "vocab_size": len(tokenizer)}
    vision = {"num_hidden_layers": 2, "num_attention_heads": heads, "image_size": _TILE, "patch_size": _PATCH}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text | shared | ids | {"num_key_value_heads": max(1, heads // 2), "tie_word_embeddings": tied},
        vision_config=vision | shared,
        scale_factor=_SCALE,
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
        tie_word_embeddings=tied,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _processor(model_type: str) -> "transformers.ProcessorMixin":
    vocab = {symbol: number for number, symbol in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.GPT2Tokenizer(
        vocab=vocab, merges=[], eos_token="<end_of_utterance>", pad_token="<|im_end|>"
    )
    tokenizer.add_tokens(_SPECIAL, special_tokens=True)
    sizes = {"size": {"longest_edge": 2 * _TILE}, "max_image_size": {"longest_edge": _TILE}}
    template = import_module("transformers.models.smolvlm.processing_smolvlm").DEFAULT_CHAT_TEMPLATE
    options = {"image_seq_len": (_TILE // _PATCH // _SCALE) ** 2, "chat_template": template}
    if model_type == "idefics3":
        return transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**sizes), tokenizer, **options)
    sampling = {"fps": 2, "max_frames": 64, "video_size": sizes["size"]}
    videos = transformers.SmolVLMVideoProcessor(**sizes, video_sampling=sampling)
    return transformers.SmolVLMProcessor(transformers.SmolVLMImageProcessor(**sizes), tokenizer, videos, **options)

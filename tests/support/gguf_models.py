"""Small Qwen models that llama.cpp's converter takes. It knows a tokenizer by its ids, so they have the real one."""

import json
import sys
from functools import cache

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, Qwen2Tokenizer

_ORDINARY_TOKEN = 1


@cache
def _vocabulary(llama_cpp):
    """From the file with which llama.cpp tests its own tokenizer."""
    sys.path.insert(0, str(llama_cpp / "gguf-py"))
    try:
        from gguf import GGUFReader
    finally:
        sys.path.pop(0)
    reader = GGUFReader(llama_cpp / "models/ggml-vocab-qwen2.gguf")
    tokens, kinds, merges = (
        reader.fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "token_type", "merges")
    )
    vocab = {token: number for number, token in enumerate(tokens) if kinds[number] == _ORDINARY_TOKEN}
    return vocab, [tuple(merge.split(" ")) for merge in merges]


def convertible(small, llama_cpp, folder):
    """Like the model in `small`, with the proportions that llama.cpp and Ollama take for granted."""
    processor = AutoProcessor.from_pretrained(small)
    vocab, merges = _vocabulary(llama_cpp)
    tokenizer = Qwen2Tokenizer(vocab=vocab, merges=merges, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    tokenizer.add_tokens(list(processor.tokenizer.added_tokens_decoder.values()))
    parts = (processor.image_processor, tokenizer, processor.video_processor)
    type(processor)(*parts, chat_template=processor.chat_template).save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)  # as published models have it

    config = AutoConfig.from_pretrained(small)
    for name in ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"):
        token = processor.tokenizer.convert_ids_to_tokens(getattr(config, name))
        setattr(config, name, tokenizer.convert_tokens_to_ids(token))
    text = config.text_config
    text.vocab_size = len(tokenizer)
    text.eos_token_id = tokenizer.eos_token_id
    if config.model_type == "qwen2_5_vl":
        config.vision_config.update({"depth": 4, "fullatt_block_indexes": [1, 3], "window_size": 112})
    else:
        config.vision_config.num_position_embeddings = 48 * 48
    if config.model_type == "qwen3_vl":
        text.head_dim = 128
        text.rope_parameters["mrope_section"] = [24, 20, 20]
    if config.model_type == "qwen3_5":
        text.num_hidden_layers = 4
        text.layer_types = [*["linear_attention"] * 3, "full_attention"]
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    if config.model_type == "qwen3_vl":  # Ollama reads the key that the published configs have
        stored = json.loads((folder / "config.json").read_text())
        stored["text_config"]["rope_theta"] = text.rope_parameters["rope_theta"]
        (folder / "config.json").write_text(json.dumps(stored))
    return folder

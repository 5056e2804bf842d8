"""Qwen3-VL with random weights and Qwen's real vocabulary, and the arithmetic that training it takes."""

import base64
import json
import sys
import time
import zipfile
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import torch
from environments import pip
from transformers import AutoConfig, AutoModelForImageTextToText, PretrainedConfig

LORA_RANK = 16
LORA_ALPHA = 32
LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LINEAR_TARGETS = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
VOCABULARY = 151_936
# In the order of their ids, which follow the ordinary tokens'.
CONTROL_TOKENS = (
    "<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|> "
    "<|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>"
)
ADDED_TOKENS = (
    "<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> <|file_sep|> "
    "<tool_response> </tool_response> <think> </think>"
)


@dataclass(frozen=True)
class Shape:
    """As in Qwen3-VL-2B: heads are 128 wide, two to a key; the tower is half as wide, with heads of 64."""

    width: int
    layers: int
    blocks: int
    deepstack: tuple[int, ...]
    rows: int
    """The default number of rows in a workload."""


SHAPES = {
    "tiny": Shape(256, 2, 2, (0,), rows=4),
    "quarter": Shape(512, 28, 24, (5, 11, 17), rows=8),
    "2b": Shape(2048, 28, 24, (5, 11, 17), rows=4),
}


def read_vocabulary(work: Path) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Qwen's tokens and merges, from the ranks that the qwen-agent wheel carries."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    wheel = work / "downloads" / "qwen_agent-0.0.34-py3-none-any.whl"
    if not wheel.exists():
        pip(sys.executable, "download", "--no-deps", "--only-binary=:all:", "qwen-agent==0.0.34", "-d", wheel.parent)
    with zipfile.ZipFile(wheel) as archive:
        lines = archive.read("qwen_agent/utils/qwen.tiktoken").splitlines()
    letters = bytes_to_unicode()
    ranks = {
        "".join(letters[byte] for byte in base64.b64decode(token)): int(rank) for token, rank in map(bytes.split, lines)
    }
    splits = ((token[:cut], token[cut:]) for token in ranks for cut in range(1, len(token)))
    merges = [(left, right) for left, right in splits if left in ranks and right in ranks]
    return ranks, sorted(merges, key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]], ranks[pair[1]]))


def save_processor(folder: Path, work: Path) -> None:
    """Writes the files that Qwen publishes, which every peer's transformers version reads."""
    from transformers import Qwen2Tokenizer

    ranks, merges = read_vocabulary(work)
    ranks |= {token: len(ranks) + number for number, token in enumerate(CONTROL_TOKENS.split())}
    tokenizer = Qwen2Tokenizer(ranks, merges, eos_token="<|im_end|>", model_max_length=262_144)
    tokenizer.add_tokens(CONTROL_TOKENS.split(), special_tokens=True)
    tokenizer.add_tokens(ADDED_TOKENS.split())
    tokenizer.chat_template = (files("trl") / "chat_templates/qwen3_vl.jinja").read_text()
    tokenizer.save_pretrained(folder)
    common = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "processor_class": "Qwen3VLProcessor"}
    common |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    image = {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
    }
    video = {
        "video_processor_type": "Qwen3VLVideoProcessor",
        "size": {"shortest_edge": 2**12, "longest_edge": 3 * 2**23},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(common | image))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(common | video))


def config_of(shape: Shape, family: str) -> PretrainedConfig:
    width = shape.width
    # Weights of this size keep the signal's scale, so the loss reacts to a wrong pixel or position.
    text = {"initializer_range": width**-0.5, "vocab_size": VOCABULARY, "num_hidden_layers": shape.layers}
    text |= {"hidden_size": width, "intermediate_size": 3 * width, "head_dim": 128}
    text |= {"num_attention_heads": width // 128, "num_key_value_heads": width // 256}
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    vision = {"initializer_range": (width / 2) ** -0.5, "depth": shape.blocks, "out_hidden_size": width}
    vision |= {"hidden_size": width // 2, "intermediate_size": 2 * width, "num_heads": width // 128}
    if family == "qwen3_5":  # as its 2B model: three linear layers to a full one, whose heads are 256 wide
        text |= {"num_hidden_layers": shape.layers * 6 // 7 or 1, "head_dim": 256, "num_attention_heads": width // 256}
        text |= {"num_key_value_heads": max(1, width // 1024)}
        text |= {"linear_num_key_heads": width // 128, "linear_num_value_heads": width // 128}
        rope |= {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    else:
        vision["deepstack_visual_indexes"] = list(shape.deepstack)
    ids = {"image_token_id": 151_655, "video_token_id": 151_656}
    return AutoConfig.for_model(
        family,
        text_config={**text, "rope_parameters": rope, "bos_token_id": 151_643, "eos_token_id": 151_645},
        vision_config=vision,
        tie_word_embeddings=True,
        **ids | {"vision_start_token_id": 151_652, "vision_end_token_id": 151_653},
    )


def build_model(folder: Path, shape: Shape, family: str, dtype: str, work: Path) -> None:
    config = config_of(shape, family)
    torch.manual_seed(0)
    partial = folder.with_suffix(".partial")
    AutoModelForImageTextToText.from_config(config, dtype=dtype).save_pretrained(partial)
    save_processor(partial, work)
    partial.rename(folder)


def needed_flops(shape: Shape, tokens: int, labels: int, patches: int) -> float:
    """The matmul work that a training pass over one row with one image cannot avoid."""
    width = shape.width
    tower = width // 2
    block = 2 * patches * 12 * tower**2 + 4 * patches**2 * tower
    merger = 2 * (patches / 4) * 4 * tower * (4 * tower + width)
    vision = 2 * patches * (3 * 2 * 16 * 16) * tower + shape.blocks * block + (1 + len(shape.deepstack)) * merger

    def linear(inputs: int, outputs: int) -> int:
        """Per token. A frozen weight: forward, and backward to the input. LoRA: also its own gradient."""
        return 4 * inputs * outputs + 6 * LORA_RANK * (inputs + outputs)

    keys_and_values = 2 * linear(width, width // 2)
    others = 2 * linear(width, width) + 3 * linear(width, 3 * width)  # In the last layer, only at the labels.
    attention = 3 * 2 * tokens**2 * width  # Causal, so half of the square. Backward is twice the forward.
    language = shape.layers * (tokens * keys_and_values + attention) + ((shape.layers - 1) * tokens + labels) * others
    first_input = 2 * tokens * 2 * width**2  # The first layer's q, k and v pass no gradient to the embeddings.
    return vision + language - first_input + 4 * labels * width * VOCABULARY


def matmul_rate(shape: Shape, tokens: int, device: str, dtype_name: str) -> float:
    """FLOP/s of the MLP's matmul over a step's tokens: the best of ten bursts."""
    dtype = getattr(torch, dtype_name)
    inputs = torch.randn(tokens, shape.width, dtype=dtype, device=device)
    weight = torch.randn(3 * shape.width, shape.width, dtype=dtype, device=device)
    output = inputs @ weight.T
    flops = 2 * tokens * weight.numel()
    repeats = 200 if device == "cuda" else max(1, int(3e10 / flops))
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        for _ in range(repeats):
            torch.mm(inputs, weight.T, out=output)
        output[0, 0].item()  # Waits for the device.
        seconds.append(time.perf_counter() - start)
    return repeats * flops / min(seconds)

"""Small chat data, and the plain computation on it: stock transformers + PEFT, one unpadded row at a time."""

import json

import av
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from media_files import noise, write_image, write_video
from packaging.version import Version
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata

_QWEN_TURN = ["<|im_start|>assistant\n", "<|im_end|>"]
HAS_OLD_VIDEOS = Version(transformers.__version__) < Version("5.20")
"""Its Qwen3 processor leaves a stray pair of markers around a video, and its Qwen2 ignores a long one's duration."""


def as_published(processor, text):
    is_stray = HAS_OLD_VIDEOS and type(processor).__name__ == "Qwen3VLProcessor"
    return text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>") if is_stray else text


def chat(*texts, **media):
    roles = ["user", "assistant"]
    return {"messages": [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)], **media}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def mixed_rows(folder):
    """Text, image, multi-image, multi-turn and video rows; some share their media."""
    folder.mkdir(parents=True, exist_ok=True)
    a, b, c = (str(folder / f"{name}.png") for name in "abc")
    for seed, (path, size) in enumerate([(a, (64, 64)), (b, (150, 70)), (c, (40, 100))]):
        write_image(path, *size, seed)
    clip = str(folder / "clip.mp4")
    write_video(clip, [noise(64, 64, seed) for seed in range(12)], 4)
    return [
        chat("<image>What is this?", "Noise.", images=[a]),
        chat("Two and two?", "Four, of course."),
        chat("<image>What colour?", "All of them.", images=[a]),
        chat("<video>What happens?", "It flickers.", videos=[clip]),
        chat("<image> or <image>?", "The first.", images=[b, c]),
        chat("<image>Look.", "Yes.", "And <image>?", "No, not that.", images=[a, c]),
        chat("<video>How long?", "3 s", videos=[clip]),
        chat("Before <image> after", "In between.", images=[b]),
    ]


def stock_inputs(processor, row, prompt_only=False):
    """What the stock processor makes of a row, with labels found by a search for the assistant's turns."""
    messages = []
    for message in row["messages"][: -1 if prompt_only else None]:
        pieces = message["content"].replace("<image>", "\0image\0").replace("<video>", "\0video\0").split("\0")
        parts = [
            {"type": piece} if n % 2 else {"type": "text", "text": piece} for n, piece in enumerate(pieces) if piece
        ]
        messages.append({"role": message["role"], "content": parts})
    text = processor.apply_chat_template(messages, add_generation_prompt=prompt_only, enable_thinking=False)
    media = {}
    if row.get("images"):
        media["images"] = [Image.open(path).convert("RGB") for path in row["images"]]
    is_smolvlm = hasattr(processor, "image_seq_len")
    for path in row.get("videos", []):
        with av.open(path) as container:
            fps = float(container.streams.video[0].average_rate)
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        metadata = VideoMetadata(total_num_frames=len(frames), fps=fps, duration=len(frames) / fps)
        if not is_smolvlm:  # whose processor picks the frames itself
            metadata.frames_indices = np.linspace(0, len(frames) - 1, int(metadata.duration * 2)).round().astype(int)
            frames = frames[metadata.frames_indices]
        media |= {
            "videos": [[frames]] if is_smolvlm else [frames],
            "video_metadata": [metadata],
            "do_sample_frames": is_smolvlm,
        }
    inputs = dict(processor(text=[as_published(processor, text)], return_tensors="pt", **media))
    inputs.pop("video_metadata", None)
    ids, encode = inputs["input_ids"][0].tolist(), processor.tokenizer.encode
    header, [end] = map(encode, ["Assistant:", "<end_of_utterance>"] if is_smolvlm else _QWEN_TURN)
    thinking = encode("<think>\n")
    labels = torch.full_like(inputs["input_ids"], -100)
    for start in range(len(ids) * (not prompt_only)):
        if ids[start : start + len(header)] == header:
            first = start + len(header)
            first += len(thinking) * (ids[first : first + len(thinking)] == thinking)
            labels[0, first : ids.index(end, first) + 2] = inputs["input_ids"][0, first : ids.index(end, first) + 2]
    return inputs, labels


def stock_model(base, adapter=None, trainable=False):
    model = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    return PeftModel.from_pretrained(model, adapter, is_trainable=trainable) if adapter else model


def stock_loss(model, base, rows):
    """The mean over all labelled tokens of the rows."""
    processor, total, count = AutoProcessor.from_pretrained(base), 0, 0
    for row in rows:
        inputs, labels = stock_inputs(processor, row)
        logits = model(**inputs, use_cache=False).logits
        total = total + F.cross_entropy(logits[0, :-1].float(), labels[0, 1:], reduction="sum")
        count += int((labels[0, 1:] != -100).sum())
    return total / count

"""The flags with which servers size Qwen's images and sample its videos as training does."""

from typing import Any

from transformers import PretrainedConfig, ProcessorMixin

from vl_lightning.families.qwen.media import is_qwen2
from vl_lightning.families.serving import Flags, ServerFlags


def server_flags(config: PretrainedConfig, processor: ProcessorMixin, is_adapter: bool) -> ServerFlags:
    videos = processor.video_processor
    frames = {"fps": videos.fps, "min_frames": videos.min_frames, "max_frames": videos.max_frames}
    vllm: Flags = {"--media-io-kwargs": {"video": frames}}
    arguments = _sizes(processor) if is_adapter else {}
    if is_qwen2(videos):  # vLLM has sampled the frames, and would have this processor sample them again
        arguments.setdefault("videos_kwargs", {})["do_sample_frames"] = False
    if arguments:
        vllm["--mm-processor-kwargs"] = arguments
    if config.model_type == "qwen4_moe":
        vllm["--tokenizer-mode"] = "hf"  # by default it has an encoder of its own, which reads no chat template
    limits = _limits(processor.image_processor)
    cell = (videos.patch_size * videos.merge_size) ** 2
    llama_cpp: Flags = {
        "--image-min-tokens": max(1, limits["shortest_edge"] // cell),
        "--image-max-tokens": max(1, limits["longest_edge"] // cell),
    }
    return ServerFlags(vllm, llama_cpp, reasoning_parser="qwen3")


def _sizes(processor: ProcessorMixin) -> dict[str, Any]:
    videos = processor.video_processor
    of_videos: dict[str, Any] = {"size": _limits(videos)}
    if videos.cap_pixels_per_frame:
        of_videos |= {"cap_pixels_per_frame": True, "max_video_tokens": videos.max_video_tokens}
    return {"images_kwargs": {"size": _limits(processor.image_processor)}, "videos_kwargs": of_videos}


def _limits(part: Any) -> dict[str, int]:
    return {name: part.size[name] for name in ("shortest_edge", "longest_edge")}

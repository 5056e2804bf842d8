"""Sizes images and videos as the model's processor does, and cuts them into patches."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms
from transformers import BaseVideoProcessor, ProcessorMixin
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from vl_lightning.data.limits import MAX_PIXELS
from vl_lightning.data.media import clip_of, probe_image, probe_video
from vl_lightning.data.media.planning import at_hand, channels_first, check_asked_size, described
from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.data.row import Image, Video
from vl_lightning.data.sample import Media
from vl_lightning.errors import require

_MAX_ASPECT = 200  # the processors refuse more, so thinner pictures are stretched to this
_MAX_VIDEO_ASPECT = 190  # Qwen3 enlarges and rounds a thin frame before it checks
_DEFAULT_FPS = 2.0


def configure_processor(processor: ProcessorMixin, settings: Preprocessing) -> None:
    images = processor.image_processor
    videos = processor.video_processor
    longest = settings.max_pixels or max(images.size["longest_edge"], settings.min_pixels or 0)
    shortest = settings.min_pixels or min(images.size["shortest_edge"], longest)
    images.size = type(images.size)(shortest_edge=shortest, longest_edge=longest)
    videos.do_sample_frames = True  # by default those before Qwen3 take every frame
    videos.fps = settings.video_fps or videos.fps or _DEFAULT_FPS
    videos.max_frames = settings.video_max_frames or videos.max_frames
    videos.min_frames = min(videos.min_frames, videos.max_frames)
    videos.cap_pixels_per_frame = bool(videos.cap_pixels_per_frame)
    if settings.video_max_pixels:
        for name, value in _frame_limit(videos, settings.video_max_pixels).items():
            setattr(videos, name, value)


def is_qwen2(videos: BaseVideoProcessor) -> bool:
    """Its `size` bounds each frame, and it samples whole steps of frames."""
    return type(videos).__name__.startswith("Qwen2")


def _frame_limit(videos: BaseVideoProcessor, pixels: int) -> dict[str, Any]:
    """The video processor's settings that hold each frame to `pixels`."""
    size = type(videos.size)
    shortest = videos.size["shortest_edge"]
    if is_qwen2(videos):
        return {"size": size(shortest_edge=min(shortest, pixels), longest_edge=pixels)}
    # From Qwen3 on, `size` bounds the whole video, and a frame may always have 1.05 x shortest_edge.
    cell = (videos.patch_size * videos.merge_size) ** 2
    return {
        "size": size(shortest_edge=min(shortest, int(pixels / 1.05)), longest_edge=videos.size["longest_edge"]),
        "cap_pixels_per_frame": True,
        "max_video_tokens": max(1, pixels // cell),
    }


class QwenPlanner:
    """Makes a `Media` from a file's header. Pixels stay uint8; the device normalises them."""

    def __init__(self, processor: ProcessorMixin, patch: int, frames_per_step: int, merge: int) -> None:
        self.images = processor.image_processor
        self.videos = processor.video_processor
        self.patch = patch
        self.frames_per_step = frames_per_step
        self.merge = merge
        for part in (self.images, self.videos):
            require(
                part.patch_size == patch,
                f"The processor cuts patches of {part.patch_size} pixels and the model takes {patch}. "
                "Set data.processor_path to the model's own processor.",
            )
        self._cell = patch * merge
        self._limits = self.images.size["shortest_edge"], self.images.size["longest_edge"]
        self._image_stats = tuple(self.images.image_mean), tuple(self.images.image_std)
        self._video_stats = tuple(self.videos.image_mean), tuple(self.videos.image_std)
        self._frame_sizes: dict[tuple[int, tuple[int, int], int | None], tuple[int, int]] = {}

    def settings(self) -> list[Any]:
        return [self.images.to_dict(), self.videos.to_dict()]

    def plan(self, part: Image | Video) -> Media:
        return self._plan_image(at_hand(part)) if isinstance(part, Image) else self._plan_video(at_hand(part))

    def _plan_image(self, image: Image) -> Media:
        check_asked_size(image)
        size = probe_image(image)
        most = image.max_pixels or max(self._limits[1], image.min_pixels or 0)
        limits = (min(image.min_pixels or self._limits[0], most), most)
        wanted = _not_too_thin(image.size or size, _MAX_ASPECT)
        height, width = smart_resize(*wanted, self._cell, *((self._cell**2, MAX_PIXELS) if image.size else limits))
        return Media(
            grid=(1, height // self.patch, width // self.patch),
            stats=self._image_stats,
            size=size,
            **described(
                image,
                (height, width, self._image_stats),
                [],
                (width, height),
                partial(self._image_patches, height, width),
            ),
        )

    def _plan_video(self, video: Video) -> Media:
        info = probe_video(video)
        clip = clip_of(video, info)
        count = min(len(clip), self.videos.max_frames)
        step = self.frames_per_step
        if video.frames:
            count = min(len(clip), video.frames)
        elif not isinstance(video.source, tuple):
            wanted = (clip.end - clip.start) * (video.fps or self.videos.fps or _DEFAULT_FPS) + 1e-6
            count = int(min(count, max(wanted, self.videos.min_frames)))
            if is_qwen2(self.videos) and count > step:
                count -= count % step
        # Evenly spread in time, from the first frame to the last. From Qwen3 on that is the processor's own choice.
        places = np.interp(np.linspace(clip.times[0], clip.times[-1], count), clip.times, np.arange(len(clip)))
        picks = np.pad(places.round(6).round().astype(int), (0, -count % step), "edge")
        frames = clip.frames[picks].tolist()
        height, width = self._frame_size(max(count, step), (info.width, info.height), video.max_pixels)
        seconds_per_step = step * (clip.end - clip.start) / count
        sizing = (height, width, self._video_stats, seconds_per_step)
        return Media(
            grid=(len(frames) // step, height // self.patch, width // self.patch),
            stats=self._video_stats,
            size=(info.width, info.height),
            seconds_per_step=seconds_per_step,
            times=((clip.times[picks[::step]] + clip.times[picks[step - 1 :: step]]) / 2).tolist(),
            interval=(clip.start, clip.end),
            **described(video, sizing, frames, (width, height), partial(self._video_patches, height, width)),
        )

    def _frame_size(self, frames: int, size: tuple[int, int], max_pixels: int | None) -> tuple[int, int]:
        """Asks the processor, with a tensor that has a shape and no data."""
        key = (frames, size, max_pixels)
        if key not in self._frame_sizes:
            videos = copy.copy(self.videos)
            vars(videos).update(_frame_limit(videos, max_pixels) if max_pixels else {})
            resized = videos.resize(
                torch.empty(1, frames, 3, *_not_too_thin(size, _MAX_VIDEO_ASPECT), device="meta"),
                size=videos.size,
                resample=videos.resample,
                factor=self._cell,
                temporal_factor=self.frames_per_step,
                cap_pixels_per_frame=videos.cap_pixels_per_frame,
            )
            self._frame_sizes[key] = (resized.shape[-2], resized.shape[-1])
        return self._frame_sizes[key]

    def _image_patches(self, height: int, width: int, pictures: Iterable[np.ndarray]) -> Tensor:
        frame = _resized(pictures, height, width)
        return self._patches(frame.expand(self.frames_per_step, -1, -1, -1))

    def _video_patches(self, height: int, width: int, pictures: Iterable[np.ndarray]) -> Tensor:
        return self._patches(_resized(pictures, height, width))

    def _patches(self, frames: Tensor) -> Tensor:
        """(frames, 3, H, W) -> (patches, values), with the patches that merge into one token next to each other."""
        step = self.frames_per_step
        merge = self.merge
        patch = self.patch
        count, channels, height, width = frames.shape
        cells = frames.reshape(
            count // step, step, channels, height // self._cell, merge, patch, width // self._cell, merge, patch
        )
        return cells.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, channels * step * patch**2)


def _resized(frames: Iterable[np.ndarray], height: int, width: int) -> Tensor:
    """Shrinks each frame before the next is decoded."""
    bicubic = transforms.InterpolationMode.BICUBIC
    tensors = map(channels_first, frames)
    return torch.stack([transforms.resize(frame, [height, width], bicubic, antialias=True) for frame in tensors])


def _not_too_thin(size: tuple[int, int], aspect: int) -> tuple[int, int]:
    """(width, height) -> (height, width)."""
    least = -(-max(size) // (aspect - 1)) if max(size) > aspect * min(size) else 1
    return max(size[1], least), max(size[0], least)

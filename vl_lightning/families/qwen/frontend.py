"""Qwen's data side."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
from torch import Tensor
from transformers import PretrainedConfig, ProcessorMixin

from vl_lightning.data.frontend import Folded, Frontend, Markers
from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.data.sample import Media, Sample
from vl_lightning.families.qwen.batches import BatchPreset
from vl_lightning.families.qwen.folding import set_timing, split_stamp, stamp, stamped_timing, unchanged_pictures
from vl_lightning.families.qwen.media import QwenPlanner, configure_processor
from vl_lightning.pack import Grid

VideoTime = Literal["index", "positions", "stamps"]
"""How a video's time reaches the model: not at all, in M-RoPE positions, or as "<1.5 seconds>" before each step."""
Boxes = Literal["tagged", "pixels", "thousandths"]
"""tagged: 0-1000 between box tokens. pixels: [x1, y1, x2, y2] of the resized image. thousandths: that, 0-1000."""

_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"


@dataclass(frozen=True)
class QwenFrontend(Frontend):
    markers = Markers(
        image="<|image_pad|>",
        video="<|video_pad|>",
        ends=("<|im_end|>", "<|endoftext|>"),
        structure=r"\|(?:im_start|im_end|endoftext|vision_start|vision_end|vision_pad|image_pad|video_pad)\|>",
        between_turns=r"(?=<\|im_start\|>)",
        assistant="<|im_start|>assistant\n",
        system="<|im_start|>system",
    )
    vision_start_id: int
    vision_end_id: int
    patch: int
    frames_per_step: int
    tokens_per_second: float
    video_time: VideoTime
    boxes: Boxes

    @classmethod
    def of(cls, config: PretrainedConfig, video_time: VideoTime, boxes: Boxes) -> Self:
        vision = config.vision_config
        return cls(
            image_id=config.image_token_id,
            video_id=config.video_token_id,
            vocab_size=config.text_config.vocab_size,
            patch_values=3 * vision.temporal_patch_size * vision.patch_size**2,
            merge=vision.spatial_merge_size,
            vision_start_id=config.vision_start_token_id,
            vision_end_id=config.vision_end_token_id,
            patch=vision.patch_size,
            frames_per_step=vision.temporal_patch_size,
            tokens_per_second=getattr(vision, "tokens_per_second", 1),
            video_time=video_time,
            boxes=boxes,
        )

    def configure(self, processor: ProcessorMixin, preprocessing: Preprocessing) -> None:
        configure_processor(processor, preprocessing)

    def planner(self, processor: ProcessorMixin) -> QwenPlanner:
        return QwenPlanner(processor, self.patch, self.frames_per_step, self.merge)

    def with_media(self, text: str, media: Sequence[Media]) -> str:
        if self.video_time != "stamps" or _VIDEO not in text:
            return text
        stamped = ("".join(stamp(time) + _VIDEO for time in item.times) for item in media if item.is_video)
        return re.sub(re.escape(_VIDEO), lambda _: next(stamped, _VIDEO), text)

    def runs(self, grid: Grid) -> int:
        return grid[0] if self.video_time == "stamps" else 1  # there each step is a picture of its own

    def grid_fault(self, grid: Grid, is_video: bool) -> str | None:
        if grid[1] % self.merge or grid[2] % self.merge:
            return f"its height and width must be multiples of {self.merge}"
        return None if is_video or grid[0] == 1 else "an image cannot have several steps in time"

    def picture(self, patches: Tensor, grid: Grid) -> Tensor:
        steps, height, width = grid
        merge = self.merge
        patch = self.patch
        cells = patches.view(steps, height // merge, width // merge, merge, merge, 3, -1, patch, patch)[0, ..., 0, :, :]
        return cells.permute(4, 0, 2, 5, 1, 3, 6).reshape(3, height * patch, width * patch)

    def frames(self, patches: Tensor, media: Media) -> Tensor:
        steps, height, width = media.grid
        merge = self.merge
        patch = self.patch
        cells = patches.view(steps, height // merge, width // merge, merge, merge, 3, -1, patch, patch)
        frames = cells.permute(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(-1, 3, height * patch, width * patch)
        return frames if media.is_video else frames[:1]

    def folded(self, prompt: Sample, processor: ProcessorMixin) -> Folded:
        ids = prompt.input_ids.tolist()
        folded = Folded(processor=unchanged_pictures(self.patch * self.merge))
        done = 0
        for item, start, stop in self.media_spans(prompt):
            if item.is_video and self.video_time == "stamps":  # its placeholder takes in the stamps and the markers
                before, first_stamp = split_stamp(ids[done : start - 1], item.times[0], processor.tokenizer)
                folded.add(before)
                placeholder = [self.vision_start_id, self.video_id, self.vision_end_id]
                folded.add(placeholder, first_stamp + ids[start - 1 : stop + 1])
                set_timing(folded, stamped_timing(item, self.frames_per_step))
                done = stop + 1
                continue
            folded.add(ids[done:start])
            folded.add([ids[start]], ids[start:stop])
            if item.is_video and self.video_time == "positions":
                set_timing(folded, {"fps": self.frames_per_step / item.seconds_per_step})
            done = stop
        folded.add(ids[done:])
        return folded

    def positions(self, sample: Sample) -> np.ndarray:
        """M-RoPE: one count for text, and time, height and width within media."""
        positions = np.empty((3, len(sample.input_ids)), np.int64)
        slots = self.media_positions(sample.input_ids)
        done = following = 0  # tokens placed, and the position that the next one gets
        for item in sample.media:
            runs = self.runs(item.grid)
            steps, height, width = item.grid
            cells = np.indices((steps // runs, height // self.merge, width // self.merge)).reshape(3, -1)
            if item.is_video and self.video_time == "positions":
                interval = np.float32(item.seconds_per_step) * np.float32(self.tokens_per_second)
                cells[0] = cells[0].astype(np.float32) * interval
            for _ in range(runs):
                start = slots[0]
                size = cells.shape[1]
                positions[:, done:start] = following + np.arange(start - done)
                following += start - done
                positions[:, start : start + size] = following + cells
                following += cells.max() + 1
                done = start + size
                slots = slots[size:]
        positions[:, done:] = following + np.arange(len(sample.input_ids) - done)
        return positions

    @property
    def vision_ids(self) -> tuple[int, ...]:
        return (self.image_id, self.video_id, self.vision_start_id, self.vision_end_id)

    def bare_ids(self, grid: Grid, is_video: bool) -> list[int]:
        ids = super().bare_ids(grid, is_video)
        runs = self.runs(grid)
        return [self.vision_start_id, *ids[: len(ids) // runs], self.vision_end_id] * runs

    def open_batches(self, path: Path) -> BatchPreset:
        return BatchPreset(path, self)

    def box_extent(self, image: Media) -> tuple[int, int]:
        if self.boxes == "pixels":
            return image.grid[2] * self.patch, image.grid[1] * self.patch
        return super().box_extent(image)

    def box_text(self, values: list[int]) -> str:
        if self.boxes != "tagged":
            return super().box_text(values)
        corners = ",".join(f"({x},{y})" for x, y in zip(values[::2], values[1::2], strict=True))
        return f"<|box_start|>{corners}<|box_end|>"

    def ref_text(self, name: str) -> str:
        return f"<|object_ref_start|>{name}<|object_ref_end|>" if self.boxes == "tagged" else name

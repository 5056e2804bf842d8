"""Smaller media for a row that is too long. What it gets depends on that row alone."""

import copy
from collections.abc import Callable
from dataclasses import replace

from transformers import ProcessorMixin

from vl_lightning.data.frontend import Frontend, MediaPlanner
from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.data.sample import Sample
from vl_lightning.errors import UserError

Limits = dict[str, int]
"""Some of the settings of `Preprocessing`."""

# The first of each is what the recipes use. Frames shrink before fewer are taken.
_FOR_IMAGES = [{"max_pixels": (1 << 20) >> halvings} for halvings in range(9)]
_FOR_VIDEOS = [{"video_max_pixels": side * side} for side in (512, 384, 256)] + [
    {"video_max_pixels": side * side, "video_max_frames": frames}
    for side, frames in [(512, 32), (256, 128), (256, 64), (512, 16), (256, 32), (256, 16), (512, 4), (128, 8), (64, 4)]
]


class Shrinker:
    """It leaves alone the kind of media for which the user has `given` a limit."""

    def __init__(self, processor: ProcessorMixin, frontend: Frontend, given: Preprocessing) -> None:
        self._processor = processor
        self._frontend = frontend
        self._given = given
        self._planners: dict[str, MediaPlanner | None] = {}

    def fit(self, sample: Sample, room: int, encode: Callable[[MediaPlanner], Sample]) -> tuple[Limits, Sample] | None:
        """The first limits at which the row has at most `room` tokens. None if its media are not what is too long."""
        if 2 * max(variant.label_count for variant in (sample, *sample.others)) > room:
            return None
        text_tokens = len(sample.input_ids) - len(self._frontend.media_positions(sample.input_ids))
        if sample.modality != "video" and text_tokens > 2 * room:  # some of those only frame the media
            return None
        for limits in self._candidates(sample):
            planner = self.planner(limits)
            if planner and longest(smaller := encode(planner)) <= room:
                return limits, smaller
        return None

    def planner(self, limits: Limits) -> MediaPlanner | None:
        """None for limits below the family's least, or below data.min_pixels."""
        if (key := repr(limits)) not in self._planners:
            processor = copy.copy(self._processor)
            for name in ("image_processor", "video_processor"):
                if hasattr(processor, name):
                    setattr(processor, name, copy.deepcopy(getattr(processor, name)))
            try:
                self._frontend.configure(processor, replace(self._given, **limits))  # type: ignore[arg-type]
                self._planners[key] = self._frontend.planner(processor)
            except UserError:
                self._planners[key] = None
        return self._planners[key]

    def _candidates(self, sample: Sample) -> list[Limits]:
        given = self._given
        has_images = not given.max_pixels and any(not item.is_video for item in sample.all_media)
        has_videos = any(item.is_video for item in sample.all_media)
        if not has_videos or given.video_max_pixels or given.video_max_frames:
            return _FOR_IMAGES if has_images else []
        if not has_images:
            return _FOR_VIDEOS
        return _FOR_VIDEOS + [images | videos for images in _FOR_IMAGES[::2] for videos in _FOR_VIDEOS[::2]]


def longest(sample: Sample) -> int:
    return max(len(variant.input_ids) for variant in (sample, *sample.others))

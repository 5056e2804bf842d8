"""Cuts images into tiles and samples videos. The processor does the resizing and writes the text around them."""

import math
from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from transformers import ProcessorMixin
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata

from vl_lightning.data.media import clip_of, probe_image, probe_video
from vl_lightning.data.media.planning import at_hand, channels_first, described
from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.data.row import Image, Video
from vl_lightning.data.sample import Media
from vl_lightning.errors import RowError, require

NO_VIDEO = "this model takes images only"
_MOST_TILES_ALONG = 6  # the vocabulary has tokens for no more rows and columns


def configure_processor(processor: ProcessorMixin, settings: Preprocessing, takes_video: bool) -> None:
    """An image's longer edge is always resized to `size`, so the pixel limits come down to tiles along that edge."""
    images = processor.image_processor
    tile = images.max_image_size["longest_edge"]
    longest = images.size["longest_edge"]
    if settings.max_pixels:
        longest = _longest_edge(settings.max_pixels, tile)
    elif settings.min_pixels and settings.min_pixels > longest**2:
        longest = tile * min(math.ceil(math.sqrt(settings.min_pixels) / tile), _MOST_TILES_ALONG)
    images.size = SizeDict(longest_edge=longest)
    for key in ("max_pixels", "video_max_pixels"):
        value = getattr(settings, key)
        require(not value or value >= tile**2, f"data.{key} is {value}; the least is one tile, {tile**2} pixels.")
    if not takes_video:
        for key in ("video_fps", "video_max_frames", "video_max_pixels"):
            require(not getattr(settings, key), f"data.{key} is set, but {NO_VIDEO}. Remove it, or use SmolVLM2.")
        return
    videos = processor.video_processor
    videos.fps = settings.video_fps or videos.fps
    videos.num_frames = settings.video_max_frames or videos.num_frames
    if hasattr(videos, "video_sampling"):  # on loading, it wins over those two
        videos.video_sampling |= {"fps": videos.fps, "max_frames": videos.num_frames}


def _longest_edge(max_pixels: int, tile: int) -> int:
    return tile * min(max(math.isqrt(max_pixels) // tile, 1), _MOST_TILES_ALONG)


class SmolPlanner:
    def __init__(self, processor: ProcessorMixin, patch: int, side: int, tile_tokens: int, takes_video: bool) -> None:
        self.processor = processor
        self.patch = patch
        self.side = side
        self.images = processor.image_processor
        self.videos = processor.video_processor if takes_video else None
        self.tile = self.images.max_image_size["longest_edge"]
        require(
            self.tile // patch == side and processor.image_seq_len == tile_tokens,
            f"The processor makes {processor.image_seq_len} tokens of a tile of {self.tile} pixels, and the model "
            f"{tile_tokens} of {side * patch}. Set data.processor_path to the model's own processor.",
        )

    def settings(self) -> object:
        return [self.images.to_dict(), self.videos and self.videos.to_dict()]

    def plan(self, part: Image | Video) -> Media:
        return self._plan_image(at_hand(part)) if isinstance(part, Image) else self._plan_video(at_hand(part))

    def _plan_image(self, image: Image) -> Media:
        if image.size or image.min_pixels:
            detail = "an image has resized_height or min_pixels, and this model takes whole tiles"
            raise RowError("size not taken", detail, "Give max_pixels in its place.")
        width, height = probe_image(image)
        longest = _longest_edge(image.max_pixels, self.tile) if image.max_pixels else self.images.size["longest_edge"]
        # 0 rows and columns: the whole image is the only tile.
        _, rows, columns = self.images.get_number_of_image_patches(height, width, {"size": {"longest_edge": longest}})
        stats = tuple(self.images.image_mean), tuple(self.images.image_std)
        return Media(
            grid=(rows * columns + 1, self.side, self.side),
            stats=stats,
            size=(width, height),
            markup=self._folded(self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)),
            **described(
                image,
                (longest, rows, columns, stats),
                [],
                self._seen_size(longest, rows, columns),
                partial(self._image_patches, longest),
            ),
        )

    def _plan_video(self, video: Video) -> Media:
        if self.videos is None:
            raise RowError("video not taken", NO_VIDEO, "Use SmolVLM2, or give some frames as images.")
        info = probe_video(video)
        clip = clip_of(video, info)
        clip_rate = len(clip) / (clip.end - clip.start)
        rate = clip_rate if isinstance(video.source, tuple) else video.fps or self.videos.fps  # listed frames all count
        metadata = VideoMetadata(len(clip), clip_rate, duration=clip.end - clip.start)
        picks = self.videos.sample_frames(metadata, video.frames, fps=clip_rate if video.frames else rate)
        frames = clip.frames[np.asarray(picks)].tolist()
        times = clip.times[np.asarray(picks)].round(6).tolist()
        shown = SimpleNamespace(fps=clip_rate, timestamps=times, duration=round(info.duration, 6))
        inputs = {"video_metadata": [shown], "pixel_values": np.empty((1, len(frames), 0))}
        scale = self.videos.size["longest_edge"] / max(info.width, info.height)
        seen_size = (max(1, round(info.width * scale)), max(1, round(info.height * scale)))
        stats = tuple(self.videos.image_mean), tuple(self.videos.image_std)
        return Media(
            grid=(len(frames), self.side, self.side),
            stats=stats,
            size=(info.width, info.height),
            seconds_per_step=(clip.end - clip.start) / len(frames),
            times=times,
            interval=(clip.start, clip.end),
            markup=self._folded(self.processor.replace_video_token(inputs, 0)),
            **described(video, (self.videos.size, stats), frames, seen_size, self._video_patches),
        )

    def _seen_size(self, longest: int, rows: int, columns: int) -> tuple[int, int] | None:
        """The size that the processor cuts into these tiles with no resizing, if there is one."""
        if not rows:
            return longest, longest
        return (columns * self.tile, rows * self.tile) if max(rows, columns) * self.tile == longest else None

    def _folded(self, markup: str) -> str:
        token = self.processor.image_token
        return markup.replace(token * self.processor.image_seq_len, token)

    def _image_patches(self, longest: int, pictures: Iterable[np.ndarray]) -> Tensor:
        as_bytes = {"do_rescale": False, "do_normalize": False, "do_pad": False, "return_tensors": "pt"}
        tiles = self.images([list(map(PIL.Image.fromarray, pictures))], size={"longest_edge": longest}, **as_bytes)
        return self._patches(tiles["pixel_values"][0].to(torch.uint8))

    def _video_patches(self, pictures: Iterable[np.ndarray]) -> Tensor:
        videos = self.processor.video_processor
        size = SizeDict(**videos.size)
        decoded = (channels_first(frame)[None] for frame in pictures)
        return self._patches(torch.cat([videos.resize(frame, size, videos.resample) for frame in decoded]))

    def _patches(self, tiles: Tensor) -> Tensor:
        """(tiles, 3, H, W) -> (patches, values). Like the tower, this drops a margin that fills no patch."""
        cells = tiles.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        return cells.permute(0, 2, 3, 1, 4, 5).reshape(-1, 3 * self.patch**2)

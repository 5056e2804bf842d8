"""A video: a file, or a list of frames. Only a file needs PyAV, so only a file imports it."""

from collections.abc import Iterator, Sequence

import numpy as np
import PIL.Image

from vl_lightning.data import limits
from vl_lightning.data.media.images import load_image, probe_image
from vl_lightning.data.media.video_info import VideoInfo
from vl_lightning.data.row import Image, Video
from vl_lightning.errors import RowError

FRAME_LIST_FPS = 2.0


def probe_video(video: Video) -> VideoInfo:
    """Describes the whole video, whatever its `start` and `end`."""
    if not isinstance(video.source, tuple):
        from vl_lightning.data.media.video_decoding import probe

        return probe(video.source)
    if not video.source:
        raise RowError("empty video", "its list of frames is empty", "List at least one frame.")
    limits.check_frames(len(video.source), limits.MAX_LISTED_FRAMES, "the list of frames")
    sizes = [probe_image(frame) for frame in video.source]
    fps = video.fps or FRAME_LIST_FPS
    return VideoInfo(*sizes[0], np.arange(len(sizes)) / fps, len(sizes) / fps)


def load_frames(video: Video, indices: Sequence[int], size: tuple[int, int] | None = None) -> Iterator[np.ndarray]:
    """One upright (height, width, 3) uint8 frame for each index. Indices ascend and may repeat.

    `size` is the (width, height) that the caller will resize them to. They may come at that size already.
    """
    if isinstance(video.source, tuple):
        return _listed_frames(video.source, indices)
    from vl_lightning.data.media.video_decoding import rgb_frames

    return rgb_frames(video.source, indices, size)


def _listed_frames(frames: tuple[Image, ...], indices: Sequence[int]) -> Iterator[np.ndarray]:
    width, height = probe_image(frames[0])
    for index in indices:
        pixels = load_image(frames[index])
        if pixels.shape[:2] != (height, width):
            pixels = np.array(PIL.Image.fromarray(pixels).resize((width, height)))
        yield pixels

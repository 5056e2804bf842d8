"""What the media planners of all families share."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from vl_lightning.data.media.images import load_image
from vl_lightning.data.media.video_info import VideoInfo
from vl_lightning.data.media.videos import load_frames
from vl_lightning.data.row import Image, Video
from vl_lightning.errors import RowError
from vl_lightning.files import file_stamp


def identity(media: Image | Video) -> tuple[str, str]:
    """Where the pixels come from, and a stamp that changes when they do."""
    source = media.source
    if isinstance(source, tuple):
        origins, versions = zip(*map(identity, source), strict=True)
        return "\n".join(origins), xxhash.xxh3_64_hexdigest("".join(versions).encode())
    if isinstance(source, bytes):
        return xxhash.xxh3_128_hexdigest(source), ""
    return source, file_stamp(source)


def clip_of(video: Video, info: VideoInfo) -> tuple[float, float, range]:
    """The start and end of the part to use, in seconds, and the frames in it."""
    start = max(video.start or 0.0, 0.0)
    end = info.duration if video.end is None else min(video.end, info.duration)
    frames = range(*np.searchsorted(info.times, [start - 1e-6, end + 1e-6]))
    if end <= start or not frames:
        raise RowError(
            "empty video clip",
            f"no frame lies between {video.start} and {video.end} s in a video of {info.duration:.1f} s",
            "Correct video_start and video_end.",
        )
    return start, end, frames


def channels_first(frame: np.ndarray) -> Tensor:
    return (torch.from_numpy(frame) if frame.flags.writeable else torch.tensor(frame)).permute(2, 0, 1)


def loading(part: Image | Video, frames: list[int], cut: Callable[[Iterable[np.ndarray]], Tensor]) -> dict[str, Any]:
    """A `Media`'s load, pictures and cut."""
    pictures = partial(_pictures, part, frames)
    return {"load": lambda: cut(pictures()), "pictures": pictures, "cut": cut}


def _pictures(part: Image | Video, frames: list[int]) -> Iterable[np.ndarray]:
    return [load_image(part)] if isinstance(part, Image) else load_frames(part, frames)

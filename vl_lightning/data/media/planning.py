"""What the media planners of all families share."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from vl_lightning.data.media.access import fetched, name_of
from vl_lightning.data.media.identity import identify
from vl_lightning.data.media.images import load_image
from vl_lightning.data.media.video_info import VideoInfo
from vl_lightning.data.media.videos import load_frames
from vl_lightning.data.row import Image, Video
from vl_lightning.errors import RowError

_READING = 2  # raise it when a file comes to give other pixels, so that features cached from it go unused
Part = TypeVar("Part", Image, Video)


def at_hand(part: Part) -> Part:
    """With each URL downloaded once, so that its size, key and pixels come from the same bytes."""
    if isinstance(part.source, tuple):
        return replace(part, source=tuple(map(at_hand, part.source)))
    source = fetched(part.source)
    return part if source is part.source else replace(part, source=source)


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


def described(
    part: Image | Video, sizing: object, frames: list[int], cut: Callable[[Iterable[np.ndarray]], Tensor]
) -> dict[str, Any]:
    """The fields of a `Media` that all families fill alike. `sizing` is all else that decides its patches."""
    sources = [frame.source for frame in part.source] if isinstance(part.source, tuple) else [part.source]
    files = tuple(map(identify, sources))
    content = xxhash.xxh3_128_hexdigest(" ".join(file.digest for file in files).encode())
    pictures = partial(_pictures, part, frames)
    return {
        "key": f"{_READING}|{content}|{frames}|{sizing}",
        "origin": "\n".join(map(name_of, sources)),
        "files": files,
        "is_video": isinstance(part, Video),
        "load": lambda: cut(pictures()),
        "pictures": pictures,
        "cut": cut,
    }


def _pictures(part: Image | Video, frames: list[int]) -> Iterable[np.ndarray]:
    return [load_image(part)] if isinstance(part, Image) else load_frames(part, frames)

"""What the media planners of all families share."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from vl_lightning.data import limits
from vl_lightning.data.media.access import fetched, name_of
from vl_lightning.data.media.identity import identify
from vl_lightning.data.media.images import load_image
from vl_lightning.data.media.pages import Page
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


def check_asked_size(image: Image) -> None:
    """An image may be asked to grow, and past the limit that would fill the memory."""
    asked = {"resized_width x resized_height": math.prod(image.size or (0,)), "min_pixels": image.min_pixels or 0}
    for key, pixels in asked.items():
        if pixels > limits.MAX_PIXELS:
            detail = f"an image's {key} is {pixels:,} and the limit is {limits.MAX_PIXELS:,} pixels"
            raise RowError("too many pixels", detail, f"Lower its {key}.")


def channels_first(frame: np.ndarray) -> Tensor:
    return (torch.from_numpy(frame) if frame.flags.writeable else torch.tensor(frame)).permute(2, 0, 1)


def described(
    part: Image | Video,
    sizing: object,
    frames: list[int],
    seen_size: tuple[int, int] | None,
    cut: Callable[[Iterable[np.ndarray]], Tensor],
) -> dict[str, Any]:
    """The fields of a `Media` that all families fill alike.

    Args:
        sizing: All else that decides its patches.
        seen_size: The width and height that `cut` resizes to.
    """
    sources = [frame.source for frame in part.source] if isinstance(part.source, tuple) else [part.source]
    files = tuple(map(identify, sources))
    content = xxhash.xxh3_128_hexdigest(" ".join(file.digest for file in files).encode())
    page = part.number if isinstance(part, Page) else None
    pictures = partial(_pictures, part, frames, seen_size)
    return {
        "key": f"{_READING}|{content}|{page or frames}|{sizing}",
        "origin": "\n".join(map(name_of, sources)),
        "files": files,
        "page": page,
        "is_video": isinstance(part, Video),
        "load": lambda: cut(pictures()),
        "pictures": pictures,
        "cut": cut,
    }


def _pictures(part: Image | Video, frames: list[int], size: tuple[int, int] | None) -> Iterable[np.ndarray]:
    return [load_image(part, size)] if isinstance(part, Image) else load_frames(part, frames, size)

"""`data.transform`: random changes to training pictures, the same for a run, an epoch and a picture."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import PIL.Image
import torch
import xxhash
from torch import Tensor
from torchvision.transforms import v2

from vl_lightning.data.row import Box, Image, Row
from vl_lightning.data.sample import Media
from vl_lightning.errors import RowError, UserError, import_class, require
from vl_lightning.families.box_parsing import parse_boxes

_MOVE_NOTHING = (
    *(v2.ColorJitter, v2.Grayscale, v2.RandomGrayscale, v2.RandomPhotometricDistort, v2.RandomChannelPermutation),
    *(v2.RandomInvert, v2.RandomPosterize, v2.RandomSolarize, v2.RandomAutocontrast, v2.RandomEqualize),
    *(v2.RandomAdjustSharpness, v2.GaussianBlur, v2.GaussianNoise, v2.JPEG, v2.Identity),
    *(v2.RGB, v2.ToImage, v2.ToDtype, v2.ToPILImage, v2.PILToTensor),
)
_CONTAINERS = (v2.Compose, v2.RandomApply, v2.RandomChoice, v2.RandomOrder)


class Augmentation:
    def __init__(self, given: object) -> None:
        made = _made(given)
        self.transform: Callable[[PIL.Image.Image], Any] = v2.Compose(made) if isinstance(made, list) else made
        self.name = re.sub(r" at 0x\w+|\s{2,}", "", repr(self.transform))
        self.keeps_boxes = _keeps_boxes(self.transform)

    def refuse_boxes(self, row: Row) -> None:
        """Boxes that are typed as text count too."""
        parts = [part for turn in row.turns for part in turn.parts]
        has_boxes = any(isinstance(part, Box) or isinstance(part, str) and parse_boxes(part) for part in parts)
        if has_boxes and any(isinstance(part, Image) for part in parts):
            raise RowError(
                "transform would move boxes",
                "the row has boxes or points, and data.transform may move what they mark",
                "Change colours only, as ColorJitter does. If yours moves nothing, set its keeps_boxes = True.",
            )

    def load(self, seed: int, media: Media, epoch: int) -> Tensor:
        """The patches, at their planned size. The draw follows from the pixels, so the files may move."""
        assert media.pictures and media.cut
        return media.cut(self._changed(media.pictures(), f"{seed}-{epoch}"))

    def _changed(self, frames: Iterable[np.ndarray], occasion: str) -> Iterator[np.ndarray]:
        draw = None
        for frame in frames:
            if draw is None:
                draw = xxhash.xxh32_intdigest(occasion.encode() + frame.tobytes())
            try:
                with _seeded(draw):
                    changed = self.transform(PIL.Image.fromarray(frame))
            except Exception as error:  # the user's own code
                raise RowError("transform failed", repr(error), "data.transform must take a PIL image.") from error
            yield _as_pixels(changed)


def _made(given: object) -> Any:
    if isinstance(given, list | tuple):
        require(given, "data.transform is an empty list. Remove it.")
        return [_made(item) for item in given]
    if callable(given):
        return given
    spec = {"class_path": given} if isinstance(given, str) else given
    if not (isinstance(spec, Mapping) and "class_path" in spec and set(spec) <= {"class_path", "init_args"}):
        raise UserError(f"data.transform has {given!r}. Give a callable, or {{class_path, init_args}}, or a list.")
    path = str(spec["class_path"])
    arguments = dict(spec.get("init_args") or {})
    found = import_class(path if "." in path else f"{v2.__name__}.{path}", "data.transform")
    if "transforms" in arguments:
        arguments["transforms"] = _made(arguments["transforms"])
    try:
        return found(**arguments) if isinstance(found, type) or arguments else found
    except (TypeError, ValueError) as error:
        raise UserError(f"data.transform: cannot make {path} ({error}). Check its init_args.") from error


def _keeps_boxes(transform: Any) -> bool:
    if type(transform) in _CONTAINERS:
        return all(map(_keeps_boxes, transform.transforms))
    return type(transform) in _MOVE_NOTHING or getattr(transform, "keeps_boxes", False)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def _as_pixels(picture: Any) -> np.ndarray:
    is_array = isinstance(picture, Tensor | np.ndarray) and picture.ndim in (2, 3)
    if is_array and ("uint8" in str(picture.dtype) or 0 <= picture.min() <= picture.max() <= 1):
        picture = v2.functional.to_pil_image(picture)
    if not isinstance(picture, PIL.Image.Image):
        remedy = "Return a PIL image, or pixels as uint8 or from 0 to 1. Leave normalising to the model."
        raise RowError("transform failed", f"data.transform gave a {type(picture).__name__} that is no picture", remedy)
    return np.asarray(picture.convert("RGB"))

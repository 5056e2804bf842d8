"""One picture of the first rows' images, as the model gets them."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageOps
from torchvision.transforms.v2.functional import to_pil_image

from vl_lightning.batching.pace import run_seed
from vl_lightning.data.row import Box
from vl_lightning.data.sample import Sample
from vl_lightning.datamodule import VLDataModule
from vl_lightning.errors import require
from vl_lightning.families.box_parsing import parse_boxes
from vl_lightning.files import atomic_file

_COLUMNS = 4
_ROWS = 4
_SIDE = 384
_CAPTION = 18
_BOX_COLOUR = (255, 0, 255)


def write_sheet(data: VLDataModule, split: str, path: Path) -> int:
    """Shows each row's first image, or a frame of its video. Returns how many."""
    dataset = data.dataset(split)
    numbers = dataset.columns["media_key"].nonzero()[0][: _COLUMNS * _ROWS].tolist()
    require(numbers, f"data.{split} has no usable row with an image or video to show.")
    sheet = Image.new("RGB", (_COLUMNS * _SIDE, math.ceil(len(numbers) / _COLUMNS) * (_SIDE + _CAPTION)), "white")
    for place, number in enumerate(numbers):
        left = place % _COLUMNS * _SIDE
        top = place // _COLUMNS * (_SIDE + _CAPTION)
        sheet.paste(_picture(data, dataset.sample(number), augmented=split == "train"), (left, top + _CAPTION))
        ImageDraw.Draw(sheet).text((left + 2, top + 3), dataset.where(number)[-60:], "black")
    with atomic_file(path) as draft:
        sheet.save(draft, "PNG")
    return len(numbers)


def _picture(data: VLDataModule, sample: Sample, augmented: bool) -> Image.Image:
    sample = next(variant for variant in (sample, *sample.others) if variant.media)
    media = min(sample.media, key=lambda item: item.is_video)
    patches = data.transform.load(run_seed(), media, 0) if augmented and data.transform else media.load()
    pixels = data.frontend.picture(patches, media.grid)
    if pixels.dtype != torch.uint8:  # a preset's, normalised in a way that it does not say
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-6)
    picture = ImageOps.contain(to_pil_image(pixels), (_SIDE - 4, _SIDE - 4), Image.Resampling.NEAREST)
    if sample.row is None or media.is_video:
        return picture
    # The boxes come from the text that the model gets, so that a mistake in their units shows.
    draw = ImageDraw.Draw(picture)
    extent = data.frontend.box_extent(media)
    for turn in sample.row.turns:
        shown = tuple(part for part in turn.parts if not isinstance(part, Box) or part.image == 0)
        for box in parse_boxes(data.encoder.chat.text_of(replace(turn, parts=shown), sample.media)):
            points = [value / extent[axis % 2] * picture.size[axis % 2] for axis, value in enumerate(box.values)]
            xs = points[::2]
            ys = points[1::2]
            draw.rectangle((min(xs) - 1, min(ys) - 1, max(xs) + 1, max(ys) + 1), outline=_BOX_COLOUR, width=2)
            draw.text((min(xs) + 3, min(ys) + 2), box.label or "", _BOX_COLOUR)
    return picture

"""Boxes and points, from an image's pixels to a model family's units."""

from vl_lightning.data.frontend import Frontend
from vl_lightning.data.row import Box
from vl_lightning.data.sample import Media
from vl_lightning.errors import RowError

_SLACK = 0.05  # annotation tools overshoot the edge a little; much more means another image or unit


def box_text(box: Box, media: list[Media], frontend: Frontend) -> str:
    images = [item for item in media if not item.is_video]
    if not 0 <= box.image < len(images):
        raise RowError("bad box", f"it lies on image {box.image}, but the row has {len(images)}", "Correct image_id.")
    image = images[box.image]
    size = (1, 1) if box.relative else image.size
    fractions = [value / size[axis % 2] for axis, value in enumerate(box.values)]
    if not all(-_SLACK <= fraction <= 1 + _SLACK for fraction in fractions):
        raise RowError(
            "bad box",
            f"{list(box.values)} lies outside the image of {size[0]} x {size[1]}",
            "Give x1, y1, x2, y2 in pixels of the upright image, or fractions with bbox_type norm1.",
        )
    extent = frontend.box_extent(image)
    inside = [min(max(fraction, 0), 1) for fraction in fractions]
    values = [round(fraction * extent[axis % 2]) for axis, fraction in enumerate(inside)]
    return str(values) if box.in_json else frontend.box_text(values)


def pixels_per_unit(image: Media, frontend: Frontend) -> tuple[float, float]:
    width, height = frontend.box_extent(image)
    return image.size[0] / width, image.size[1] / height

"""Boxes that an answer holds as plain text. They reach the model as they are, so they must be in its units."""

import re

from vl_lightning.data.frontend import Frontend
from vl_lightning.data.layouts.remedies import columns_line, template_line
from vl_lightning.data.row import Row
from vl_lightning.data.sample import Media
from vl_lightning.errors import RowError

_NUMBER = r"\s*+(\d{1,9}+(?:\.\d++)?+)\s*+"
_BOX = re.compile(rf"\[{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}\]")
_SLACK = 1.05


def refuse_other_units(row: Row, media: list[Media], frontend: Frontend, is_reference: bool) -> None:
    """A model can learn to write fractions, but as a reference they would match nothing that it samples."""
    images = [item for item in media if not item.is_video]
    if not row.answer_key or len(images) != 1:
        return
    text = "".join(part for part in row.turns[-1].parts if isinstance(part, str))
    width, height = images[0].size
    extent = frontend.box_extent(images[0])
    for found in _BOX.finditer(text):
        left, top, right, bottom = map(float, found.groups())
        if left >= right or top >= bottom:
            continue
        is_in_image = right <= _SLACK * width and bottom <= _SLACK * height
        if is_in_image and (right > _SLACK * extent[0] or bottom > _SLACK * extent[1]):
            unit = f"pixels of the {width} x {height} image"
        elif is_reference and max(right, bottom) <= 1 and "." in found[0]:
            unit = "fractions, neither pixels nor the model's units"
        else:
            continue
        detail = (
            f"{found[0]} in `{row.answer_key}` looks like {unit}; the model's boxes end at {extent[0]} x {extent[1]}"
        )
        convert = "Give them as `detections`"
        if text.lstrip().startswith(("[", "{")):
            convert = f"Convert them with {columns_line({'detections': row.answer_key})}"
        remedy = f"{convert}, or keep the numbers as written with {template_line('answer', row.answer_key)}."
        raise RowError("boxes in other units", detail, remedy)

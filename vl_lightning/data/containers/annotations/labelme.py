"""LabelMe: a JSON file for each image."""

import json
import math
import re
from pathlib import Path
from typing import Any

from vl_lightning.data.containers.annotations.form import Picture, ellipse, points_of, size_of
from vl_lightning.data.containers.decoding import decoded

_SHAPES = re.compile(rb'"shapes"\s*:\s*\[')
_TELLING_KEYS = re.compile(rb'"(?:shape_type|imagePath|imageData|line_color)"\s*:')
_ENCLOSING = ("rectangle", "polygon", "rotation", "oriented_rectangle")
_LEFT_OUT = {"points": "point", "linestrip": "line"}


def is_labelme(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return False
    with path.open("rb") as file:
        head = file.read(1 << 18)
    is_object = head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{")
    return is_object and bool(_SHAPES.search(head) and _TELLING_KEYS.search(head))


def read(path: Path) -> Picture:
    picture = Picture(str(path), path.stem, id=path.stem)
    with picture.reading("Save it again in LabelMe."):
        content = json.loads(decoded(path.read_bytes(), path), strict=False)
        embedded = content.get("imageData")
        picture.image = str(content.get("imagePath") or path.stem)
        picture.embedded = f"data:image/png;base64,{embedded}" if embedded else None
        picture.size = size_of(content.get("imageWidth"), content.get("imageHeight"))
        for shape in content["shapes"]:
            _add(picture, shape)
        flags = [name for name, is_on in (content.get("flags") or {}).items() if is_on]
        if flags:
            picture.answers["flags"] = ", ".join(flags)
    return picture


def _add(picture: Picture, shape: dict[str, Any]) -> None:
    kind = shape.get("shape_type") or "polygon"
    points = points_of(value for point in shape["points"] for value in point)
    if kind == "circle":
        centre, rim = points
        radius = math.dist(centre, rim)
        picture.add(shape["label"], ellipse(*centre, radius, radius))
    elif kind in _ENCLOSING:
        picture.add(shape["label"], points)
    else:
        picture.left_out.add(_LEFT_OUT.get(kind, kind))

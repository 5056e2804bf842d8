"""What an environment or a tool returns, as the parts of a turn."""

from collections.abc import Mapping

import numpy as np
import PIL.Image

from vl_lightning.data.containers.held import as_stored
from vl_lightning.data.row import Image, Part
from vl_lightning.data.tool_calls import joined


def observed(value: object) -> tuple[Part, ...]:
    """None, a text, a picture, or a list of those. Content parts as transformers writes them do too."""
    match value:
        case None:
            return ()
        case str():
            return joined([value.encode(errors="backslashreplace").decode()])  # no tokenizer takes a lone surrogate
        case list() | tuple():
            return joined([part for item in value for part in observed(item)])
        case {"type": "text", "text": str(text)}:
            return observed(text)
        case {"type": "image", "image": picture} if _is_picture(picture):
            return observed(picture)
    if not _is_picture(value):
        raise TypeError(f"an observation is None, a text, a PIL image, or a list of those, and not {value!r:.80}")
    return (Image(as_stored(value)["bytes"]),)


def result_parts(value: object) -> tuple[Part, ...]:
    """A tool may return anything. What holds no picture and no content part is shown as its text."""
    if not _holds_parts(value):
        return observed(str(value))
    if isinstance(value, Mapping) and not _is_part(value):
        return joined([part for key, item in value.items() for part in (f"{key}: ", *result_parts(item), "\n")][:-1])
    if isinstance(value, list | tuple):
        return joined([part for item in value for part in result_parts(item)])
    return observed(value)


def _holds_parts(value: object) -> bool:
    if _is_picture(value) or _is_part(value):
        return True
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return any(map(_holds_parts, items))


def _is_part(value: object) -> bool:
    kind = value.get("type") if isinstance(value, Mapping) else None
    return isinstance(value, Mapping) and isinstance(kind, str) and kind in ("text", "image") and kind in value


def _is_picture(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (3, 4)
    return isinstance(value, PIL.Image.Image)

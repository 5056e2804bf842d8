"""Functions that the model may call: how they are described to it, and `zoom`."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, get_type_hints

import docstring_parser
import PIL.Image
from transformers.utils import chat_template_utils

from vl_lightning.data.boxes import pixels_per_unit
from vl_lightning.data.media import load_image
from vl_lightning.data.row import Image, Row
from vl_lightning.data.tool_calls import Schema
from vl_lightning.errors import UserError, require
from vl_lightning.rollouts.episode import Episode

_OURS_TO_GIVE = {"images": "Image", "episode": "Episode"}
"""A function gets these from us, and the model is not told of them, unless their annotations name another type."""


class Tool:
    def __init__(self, function: Callable[..., Any], name: str, key: str) -> None:
        """`key` is the setting that has named it."""
        self.function = function
        self.name = name
        self.wants = [item.name for item in inspect.signature(function).parameters.values() if _is_ours(item)]
        self.schema = _schema(function, name, key)

    def call(self, arguments: dict[str, Any], episode: Episode) -> Any:
        """Only values reach the function. No text of the model's is ever evaluated."""
        described = self.schema["function"]["parameters"]["properties"]
        if unknown := [name for name in arguments if name not in described]:
            raise TypeError(f"{self.name} has no argument {unknown[0]}. It takes: {', '.join(described) or 'none'}.")
        given: dict[str, Any] = {"episode": episode} if "episode" in self.wants else {}
        if "images" in self.wants:
            given["images"] = [PIL.Image.fromarray(load_image(part)) for part in prompt_images(episode)]
        return self.function(**arguments, **given)


def _is_ours(parameter: inspect.Parameter) -> bool:
    kind = _OURS_TO_GIVE.get(parameter.name)
    return kind is not None and (parameter.annotation in (parameter.empty, list) or kind in str(parameter.annotation))


def prompt_images(episode: Episode) -> list[Image]:
    assert episode.prompt.exchange is not None
    return [part for part in Row(episode.prompt.exchange.turns).media if isinstance(part, Image)]


def zoom(episode: Episode, bbox_2d: list[float], image: int = 1) -> PIL.Image.Image:
    """Shows a region of an image in full detail.

    Args:
        bbox_2d: The region as [x1, y1, x2, y2], in the coordinates of a bounding box on that image.
        image: Which of the question's images, from 1.
    """
    parts = prompt_images(episode)
    if type(image) is not int or not 1 <= image <= len(parts):
        raise ValueError(f"There is no image {image}. The question has {len(parts)}.")
    is_box = isinstance(bbox_2d, list) and len(bbox_2d) == 4
    if not is_box or not all(type(value) in (int, float) and math.isfinite(value) for value in bbox_2d):
        raise ValueError("bbox_2d must be four numbers: [x1, y1, x2, y2].")
    seen = [item for item in episode.prompt.media if not item.is_video][image - 1]
    scale = pixels_per_unit(seen, episode.frontend)
    edges = [min(max(round(value * scale[axis % 2]), 0), seen.size[axis % 2]) for axis, value in enumerate(bbox_2d)]
    left, top, right, bottom = edges
    if left >= right or top >= bottom:
        width, height = episode.frontend.box_extent(seen)
        raise ValueError(f"The region is empty. It needs 0 <= x1 < x2 <= {width} and 0 <= y1 < y2 <= {height}.")
    return PIL.Image.fromarray(load_image(parts[image - 1])[top:bottom, left:right])


BUILT_IN = {"zoom": zoom}


def _schema(function: Callable[..., Any], name: str, key: str) -> Schema:
    """transformers' own, as the models were trained with. Unlike there, a docstring may pass over arguments."""
    inner: Any = function.func if isinstance(function, partial) else function
    called = inner if inspect.isroutine(inner) else type(inner).__call__
    bound = function.keywords if isinstance(function, partial) else {}
    parameters = [
        item
        for item in inspect.signature(function).parameters.values()
        if not (_is_ours(item) or item.name in bound or item.kind in (item.VAR_KEYWORD, item.VAR_POSITIONAL))
    ]
    text = called.__doc__ and inspect.getdoc(called) or inspect.getdoc(inner)
    require(text, f"{key}: the tool {name} has no docstring. Write one: it tells the model what the tool does.")

    def stand_in() -> None:
        pass

    stand_in.__name__ = name
    stand_in.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    try:
        hints = get_type_hints(called)
        kept = {"return", *(item.name for item in parameters)}
        stand_in.__annotations__ = {argument: hint for argument, hint in hints.items() if argument in kept}
        try:
            stand_in.__doc__ = text
            return chat_template_utils.get_json_schema(stand_in)
        except chat_template_utils.DocstringParsingException:
            stand_in.__doc__ = _with_every_argument(str(text), [item.name for item in parameters])
            return chat_template_utils.get_json_schema(stand_in)
    except (chat_template_utils.TypeHintParsingException, NameError) as error:
        raise UserError(
            f"{key}: the tool {name} cannot be described to the model ({str(error).rstrip('.')}). Give each argument "
            "a type that JSON has, such as str, int, float, bool, list[int] or Literal."
        ) from error


def _with_every_argument(text: str, names: list[str]) -> str:
    """In Google's style, from any."""
    parsed = docstring_parser.parse(text)
    described = {item.arg_name: " ".join((item.description or "").split()) for item in parsed.params}
    lines = [f"    {name}: {described.get(name) or name}" for name in names]
    return "\n".join([(parsed.description or "").strip(), "", "Args:", *lines])

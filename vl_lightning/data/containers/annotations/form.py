"""The form that every annotation tool's file is read into, and the shapes and numbers that they all have."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from vl_lightning.data.limits import brief
from vl_lightning.errors import RowError

Point = tuple[float, float]
Size = tuple[float, float]


@dataclass
class Shape:
    label: str
    points: list[Point]
    """The box around them is learned."""
    text: str | None = None


@dataclass
class Picture:
    """One image, with what was drawn on it or said of it."""

    where: str
    image: str | None = None
    """As the file names it, which may be by a path on another computer."""
    id: str | int | None = None
    embedded: str | None = None
    """The image itself, as a data: URI."""
    size: Size | None = None
    """The width and height that it had in the tool."""
    in_fractions: bool = False
    """The unit of its shapes; else pixels."""
    is_labelled: bool = True
    shapes: list[Shape] = field(default_factory=list)
    answers: dict[str, str] = field(default_factory=dict)
    """What was chosen or typed for the whole image, by the name of its field."""
    values: dict[str, Any] = field(default_factory=dict)
    """Further keys of its record."""
    left_out: set[str] = field(default_factory=set)
    """The kinds of its shapes that enclose nothing, such as points."""
    notes: set[str] = field(default_factory=set)
    fault: RowError | None = None
    origin: dict[str, Any] = field(default_factory=dict)
    """What the way back into the tool needs."""

    def add(self, label: object, points: list[Point], text: str | None = None) -> None:
        if not isinstance(label, str | int) or not str(label).strip():
            raise RowError("box without a label", f"its label is {brief(label)}", "Give each box and class a name.")
        self.shapes.append(Shape(str(label).strip(), points, text))

    @contextmanager
    def reading(self, remedy: str) -> Iterator[None]:
        """What is missing or of a wrong type in the tool's file becomes this image's fault."""
        try:
            yield
        except RowError as error:
            self.fault = error
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
            self.fault = RowError("bad annotation", detail, remedy)


def number(value: Any) -> float:
    try:
        result = float(value)
    except (TypeError, ValueError):
        result = math.nan
    if not math.isfinite(result):
        raise ValueError(f"{brief(value)} stands where a number should")
    return result


def size_of(width: Any, height: Any) -> Size | None:
    """Some tools write nothing, or 0, for a size."""
    size = (number(width or 0), number(height or 0))
    return size if min(size) > 0 else None


def rectangle(
    x: float, y: float, width: float, height: float, degrees: float = 0, pivot: Point | None = None
) -> list[Point]:
    """Its corners, turned clockwise about the pivot, or else about its centre."""
    if width < 0 or height < 0:
        raise ValueError(f"a box is {width:g} wide and {height:g} high")
    corners = [(x, y), (x + width, y), (x, y + height), (x + width, y + height)]
    if not degrees:
        return corners
    centre = complex(*pivot) if pivot else complex(x + width / 2, y + height / 2)
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    turned = [centre + (complex(*corner) - centre) * turn for corner in corners]
    return [(point.real, point.imag) for point in turned]


def ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> list[Point]:
    """The middles of the sides of the box around it."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return [(x - half_width, y), (x, y - half_height), (x + half_width, y), (x, y + half_height)]


def points_of(values: Iterable[Any]) -> list[Point]:
    """From x, y, x, y, ..."""
    numbers = list(map(number, values))
    if len(numbers) % 2 or not numbers:
        raise ValueError(f"an outline has {len(numbers)} coordinates")
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def is_set(flag: Any) -> bool:
    text = str(flag).strip().lower()
    if text not in ("none", "", "0", "0.0", "false", "no", "1", "1.0", "true", "yes"):
        raise ValueError(f"{brief(flag)} stands where 0 or 1 should")
    return text in ("1", "1.0", "true", "yes")

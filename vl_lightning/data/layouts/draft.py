"""Turns while they are being read."""

from dataclasses import dataclass, field
from typing import Any

from vl_lightning.data.row import Part


@dataclass
class Slot:
    """A place that the next entry of one of the record's lists fills."""

    kind: str
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Draft:
    """A turn whose tags and slots are not yet filled."""

    role: str
    parts: list[Part | Slot]
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    reasoning: str | None = None
    weight: float = 1.0
    openings: tuple[tuple[str, float], ...] = ()

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

"""The settings that decide how media become tokens. They are saved with every adapter."""

from dataclasses import dataclass
from typing import Any

from vl_lightning.data.limits import MAX_RESIZED_PIXELS
from vl_lightning.errors import require
from vl_lightning.options import as_options, require_positive


@dataclass(frozen=True)
class Preprocessing:
    """None leaves a setting as the processor has it."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    video_fps: float | None = None
    video_max_frames: int | None = None
    video_max_pixels: int | None = None
    processor_path: str | None = None
    fit_tokens: int | None = None
    """A longer row shrinks its own media. The kit sets it, to the room that data.max_length leaves."""

    def __post_init__(self) -> None:
        require_positive("data", **{name: value for name, value in vars(self).items() if name != "processor_path"})
        require(
            (self.min_pixels or 0) <= MAX_RESIZED_PIXELS,
            f"data.min_pixels is {self.min_pixels}, and the limit is {MAX_RESIZED_PIXELS:,}.",
        )
        require(
            not (self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels),
            f"data.min_pixels ({self.min_pixels}) is above data.max_pixels ({self.max_pixels}).",
        )

    def over(self, saved: dict[str, Any]) -> "Preprocessing":
        """These settings, with an adapter's where they leave one open."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return as_options(Preprocessing, saved | given, "The adapter's preprocessing")

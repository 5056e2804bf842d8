"""The types that the data side makes and the model side reads."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

IGNORE = -100

Grid = tuple[int, int, int]
"""Patches in time (or tiles), height and width."""
PixelStats = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and deviation of each channel, on a scale of 0 to 1."""


def normalize(patches: Tensor, stats: PixelStats | None) -> Tensor:
    """(patches, channels * values) uint8 -> float32. Without `stats` the patches are floats already."""
    if stats is None:
        return patches
    mean, std = (torch.tensor(values)[:, None].mul(255).to(patches.device, non_blocking=True) for values in stats)
    return patches.unflatten(1, (len(mean), -1)).float().sub_(mean).div_(std).flatten(1)


@dataclass
class PackedMedia:
    key: str
    is_video: bool
    grid: Grid
    tokens: int
    seconds_per_step: float
    features: Tensor | None = None
    """From the feature cache. Media without them have their patches in `Pack.pixels`, in order."""


@dataclass
class Segment:
    """One row's own tokens in the pack. They continue `shared` tokens that earlier segments hold."""

    length: int
    shared: int


@dataclass
class Visibility:
    """Which tokens see which."""

    segments: list[Segment]
    visible: Tensor
    """(sum of the rows' lengths,): each row's positions in the pack, its shared prefix included."""
    own_bounds: Tensor
    """(rows + 1,) int32: where each segment starts in the pack."""
    row_bounds: Tensor
    """(rows + 1,) int32: where each row starts in `visible`."""

    @property
    def row_lengths(self) -> list[int]:
        return [segment.shared + segment.length for segment in self.segments]

    @property
    def has_shared(self) -> bool:
        return any(segment.shared for segment in self.segments)


@dataclass
class Exchange:
    """A row's last question and its right answers, for scores and predictions."""

    id: str | int | None
    question: str
    references: tuple[str, ...]
    spans: tuple[tuple[float, float], ...]
    pixels_per_unit: tuple[float, float] | None
    """Turns the x and y of a box that the model writes into pixels of the row's first image."""
    group: str | None = None
    """The value of its source's `score_by`."""


@dataclass
class PackedRow:
    number: int
    """The row's place in its dataset."""
    labels: int
    targets: dict[str, Any]
    """By head, for the heads that it has a target for."""
    end: int
    """The pack position of the prompt's last token."""
    tokens: dict[str, int]
    """The pack position of each head token."""
    frames: Tensor | None = None
    """(steps, tokens per step): the pack positions of the first video."""
    times: list[float] | None = None
    interval: tuple[float, float] | None = None
    exchange: Exchange | None = None


@dataclass
class Prompts:
    """The pack's rows as stock `generate` takes them: without their last answer, padded on the left."""

    input_ids: Tensor
    attention_mask: Tensor
    media: list[int]
    """Places in `Pack.media`, in the order of their tokens."""


@dataclass
class Pack:
    """Rows laid end to end, for one forward pass."""

    input_ids: Tensor  # (L,)
    positions: Tensor  # (axes, L)
    visibility: Visibility
    rows: list[PackedRow]
    """Empty for a filler, which has one segment and no labels."""
    media: list[PackedMedia]
    """Each image or video once."""
    pixels: Tensor | None  # (patches, values)
    pixel_stats: PixelStats | None
    media_positions: Tensor  # (media tokens,)
    media_sources: Tensor  # (media tokens,) into the features of `media`, laid end to end
    label_positions: Tensor  # (labels,) the position before each labelled token
    label_ids: Tensor  # (labels,)
    label_weights: Tensor  # (labels,)
    label_rows: Tensor  # (labels,) into `rows`
    read_positions: Tensor
    """Every position whose final state a loss or a head reads."""
    prompts: Prompts | None


@dataclass(frozen=True)
class Problem:
    """Why a row is unusable."""

    where: str
    kind: str
    detail: str
    remedy: str


@dataclass
class StepTotals:
    """Counts over a whole optimizer step, on all ranks: the denominators of its losses."""

    rows: int = 0
    labels: int = 0
    targets: list[int] = field(default_factory=list)
    """Rows with a target, for each head."""


class Batch:
    """What a loader yields. Not a dataclass, so that Lightning moves it whole and casts none of its floats."""

    def __init__(self, pack: Pack, step: StepTotals, broken: dict[int, Problem]) -> None:
        self.pack, self.step = pack, step
        self.broken = broken
        """Rows that passed the index but failed to load, by number."""

    def to(self, device: torch.device, **_: Any) -> "Batch":
        return self._mapped(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def pin_memory(self) -> "Batch":
        return self._mapped(Tensor.pin_memory)

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        def visit(value: Any) -> Any:
            if isinstance(value, Tensor):
                return change(value)
            if isinstance(value, list):
                return [visit(item) for item in value]
            if dataclasses.is_dataclass(value) and not isinstance(value, type):
                return dataclasses.replace(value, **{name: visit(item) for name, item in vars(value).items()})
            return value

        return Batch(visit(self.pack), self.step, self.broken)

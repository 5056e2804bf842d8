"""The types that the data side makes and the model side reads."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from vl_lightning.data.row import Turn
    from vl_lightning.data.sample import Sample
    from vl_lightning.data.transcript import Transcript

IGNORE = -100
PASSING = "passing-"
"""Begins the key of a picture that an episode was shown. Its features serve one step, and go into no cache."""

Grid = tuple[int, int, int]
"""Patches in time (or tiles), height and width."""
PixelStats = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and deviation of each channel, on a scale of 0 to 1."""


def normalize(patches: Tensor, stats: PixelStats | None) -> Tensor:
    """(patches, channels * values) uint8 -> float32. Without `stats` the patches are floats already."""
    if stats is None:
        return patches
    mean, std = torch.tensor(stats)[:, :, None].mul(255).to(patches.device, non_blocking=True)
    return patches.unflatten(1, (len(mean), -1)).float().sub_(mean).div_(std).flatten(1)


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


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

    def rows(self) -> list[np.ndarray]:
        """`visible`, row by row and on the host. A row shares the opening of the row before it."""
        rows = [np.arange(0)]
        start = 0
        for segment in self.segments:
            rows.append(np.concatenate([rows[-1][: segment.shared], np.arange(start, start + segment.length)]))
            start += segment.length
        return rows[1:]

    def trees(self) -> list[range]:
        """Runs of rows that begin alike."""
        firsts = [place for place, segment in enumerate(self.segments) if not segment.shared]
        return [range(first, stop) for first, stop in zip(firsts, [*firsts[1:], len(self.segments)], strict=True)]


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
    columns: dict[str, Any] = field(default_factory=dict)
    """The record's keys, less its media, for rewards."""
    options: dict[str, str] = field(default_factory=dict)
    """Of a multiple-choice question: each option's text, by its letter."""
    turns: tuple["Turn", ...] = ()
    """The chat before the answer, for rewards and judges. Its parts are texts, images and videos."""
    tools: tuple[dict[str, Any], ...] = ()


class Generated(NamedTuple):
    text: str
    truncated: bool
    """It reached `max_new_tokens` before its end."""
    ids: Sequence[int] = ()
    """As drawn, through the end token."""
    log_probs: Sequence[float] = ()
    entropies: Sequence[float] = ()
    """Of each id, and of the distribution that it came from. There are none for ids that were chosen greedily."""
    others: Sequence["Generated"] = ()
    """Further answers to the same row, where several were asked for."""
    transcript: "Transcript | None" = None
    """Of the agent's episode that it ends."""


@dataclass
class PackedRow:
    """One sequence. A pair of answers, or a group of samples, is several of these for one row of the data."""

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
    opening: str = ""
    """In a pack of prompts: what the template has written of the answer, such as <think>."""
    place: int = 0
    """Of its row among those that were packed."""
    variant: int = 0
    """Of this sequence among its row's."""
    columns: dict[str, Any] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)
    """Both are its sample's."""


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
    last_positions: Tensor  # (rows,) of each row's last token
    read_positions: Tensor
    """Every position whose final state a loss or a head reads."""
    prompts: "Pack | None" = None
    """The same rows without their last answer, to generate from. Its media are those of this pack."""
    extras: dict[str, Any] = field(default_factory=dict)
    """The samples' `values` as (rows,) and `token_values` as (labels,), and what an objective's `prepare` adds."""


@dataclass(frozen=True)
class Problem:
    """Why a row is unusable."""

    where: str
    kind: str
    detail: str
    remedy: str


@dataclass
class StepTotals:
    """Counts of the samples of a whole step, on all ranks: the denominators of its losses."""

    rows: int = 0
    """Sequences, as in `Pack.rows`."""
    labels: int = 0
    targets: list[int] = field(default_factory=list)
    """Rows with a target, for each head."""
    groups: int = 0
    """Rows of the data. A pair, or a prompt with all its samples, is one."""
    idle: int = 0
    """Of `rows`: those that teach nothing, and are in no pack."""

    @classmethod
    def of(cls, samples: Sequence["Sample"], heads: Sequence[str]) -> "StepTotals":
        labels = sum(sample.label_count for sample in samples)
        targets = [sum(name in sample.targets for sample in samples) for name in heads]
        return cls(len(samples), labels, targets, sum(sample.variant == 0 for sample in samples))

    @classmethod
    def joined(cls, parts: Sequence["StepTotals"]) -> "StepTotals":
        return cls(
            sum(part.rows for part in parts),
            sum(part.labels for part in parts),
            [sum(counts) for counts in zip(*(part.targets for part in parts), strict=True)],
            sum(part.groups for part in parts),
            sum(part.idle for part in parts),
        )


class Batch:
    """What a loader yields. Not a dataclass, so that Lightning moves it whole and casts none of its floats."""

    def __init__(self, pack: Pack, step: StepTotals, broken: dict[int, Problem]) -> None:
        self.pack = pack
        self.step = step
        self.broken = broken
        """Rows that passed the index but failed to load, by number."""
        self.samples: list[Sample] = []
        """What the pack was made of, by `place`. Only for an objective that prepares, or rolls out."""
        self.group: list[Batch] = []
        """On the first of several batches that are prepared or answered together: all of them."""
        self.answers: list[Generated] | None = None
        """For each of the pack's rows, by its `place`."""
        self.rewards: dict[str, np.ndarray] | None = None
        """Likewise those answers' rewards, by name, where an evaluation rolls out."""

    def to(self, device: torch.device, **_: Any) -> "Batch":
        """In place, since the loader yields the batches of a group again, each in its turn."""
        for batch in self.group or [self]:
            batch.pack = moved(batch.pack, device)
        return self

    def pin_memory(self) -> "Batch":
        self.pack = _mapped(self.pack, Tensor.pin_memory)
        return self


def moved(pack: Pack, device: torch.device) -> Pack:
    return _mapped(pack, lambda tensor: upload(tensor, device))


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list):
        return [_mapped(item, change) for item in value]
    if isinstance(value, Pack | PackedRow | PackedMedia | Visibility):
        fields = {name: _mapped(item, change) for name, item in vars(value).items()}
        if isinstance(value, Pack):
            fields["extras"] = {
                name: change(item) if isinstance(item, Tensor) else item for name, item in value.extras.items()
            }
        return dataclasses.replace(value, **fields)
    return value

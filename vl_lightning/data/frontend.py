"""A model family's data side: how chats are marked, and how media and boxes become tokens."""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import PIL.Image
from torch import Tensor
from transformers import ProcessorMixin

from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.data.row import Image, Video
from vl_lightning.data.sample import Media, Sample, SampleSource
from vl_lightning.errors import UserError
from vl_lightning.pack import Grid


@dataclass(frozen=True)
class Markers:
    image: str
    video: str
    """The tokens whose places the features of an image or a video take."""
    ends: tuple[str, ...]
    """The tokens that end an answer, the template's own first."""
    structure: str
    """A pattern for the tokens of a chat's structure, less their opening "<". In a row's text these stay text."""
    between_turns: str
    """A pattern of no width that matches where a turn begins."""
    assistant: str
    system: str
    """How the turns of these roles begin."""
    before_answer: str = ""
    """What the template writes before an answer, and the generation prompt leaves to the model."""


@dataclass
class Folded:
    """A prompt for a server that runs the model's processor itself, on pictures that have their final size."""

    ids: list[int] = field(default_factory=list)
    """With one placeholder for each image or video."""
    expanded: list[int] = field(default_factory=list)
    """What the server must make of them."""
    processor: dict[str, Any] = field(default_factory=dict)
    """The arguments with which the processor leaves the pictures as they are."""
    video: dict[str, Any] = field(default_factory=dict)
    """The metadata that give the frames their times. All videos of a prompt share them."""

    def add(self, ids: list[int], expanded: list[int] | None = None) -> None:
        self.ids += ids
        self.expanded += ids if expanded is None else expanded


class MediaPlanner(Protocol):
    def plan(self, part: Image | Video) -> Media:
        """Sizes it as the processor would, from the file's header."""

    def settings(self) -> object:
        """All that decides the sizes, as JSON values."""


@dataclass(frozen=True)
class Frontend(ABC):
    """Made from the model's config alone, as synthetic and preset rows need no processor."""

    markers: ClassVar[Markers]
    image_id: int
    video_id: int
    vocab_size: int
    patch_values: int
    merge: int
    """A token stands for a square of patches with this side."""

    def tokens(self, grid: Grid) -> int:
        return math.prod(grid) // self.merge**2

    def media_positions(self, input_ids: np.ndarray) -> np.ndarray:
        return ((input_ids == self.image_id) | (input_ids == self.video_id)).nonzero()[0]

    @abstractmethod
    def configure(self, processor: ProcessorMixin, preprocessing: Preprocessing) -> None:
        """Writes the settings into the processor, so that stock code which loads it sees what training saw."""

    @abstractmethod
    def planner(self, processor: ProcessorMixin) -> MediaPlanner: ...

    def template_part(self, is_video: bool) -> dict[str, str]:
        """The content part that the chat template is given."""
        return {"type": "video" if is_video else "image"}

    @abstractmethod
    def with_media(self, text: str, media: Sequence[Media]) -> str:
        """The rendered chat, with one placeholder token for each run of media tokens."""

    @abstractmethod
    def runs(self, grid: Grid) -> int:
        """Into how many equal runs, with other tokens between them, an image's or video's tokens fall."""

    @abstractmethod
    def grid_fault(self, grid: Grid, is_video: bool) -> str | None:
        """Why the tower cannot take this grid."""

    @abstractmethod
    def picture(self, patches: Tensor, grid: Grid) -> Tensor:
        """(3, height, width): an image, or a frame of a video, put together again."""

    def frames(self, patches: Tensor, media: Media) -> Tensor:
        """(frames, 3, height, width), of which the processor makes these very patches. An image is one frame."""
        raise UserError(f"{type(self).__name__} cannot give its pictures to a server. Remove model.objective.engine.")

    def pngs(self, patches: Tensor, media: Media) -> tuple[bytes, ...]:
        files = []
        for frame in self.frames(patches, media):
            file = io.BytesIO()
            PIL.Image.fromarray(frame.permute(1, 2, 0).numpy()).save(file, "PNG", compress_level=1)
            files.append(file.getvalue())
        return tuple(files)

    def folded(self, prompt: Sample, processor: ProcessorMixin) -> Folded:
        """Raises RowError for a prompt that a server would see otherwise than training does."""
        raise UserError(f"{type(self).__name__} cannot give its prompts to a server. Remove model.objective.engine.")

    def media_spans(self, sample: Sample) -> list[tuple[Media, int, int]]:
        """Each image or video, with the place of its first token and the place after its last."""
        slots = self.media_positions(sample.input_ids)
        spans = []
        for item in sample.media:
            of_item, slots = np.split(slots, [self.tokens(item.grid)])
            spans.append((item, int(of_item[0]), int(of_item[-1]) + 1))
        return spans

    def positions(self, sample: Sample) -> np.ndarray:
        """(axes, tokens), as the model gives them to this row alone."""
        return np.arange(len(sample.input_ids))[None]

    @property
    def vision_ids(self) -> tuple[int, ...]:
        """Those that random text must not hold."""
        return (self.image_id, self.video_id)

    def bare_ids(self, grid: Grid, is_video: bool) -> list[int]:
        """The tokens of an image or video, as far as they can be known without a tokenizer."""
        return [self.video_id if is_video else self.image_id] * self.tokens(grid)

    def open_batches(self, path: Path) -> SampleSource:
        """The rows of a file of the processor's padded batches."""
        raise UserError(f"This model takes no batches such as {path}. Write a preset with `vl-lightning preset`.")

    def box_extent(self, image: Media) -> tuple[int, int]:
        """The image's width and height in the units of the model's boxes."""
        return 1000, 1000

    def box_text(self, values: list[int]) -> str:
        return str(values)

    def ref_text(self, name: str) -> str:
        return name

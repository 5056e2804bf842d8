"""What metrics and rewards are given."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import PIL.Image

from vl_lightning.metrics.parsing import Span

if TYPE_CHECKING:
    from vl_lightning.data.row import Turn
    from vl_lightning.data.transcript import Transcript


@dataclass(frozen=True)
class Answer:
    """A model's text, with what its row asks and holds to be right."""

    prediction: str
    """All that the model wrote, with its reasoning."""
    references: tuple[str, ...]
    """Every right answer. Keep repeats: VQA accuracy counts them."""
    spans: tuple[Span, ...] = ()
    """The true time spans. If there are none, they are read from the references."""
    options: Mapping[str, str] = field(default_factory=dict)
    """By letter. If there are none, they are read from the question."""
    question: str = ""
    turns: tuple["Turn", ...] = ()
    """The chat that it answers."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    ids: tuple[int, ...] = ()
    where: str = ""
    """The row's file and line."""
    episode: "Transcript | None" = None
    """Where it ends one that was played out."""

    def composed(self) -> "Answer":
        """A letter and its accent may be one character or two."""
        references = tuple(unicodedata.normalize("NFC", text) for text in self.references)
        return replace(self, prediction=unicodedata.normalize("NFC", self.prediction), references=references)

    def images(self) -> list[PIL.Image.Image]:
        """Those of the prompt: upright, in RGB, and at their full size."""
        from vl_lightning.data.media import load_image  # These import torch.
        from vl_lightning.data.row import Image

        parts = [part for turn in self.turns for part in turn.parts if isinstance(part, Image)]
        return [PIL.Image.fromarray(load_image(part)) for part in parts]

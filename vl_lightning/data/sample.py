"""A row as tokens, and what every kind of source offers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from vl_lightning.data.media.identity import MediaFile
from vl_lightning.data.row import Row
from vl_lightning.pack import IGNORE, Exchange, Grid, PixelStats


@dataclass
class Media:
    """An image or video whose size is known and whose pixels are not yet decoded."""

    key: str
    """Equal keys mean equal patches, wherever the files lie."""
    origin: str
    """Where it comes from, fit to be shown; a line for each listed frame."""
    is_video: bool
    grid: Grid
    load: Callable[[], Tensor]
    """Gives (patches, values): uint8 if there are `stats`, else normalised floats."""
    stats: PixelStats | None
    size: tuple[int, int] = (0, 0)
    """Width and height before resizing."""
    seconds_per_step: float = 1.0
    times: list[float] = field(default_factory=list)
    """Of each step in time."""
    interval: tuple[float, float] | None = None
    page: int | None = None
    """Of a document, from 1."""
    files: tuple[MediaFile, ...] = ()
    content: str = ""
    """Stands for its pixels where there are no `files`, if `origin` does not."""
    markup: str = ""
    """What stands for it in the chat, where that is more than the template writes."""
    pictures: Callable[[], Iterable[np.ndarray]] | None = None
    cut: Callable[[Iterable[np.ndarray]], Tensor] | None = None
    """The two halves of `load`, where there is a file: its (height, width, 3) frames, and their patches."""
    pngs: tuple[bytes, ...] = ()
    """For an engine that takes pictures: the image, or each frame, as it trains in this step."""
    loaded: tuple[Tensor, bool] | None = None
    """From a loader's worker, for a pack that is made later: cached features and True, or patches and False."""

    @property
    def shown_files(self) -> tuple[MediaFile, ...]:
        return self.files or (MediaFile(self.content or self.origin),)


@dataclass(frozen=True)
class Item:
    """A query or a document."""

    key: int
    """Equal keys mean equal tokens and pixels, and so one vector."""
    name: str = field(compare=False)
    """Its text, and the names of its files."""
    is_query: bool = False
    positives: tuple["Item", ...] = ()
    negatives: tuple["Item", ...] = ()
    """Of a query: those that its own row lists."""

    @property
    def documents(self) -> tuple["Item", ...]:
        return self.positives + self.negatives


@dataclass
class Sample:
    """One sequence of tokens: a row of the data, a variant of one, or an episode."""

    input_ids: np.ndarray
    labels: np.ndarray
    """The token to learn at each position, or IGNORE. Not shifted."""
    media: list[Media]
    """In the order of their tokens."""
    weights: np.ndarray | None = None
    """Of each label, if any differs from 1."""
    prompt_length: int = 0
    """Tokens up to where the last answer begins."""
    targets: dict[str, Any] = field(default_factory=dict)
    row: Row | None = None
    exchange: Exchange | None = None
    prompt: "Sample | None" = None
    """What generation starts from."""
    opening: str = ""
    """Of a prompt: what the template has written of the answer, such as <think>."""
    others: list["Sample"] = field(default_factory=list)
    """The row's further variants, such as a pair's rejected side."""
    variant: int = 0
    number: int = 0
    """Its row's place in the dataset."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The record's keys that the objective names. A prompt has all of them, less its media."""
    values: dict[str, float] = field(default_factory=dict)
    token_values: dict[str, np.ndarray] = field(default_factory=dict)
    """(tokens,) each. A loss gets those of the labelled tokens. All samples of a step need the same names."""
    item: Item | None = None
    """Where it is embedded. A query's `others` are its documents, in their order."""
    for_teacher: "Sample | None" = None
    """The same labels, after the prompt and media that the objective's teacher is shown."""

    def extended(self, ids: Sequence[int] | np.ndarray, is_learned: bool, media: Sequence[Media] = ()) -> "Sample":
        """With further tokens, which show `media`."""
        added = np.array(ids, np.int64)
        labels = added if is_learned else np.full(len(added), IGNORE)
        input_ids = np.append(self.input_ids, added)
        longer = replace(self, input_ids=input_ids, labels=np.append(self.labels, labels), media=[*self.media, *media])
        longer.for_teacher = self.for_teacher and self.for_teacher.extended(ids, is_learned, media)
        return longer

    @property
    def teacher_samples(self) -> list["Sample"]:
        """Of all its variants."""
        return [variant.for_teacher for variant in (self, *self.others) if variant.for_teacher]

    @property
    def all_media(self) -> list[Media]:
        return [item for sample in (self, *self.others) for item in sample.media] if self.others else self.media

    @property
    def label_places(self) -> np.ndarray:
        """The first token follows from nothing, so it is never learned."""
        return np.flatnonzero(self.labels[1:] != IGNORE) + 1

    @property
    def label_count(self) -> int:
        return int(np.count_nonzero(self.labels[1:] != IGNORE))

    @property
    def modality(self) -> str:
        return modality_of(self.media)


def modality_of(media: Sequence[Media]) -> str:
    if any(item.is_video for item in media):
        return "video"
    return "image" if media else "text"


class SampleSource(Protocol):
    """Chats, synthetic rows or a preset."""

    fingerprint: str
    """Changes when the samples would, apart from changes in media files. Empty if that cannot be known."""

    def __len__(self) -> int: ...

    def sample(self, number: int) -> Sample:
        """Raises RowError for a bad row."""

    def where(self, number: int) -> str: ...

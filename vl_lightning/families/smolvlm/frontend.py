"""SmolVLM's data side."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor
from transformers import PretrainedConfig, ProcessorMixin

from vl_lightning.data.frontend import Frontend, Markers
from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.data.sample import Media
from vl_lightning.families.smolvlm.media import NO_VIDEO, SmolPlanner, configure_processor
from vl_lightning.pack import Grid


@dataclass(frozen=True)
class SmolFrontend(Frontend):
    """A grid is (tiles, side, side). Each frame of a video is one tile."""

    markers = Markers(
        image="<image>",
        video="<image>",
        ends=("<end_of_utterance>",),
        structure=r"(?:\|(?:im_start|im_end|endoftext)\||end_of_utterance|image|video"
        r"|fake_token_around_image|global-img|row_\d_col_\d)>",
        between_turns=r"(?<=<end_of_utterance>\n)|(?<=<\|im_start\|>)",
        assistant="Assistant:",
        system="System:",
        before_answer=" ",
    )
    patch: int
    side: int
    """Patches along a tile's edge."""
    takes_video: bool

    @classmethod
    def of(cls, config: PretrainedConfig, takes_video: bool) -> Self:
        patch = config.vision_config.patch_size
        return cls(
            image_id=config.image_token_id,
            video_id=config.image_token_id,
            vocab_size=config.text_config.vocab_size,
            patch_values=3 * patch**2,
            merge=config.scale_factor,
            patch=patch,
            side=config.vision_config.image_size // patch,
            takes_video=takes_video,
        )

    def configure(self, processor: ProcessorMixin, preprocessing: Preprocessing) -> None:
        configure_processor(processor, preprocessing, self.takes_video)

    def planner(self, processor: ProcessorMixin) -> SmolPlanner:
        return SmolPlanner(processor, self.patch, self.side, self.tokens((1, self.side, self.side)), self.takes_video)

    def template_part(self, is_video: bool) -> dict[str, str]:
        """The published template passes over a video part. This gives what the processor's stand-in for it writes."""
        return {"type": "text", "text": "<video>"} if is_video else {"type": "image"}

    def with_media(self, text: str, media: Sequence[Media]) -> str:
        markups = (item.markup for item in media)
        return re.sub("<image>|<video>", lambda found: next(markups, found[0]), text)

    def picture(self, patches: Tensor, grid: Grid) -> Tensor:
        """The last tile, which shows a whole image."""
        cells = patches.view(*grid, 3, self.patch, self.patch)[-1]
        return cells.permute(2, 0, 3, 1, 4).reshape(3, self.side * self.patch, -1)

    def runs(self, grid: Grid) -> int:
        return grid[0]

    def grid_fault(self, grid: Grid, is_video: bool) -> str | None:
        if is_video and not self.takes_video:
            return NO_VIDEO
        return None if grid[1] == grid[2] == self.side else f"its height and width must be {self.side}, one tile"

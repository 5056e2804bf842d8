"""SmolVLM's data side."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor
from transformers import PretrainedConfig, ProcessorMixin

from vl_lightning.data.frontend import Folded, Frontend, Markers
from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.data.sample import Media, Sample
from vl_lightning.errors import RowError, require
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

    def frames(self, patches: Tensor, media: Media) -> Tensor:
        """An image's tiles, side by side. The processor shrinks that to the last tile."""
        rows, columns = _tiling(media)
        cells = patches.view(*media.grid, 3, self.patch, self.patch)[: rows * columns].unflatten(0, (rows, columns))
        return cells.permute(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, rows * self.side * self.patch, -1)

    def folded(self, prompt: Sample, processor: ProcessorMixin) -> Folded:
        tile = processor.image_processor.max_image_size["longest_edge"]
        require(
            not prompt.media or tile == self.side * self.patch,
            f"This SmolVLM drops a margin of its tiles of {tile} pixels, so its pictures cannot be given to vLLM "
            "as they train. Remove model.objective.engine.",
        )
        if any(item.is_video for item in prompt.media):
            raise RowError("video not taken", "vLLM's SmolVLM takes no videos", "Remove model.objective.engine.")
        edges = {max(_tiling(item)) * tile for item in prompt.media}
        if len(edges) > 1:
            detail = "vLLM takes one size for all of a prompt's images for SmolVLM, and those of this row differ"
            raise RowError("images of different sizes", detail, "Give them the same max_pixels.")
        ids = prompt.input_ids.tolist()
        border = processor.tokenizer.convert_tokens_to_ids("<fake_token_around_image>")
        folded = Folded(processor={"do_resize": False, "size": {"longest_edge": max(edges, default=tile)}})
        done = 0
        for _, first, stop in self.media_spans(prompt):
            start = max(place for place in range(done, first) if ids[place] == border)
            folded.add(ids[done:start])
            done = stop + 1
            folded.add([self.image_id], ids[start:done])
        folded.add(ids[done:])
        return folded

    def runs(self, grid: Grid) -> int:
        return grid[0]

    def grid_fault(self, grid: Grid, is_video: bool) -> str | None:
        if is_video and not self.takes_video:
            return NO_VIDEO
        return None if grid[1] == grid[2] == self.side else f"its height and width must be {self.side}, one tile"


def _tiling(image: Media) -> tuple[int, int]:
    """Its rows and columns."""
    rows, columns = max(re.findall(r"<row_(\d)_col_(\d)>", image.markup), default=(1, 1))
    return int(rows), int(columns)

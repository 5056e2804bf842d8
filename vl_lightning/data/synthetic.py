"""Random rows of a chosen shape, which need neither files nor a processor."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from vl_lightning.data.frontend import Frontend
from vl_lightning.data.sample import Media, Sample
from vl_lightning.errors import require
from vl_lightning.files import digest
from vl_lightning.options import Synthetic
from vl_lightning.pack import IGNORE, Grid

_STATS = ((0.5,) * 3, (0.5,) * 3)


class SyntheticSource:
    """Each row is its media, then random text whose second half is labelled. Each `place` has rows of its own."""

    def __init__(self, options: Synthetic, frontend: Frontend, split: str, place: int = 0) -> None:
        self.options = options
        self.frontend = frontend
        self._stream = [options.seed, ["train", "val", "test", "predict"].index(split), place]
        self.fingerprint = digest(options, frontend, self._stream)
        for kind in set(options.kinds) - {"text"}:
            fault = frontend.grid_fault(self._grid(kind), kind == "video")
            require(not fault, f"data.synthetic.grid is {list(options.grid)}; {fault}.")
        needed = max(len(self._media_ids(kind)) for kind in options.kinds) + 2
        require(
            options.length >= needed,
            f"data.synthetic.length is {options.length}, but this grid needs {needed}. Raise it, or shrink the grid.",
        )
        vision_ids = frontend.vision_ids
        require(
            max(vision_ids) < frontend.vocab_size,
            f"The model's vision token ids {vision_ids} lie outside its vocabulary of {frontend.vocab_size}. "
            "Override them too in model.config_overrides.",
        )
        self._text_ids = np.setdiff1d(np.arange(frontend.vocab_size), vision_ids)

    def __len__(self) -> int:
        return self.options.count

    def where(self, number: int) -> str:
        return f"synthetic row {number + 1}"

    def sample(self, number: int) -> Sample:
        kind = self.options.kinds[number % len(self.options.kinds)]
        media_ids = self._media_ids(kind)
        text = np.random.default_rng([*self._stream, number, 0]).choice(
            self._text_ids, self.options.length - len(media_ids)
        )
        ids = np.concatenate([np.array(media_ids, np.int64), text])
        prompt = len(ids) - len(text) // 2
        labels = np.where(np.arange(len(ids)) < prompt, IGNORE, ids)
        if kind == "text":
            return Sample(ids, labels, [], prompt_length=prompt)
        grid = self._grid(kind)
        key = f"synthetic|{self._stream}|{number}|{grid}"
        media = Media(key, key, kind == "video", grid, partial(self._pixels, number, grid), _STATS)
        return Sample(ids, labels, [media], prompt_length=prompt)

    def _grid(self, kind: str) -> Grid:
        steps, height, width = self.options.grid
        return (steps if kind == "video" else 1, height, width)

    def _media_ids(self, kind: str) -> list[int]:
        return [] if kind == "text" else self.frontend.bare_ids(self._grid(kind), kind == "video")

    def _pixels(self, number: int, grid: Grid) -> Tensor:
        shape = (int(np.prod(grid)), self.frontend.patch_values)
        return torch.from_numpy(np.random.default_rng([*self._stream, number, 1]).integers(0, 256, shape, np.uint8))

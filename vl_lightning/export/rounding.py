"""Measures what a merge into a 16-bit type does to the update."""

import math

import torch
from torch import Tensor

from vl_lightning.rounding import rounded_by_chance

NARROW = (torch.bfloat16, torch.float16)


class Rounding:
    def __init__(self) -> None:
        self._update_squares = 0.0
        self._kept_by_chance = 0.0
        self._kept_by_nearest = 0.0
        self._noise_squares = 0.0

    def apply(self, exact: Tensor, base: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
        nearest = exact.to(dtype)
        if dtype not in NARROW:
            return nearest
        rounded = rounded_by_chance(exact.clone(memory_format=torch.contiguous_format), dtype, seed)
        update = exact - base
        self._update_squares += float(update.square().sum())
        self._kept_by_chance += float((update * (rounded.float() - base)).sum())
        self._kept_by_nearest += float((update * (nearest.float() - base)).sum())
        self._noise_squares += float((rounded - exact).square().sum())
        return rounded

    def notes(self) -> list[str]:
        if not self._update_squares:
            return []
        kept = self._kept_by_chance / self._update_squares
        by_nearest = self._kept_by_nearest / self._update_squares
        noise = math.sqrt(self._noise_squares / self._update_squares)
        return [
            f"The 16-bit weights keep {kept:.0%} of the update ({by_nearest:.0%} if rounded to the nearest), with "
            f"noise of {noise:.0%} of its size. export --merge --float32 adds none."
        ]

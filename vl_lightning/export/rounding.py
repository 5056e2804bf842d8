"""Puts merged weights into a 16-bit type without losing a small update."""

import math

import torch
from torch import Tensor

NARROW = (torch.bfloat16, torch.float16)


class Rounding:
    """Rounding to the nearest value undoes each change below half a step of the type, which is most of a small update.

    So each value goes up or down by chance, in proportion to where it lies between the two. That keeps the update in
    the mean, and adds noise that is independent from weight to weight.
    """

    def __init__(self) -> None:
        self._update_squares = 0.0
        self._kept_by_chance = 0.0
        self._kept_by_nearest = 0.0
        self._noise_squares = 0.0

    def apply(self, exact: Tensor, base: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
        nearest = exact.to(dtype)
        if dtype not in NARROW:
            return nearest
        error = exact - nearest
        beyond = torch.nextafter(nearest, torch.where(error > 0, math.inf, -math.inf).to(dtype))
        chance = error / (beyond.float() - nearest.float())
        draws = torch.rand(exact.shape, generator=torch.Generator().manual_seed(seed))
        rounded = torch.where(draws < chance, beyond, nearest)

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

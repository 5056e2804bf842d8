"""Puts merged weights into a 16-bit type without losing a small update."""

from functools import lru_cache

import torch
from torch import Tensor

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_DRAWS = 1_000_003  # a prime, so that the draws do not repeat from row to row


def rounded_by_chance(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Overwrites `exact`, which is fp32. A value that the type holds stays as it is.

    Rounding to the nearest value undoes each change below half a step of the type, which is most of a small update. So
    each value goes up or down by chance, in proportion to where it lies between the two. That keeps the update in the
    mean, and adds noise that is unrelated to it.
    """
    if dtype not in _DROPPED_BITS:
        return exact.to(dtype)
    step = 1 << _DROPPED_BITS[dtype]
    draws = _draws(step, seed, exact.device)
    bits = exact.view(-1).view(torch.int32)
    whole = len(bits) // _DRAWS * _DRAWS
    bits[:whole].view(-1, _DRAWS).add_(draws)
    bits[whole:].add_(draws[: len(bits) - whole])
    bits.bitwise_and_(-step)
    return exact.to(dtype)


@lru_cache(maxsize=1)
def _draws(step: int, seed: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(step, (_DRAWS,), generator=generator, dtype=torch.int32).to(device, non_blocking=True)

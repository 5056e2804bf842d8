"""How long episodes wait for each other. That keeps them in an order that a second run repeats."""

import time
from collections.abc import Callable

_SECONDS = 1.0
_SECONDS_FOR_EACH = 0.02
_GLANCE = 0.05
_GLANCES = 4  # a pause of the whole process, as for garbage collection, then costs only one


class Patience:
    """Of one step."""

    def __init__(self, episodes: int) -> None:
        self._left = _SECONDS + _SECONDS_FOR_EACH * episodes

    def waits_for(self, progress: Callable[[float], bool]) -> bool:
        """`progress` waits up to so many seconds. False after a short silence, and at once when the time is used up."""
        for _ in range(_GLANCES):
            if self._left <= 0:
                break
            started = time.monotonic()
            has_moved = progress(_GLANCE)
            self._left -= time.monotonic() - started
            if has_moved:
                return True
        return False

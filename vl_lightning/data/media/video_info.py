"""What a probe finds out about a video."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class VideoInfo:
    width: int
    height: int
    """Of the frames as a player shows them."""
    times: np.ndarray
    """When each frame is shown, in seconds on a player's clock: ascending, and from 0 unless the sound is earlier."""
    duration: float

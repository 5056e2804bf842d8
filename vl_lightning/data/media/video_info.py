"""What a probe finds out about a video."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class VideoInfo:
    width: int
    height: int
    """Of the upright frames."""
    times: np.ndarray
    """When each frame is shown, in seconds: ascending, from 0."""
    duration: float

"""The part of a video that a row shows."""

from dataclasses import dataclass

import numpy as np

from vl_lightning.data.media.video_info import VideoInfo
from vl_lightning.data.row import Video
from vl_lightning.errors import RowError

_SLACK = 1e-6
_GLIMPSE = 0.1  # seconds; a frame that leaves the screen so soon after a clip's start is no part of it
_LONG_HOLD = 1.0
_STEPS_IN_A_HOLD = (1 / 30, 1 / 4)
_MOST_STEPS = 1_000_000


@dataclass(frozen=True, eq=False)
class Clip:
    start: float
    end: float
    frames: np.ndarray
    """The indices to choose from. A frame that is held for long comes several times."""
    times: np.ndarray
    """When each of those is on the screen, in the video's own seconds."""

    def __len__(self) -> int:
        return len(self.frames)


def clip_of(video: Video, info: VideoInfo) -> Clip:
    start = max(video.start or 0.0, 0.0)
    end = info.duration if video.end is None else min(video.end, info.duration)
    if end <= start:
        asked = f"from {start:g} s" if video.end is None else f"from {start:g} to {video.end:g} s"
        detail = f"it runs {asked}, in a video of {info.duration:.1f} s"
        raise RowError("empty video clip", detail, "Correct video_start and video_end; they are in seconds.")
    first, stop = np.searchsorted(info.times, [start - _SLACK, end + _SLACK]).tolist()
    if first == stop or info.times[first] > start + _GLIMPSE:
        first = max(first - 1, 0)  # on the screen when the clip begins
    frames = np.arange(first, max(stop, first + 1))
    times = np.where(info.times[frames] < start - _SLACK, start, np.minimum(info.times[frames], end + _SLACK))
    holds = np.diff(times[1:], prepend=start, append=end)
    usual = float(np.quantile(np.diff(info.times, append=info.duration), 0.5, method="lower"))
    if holds.max() <= max(_LONG_HOLD, 2 * usual) + _SLACK:
        return Clip(start, end, frames, times)
    # Models take frames as evenly spaced, so a screen recording or a slide show is played at a constant rate.
    step = max(float(np.clip(usual, *_STEPS_IN_A_HOLD)), (end - start) / _MOST_STEPS)
    instants = np.arange(start, end - _SLACK, step)
    on_screen = np.searchsorted(info.times, instants + _SLACK) - 1
    return Clip(start, end, on_screen.clip(min=0), instants)

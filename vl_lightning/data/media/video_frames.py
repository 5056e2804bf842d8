"""From a decoded frame to what a player shows: square pixels, upright, and in standard dynamic range."""

import functools
import math
from dataclasses import dataclass

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from vl_lightning.data import limits
from vl_lightning.data.media.access import name_of
from vl_lightning.errors import RowError

_PQ = 16
_HLG = 18
_BT709 = 1
"""FFmpeg's numbers for transfer curves and primaries."""
_WHITE_NITS = 203  # of a sheet of paper in HDR, by ITU-R BT.2408
_HLG_PEAK_NITS = 1000
_KNEE = 0.5
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


@dataclass(frozen=True)
class Display:
    """How a video's frames are shown. They are transposed, then flipped."""

    size: tuple[int, int]
    """The width and height that result."""
    transposes: bool
    flipped_axes: tuple[int, ...]

    def shown(self, frame: av.VideoFrame, reformatter: VideoReformatter, size: tuple[int, int] | None) -> np.ndarray:
        """(height, width, 3) uint8. Mapping tones is costly, so an HDR frame first shrinks to `size`."""
        is_hdr = frame.color_trc in (_PQ, _HLG)
        if not (is_hdr and size and math.prod(size) < math.prod(self.size)):
            size = self.size
        width, height = size[::-1] if self.transposes else size
        pixels = reformatter.reformat(frame, width, height, "rgb48le" if is_hdr else "rgb24", threads=1).to_ndarray()
        if is_hdr:
            pixels = _tone_mapped(pixels, frame.color_trc, frame.color_primaries)
        return np.ascontiguousarray(np.flip(pixels.swapaxes(0, 1) if self.transposes else pixels, self.flipped_axes))


def display_of(frame: av.VideoFrame, pixel_aspect: float, source: str | bytes) -> Display:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    # A stored (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    transposes = abs(b) > abs(a)
    if min(abs(a), abs(b)) > 0.02 * max(abs(a), abs(b)):
        detail = f"{name_of(source)} is to be shown turned by {frame.rotation} degrees"
        raise RowError("tilted video", detail, "Encode it again with ffmpeg, which applies the turn.")
    signs = (b, c) if transposes else (d, a)
    width = max(1, round(frame.width * pixel_aspect))
    limits.check_pixels(width, frame.height, name_of(source))
    size = (frame.height, width) if transposes else (width, frame.height)
    return Display(size, transposes, tuple(axis for axis, sign in enumerate(signs) if sign < 0))


def _tone_mapped(signal: np.ndarray, curve: int, primaries: int) -> np.ndarray:
    """Light up to half of white's is kept. The rest, highlights included, is pressed into the upper half."""
    light = _light_of_signal(curve)[signal]  # (height, width, 3); 1 is white
    if primaries != _BT709:
        light = (light @ _BT2020_TO_BT709.T).clip(min=0)
    brightest = light.max(axis=-1, keepdims=True).clip(min=_KNEE)
    light *= (1 - _KNEE**2 / brightest) / brightest
    return np.rint(255 * light ** (1 / 2.4)).astype(np.uint8)


@functools.cache
def _light_of_signal(curve: int) -> np.ndarray:
    """For each 16-bit value, by ITU-R BT.2100. 1 is white."""
    signal = np.linspace(0, 1, 1 << 16)
    if curve == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        nits = _HLG_PEAK_NITS * scene**1.2  # a display adds contrast; to each channel apart, as ffmpeg's zscale does
    else:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * ((power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    return (nits / _WHITE_NITS).astype(np.float32)

"""Functions that write small images and videos for tests."""

import io
import wave
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import PIL.Image

CODECS = {".mp4": "libx264", ".mov": "libx264", ".mkv": "libx264", ".ts": "libx264", ".webm": "libvpx-vp9"}


def noise(width=32, height=24, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def image_bytes(pixels, format="PNG", **options):
    buffer = io.BytesIO()
    (PIL.Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels).save(buffer, format, **options)
    return buffer.getvalue()


def write_image(path, width=32, height=24, seed=0):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(noise(width, height, seed)).save(path)
    return path


def write_video(path, frames, fps, *, codec=None, times=None, rotation=0, keyframe_every=12, muxer_options=None):
    """`frames` are (height, width, 3) uint8 with even sides. `times`, in seconds, give a variable rate."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    rate = Fraction(fps).limit_denominator(1001)
    unit = 1 / rate if times is None else Fraction(1, 1000)
    with av.open(str(path), "w", container_options=muxer_options or {}) as container:
        stream = container.add_stream(codec or CODECS.get(path.suffix, "mpeg4"), rate=rate)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.time_base = unit
        stream.codec_context.gop_size = keyframe_every
        stream.codec_context.thread_count = 1
        stream.codec_context.options = {
            "crf": "12",
            "qmax": "12",
            "sc_threshold": "0" if "x264" in stream.name else "1000000000",
        }
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number if times is None else round(times[number] * 1000), unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbered_frames(count, width=96, height=32):
    """Frames that show their own number as twelve black or white bars, which survive compression."""
    bits = (np.arange(count)[:, None] >> np.arange(width) * 12 // width) & 1
    return [np.tile((row * 255).astype(np.uint8)[None, :, None], (height, 1, 3)) for row in bits]


def frame_number(pixels):
    height, width = pixels.shape[:2]
    return sum(int(pixels[height // 2, (2 * bit + 1) * width // 24, 0] > 127) << bit for bit in range(12))


def write_audio(path):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    return Path(path)

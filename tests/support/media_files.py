"""Functions that write small images and videos for tests."""

import io
import struct
import wave
import zlib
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


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def deep_png(values, *chunks):
    """16 bits in each of (height, width, channels), which Pillow cannot write for colour."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in values))
    parts = [png_chunk(b"IHDR", header), *chunks, png_chunk(b"IDAT", pixels), png_chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def tiff_bytes(*pictures, order="<", deflate=False):
    """Each picture is an array of any type, and the tags to add or replace."""
    content = bytearray((b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 0))
    link = 4
    for values, extra in pictures:
        pixels = values.astype(values.dtype.newbyteorder(order)).tobytes()
        pixels = zlib.compress(pixels) if deflate else pixels
        channels = values.shape[2] if values.ndim == 3 else 1
        tags = {256: values.shape[1], 257: len(values), 258: 8 * values.itemsize, 259: 8 if deflate else 1}
        tags |= {262: 2 if channels == 3 else 1, 277: channels, 278: len(values), 279: len(pixels), 273: 0}
        tags |= {339: "uif".index(values.dtype.kind) + 1, **extra}
        tags[273] = len(content) + 2 + 12 * len(tags) + 4
        struct.pack_into(f"{order}I", content, link, len(content))
        content += struct.pack(f"{order}H", len(tags))
        for tag, value in sorted(tags.items()):
            content += struct.pack(f"{order}HHII", tag, 4, 1, value)
        link = len(content)
        content += bytes(4) + pixels + bytes(len(pixels) % 2)
    return bytes(content)


def pdf_bytes(*pages, catalog="", trailer="", objects=()):
    """Each page is its drawing commands, and entries beside its box of 100 x 50 points. `objects` count from 3."""
    bodies = [f"<</Type/Catalog/Pages 2 0 R{catalog}>>", "", *objects]
    kids = []
    for drawing, entries in pages:
        bodies.append(f"<</Length {len(drawing)}>>\nstream\n{drawing}\nendstream")
        bodies.append(f"<</Type/Page/Parent 2 0 R/Contents {len(bodies)} 0 R{entries}>>")
        kids.append(f"{len(bodies)} 0 R")
    bodies[1] = f"<</Type/Pages/MediaBox[0 0 100 50]/Count {len(kids)}/Kids[{' '.join(kids)}]>>"
    text = "%PDF-1.7\n"
    table = f"xref\n0 {len(bodies) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(bodies, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    return (
        f"{text}{table}trailer<</Size {len(bodies) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(text)}\n%%EOF\n".encode()
    )


def write_video(
    path, frames, fps, *, codec=None, times=None, rotation=0, keyframe_every=12, muxer_options=None, prepare=None
):
    """`frames` are (height, width, 3) uint8 with even sides. `times`, in seconds, give a variable rate.

    `prepare` is given the stream before its first frame.
    """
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
        if prepare:
            prepare(stream)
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

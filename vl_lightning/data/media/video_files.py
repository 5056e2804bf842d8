"""Opening a video file with FFmpeg: only a whole file, and nothing that it refers to."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import av
from av.container import InputContainer

from vl_lightning.data import limits
from vl_lightning.data.media.access import audio, name_of, open_source, truncated, unknown_format
from vl_lightning.data.urls import is_url
from vl_lightning.errors import RowError

# Self-contained formats only: playlists and concat scripts would open other files or URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,gif", "protocol_whitelist": "file"}
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide", b"skip", b"uuid")


@contextmanager
def open_video(source: str | bytes) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    file, size = open_source(source)
    with file:
        try:
            head = file.read(128)
            if _declared_size(file, head) > size:
                raise truncated(source)
            file.seek(0)
            target = file if isinstance(source, bytes) or is_url(source) else f"file:{source}"
            container = av.open(target, "r", container_options=dict(_OPTIONS), metadata_errors="replace")
        except (av.FFmpegError, OSError, UnicodeError):
            raise unknown_format(source, head, "video", "mp4, mov, mkv, webm or avi") from None
        try:
            yield container, _video_stream(container, source)
        except RowError:
            raise
        except (av.FFmpegError, OSError, ValueError, IndexError) as error:
            raise damaged(source, getattr(error, "strerror", None) or str(error)) from None
        finally:
            container.close()


def damaged(source: str | bytes, cause: str) -> RowError:
    return RowError("unreadable video", f"{name_of(source)} ({cause})", "Replace it, or encode it again as H.264.")


def _video_stream(container: InputContainer, source: str | bytes) -> av.VideoStream:
    """Of several, the one that players choose: the default one, else the largest."""
    flags = av.stream.Disposition
    streams = [stream for stream in container.streams.video if not stream.disposition & flags.attached_pic]  # covers
    if not streams:
        raise audio(source) if container.streams.audio else damaged(source, "no video stream")
    streams = [stream for stream in streams if stream.codec_context is not None and stream.time_base]
    if not streams:
        raise damaged(source, "unknown codec")
    stream = max(streams, key=lambda one: (bool(one.disposition & flags.default), one.width * one.height))
    limits.check_pixels(stream.width, stream.height, name_of(source))
    stream.codec_context.thread_count = 1  # Loader workers already fill the cores.
    stream.codec_context.options = {"max_pixels": str(limits.MAX_PIXELS)}
    return stream


def _declared_size(file: BinaryIO, head: bytes) -> int:
    """The length that the file's own structure promises, or 0. FFmpeg reads a cut file as a shorter video."""
    if head.startswith(b"RIFF") and head[8:12] == b"AVI ":
        length = int.from_bytes(head[4:8], "little")
        return 0 if length == 0xFFFFFFFF else length + 8
    if head.startswith(b"\x1aE\xdf\xa3") and 0 < (segment := head.find(b"\x18S\x80g") + 4) < len(head) - 8:
        width = 9 - head[segment].bit_length()  # Matroska's integers start with their own width.
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[segment : segment + width]) & unknown
        return 0 if length == unknown or segment < 4 else segment + width + length
    end = 0
    size = file.seek(0, 2)
    while head[4:8] in _MP4_BOXES:
        length = int.from_bytes(head[:4])
        length = int.from_bytes(head[8:16]) if length == 1 else length
        end += length
        if length < 8 or end >= size:
            break
        file.seek(end)
        head = file.read(16)
    return end

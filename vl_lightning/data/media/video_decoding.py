"""A video file's frames and their true times. Frame counts and rates in headers are never trusted."""

import functools
from array import array
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer

from vl_lightning.data import limits
from vl_lightning.data.media.access import name_of
from vl_lightning.data.media.identity import stamp_of
from vl_lightning.data.media.video_files import damaged, open_video
from vl_lightning.data.media.video_info import VideoInfo

_SEEK_GAIN = 8  # Frames that a seek must save.


@dataclass(frozen=True, eq=False)
class _Timeline:
    info: VideoInfo
    quarter_turns: int
    stamps: np.ndarray | None
    """Each frame's timestamp in the stream's units. None where frames can only be counted from the start."""
    keyframes: np.ndarray
    """Indices of the frames that decoding can start from."""
    can_skip: bool
    """Whether frames that no other refers to can be left out, with no change to the rest."""


def probe(source: str | bytes) -> VideoInfo:
    return _timeline(source).info


def rgb_frames(source: str | bytes, indices: Sequence[int]) -> Iterator[np.ndarray]:
    timeline = _timeline(source)
    size = (timeline.info.width, timeline.info.height)
    width, height = size[::-1] if timeline.quarter_turns % 2 else size
    reformatter = av.video.reformatter.VideoReformatter()
    with closing(_decode(source, timeline, indices)) as frames:
        for frame in frames:
            try:
                rgb = reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
            except (av.FFmpegError, ValueError) as error:
                raise damaged(source, str(error)) from None
            yield np.ascontiguousarray(np.rot90(rgb, timeline.quarter_turns))


def _decode(
    source: str | bytes, timeline: _Timeline, indices: Sequence[int], seek: bool = True
) -> Generator[av.VideoFrame, None, None]:
    stamps, done = timeline.stamps, 0
    with open_video(source) as (container, stream):
        wanted = set(stamps[list(indices)].tolist()) if seek and stamps is not None and timeline.can_skip else None
        frames, position, frame = _frames(container, stream, wanted), -1, None
        for index in indices:
            start = int(timeline.keyframes[np.searchsorted(timeline.keyframes, index, "right") - 1])
            jumped = False
            if seek and stamps is not None and start > position + _SEEK_GAIN:
                container.seek(int(stamps[start]), stream=stream)
                frames, jumped = _frames(container, stream, wanted), True
            while position < index and (frame := next(frames, None)) is not None:
                position = position + 1 if stamps is None or frame.pts is None else int(stamps.searchsorted(frame.pts))
            if (jumped or wanted) and (frame is None or position > index):
                break
            if frame is None:
                raise damaged(source, f"frame {index} of {len(timeline.info.times)} cannot be decoded")
            yield frame
            done += 1
    if done < len(indices):  # A seek overshot, as it may in a file with a poor index.
        yield from _decode(source, timeline, indices[done:], seek=False)


def _frames(container: InputContainer, stream: av.VideoStream, wanted: set[int] | None) -> Iterator[av.VideoFrame]:
    """Given the `wanted` timestamps, only those and the frames that others refer to."""
    for packet in container.demux(stream):
        if wanted:
            stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        yield from packet.decode()


def _timeline(source: str | bytes) -> _Timeline:
    stamp = stamp_of(source) if isinstance(source, str) else ""
    return _scan_once(source, stamp) if stamp else _scan(source)


@functools.lru_cache(maxsize=32)
def _scan_once(path: str, stamp: str) -> _Timeline:
    return _scan(path)


def _scan(source: str | bytes) -> _Timeline:
    """Reads every packet's timestamp, and decodes only the first frame."""
    shown, keys, first, untimed = array("q"), array("q"), None, False
    last, last_length = 0, 0
    with open_video(source) as (container, stream):
        for packet in container.demux(stream):
            if first is None:
                first = next(iter(packet.decode()), None)
            if not packet.size or packet.is_discard:
                continue
            untimed = untimed or packet.pts is None
            # AVI stores only the order of decoding; the presentation times are FFmpeg's guess.
            stamp = packet.dts if packet.pts is None or container.format.name == "avi" else packet.pts
            stamp = last + max(last_length, 1) if stamp is None else stamp
            if not shown or stamp >= last:
                last, last_length = stamp, packet.duration or 0
            shown.append(stamp)
            if packet.is_keyframe:
                keys.append(stamp)
            limits.check_frames(len(shown), limits.MAX_VIDEO_FRAMES, name_of(source))
        if first is None or not shown:
            raise damaged(source, "no frame can be decoded")
        # MPEG program streams stamp only some frames, so a seek in them cannot tell where it landed.
        form = container.format.name
        counted = untimed or form in ("mpeg", "mpegvideo") or (form == "avi" and stream.codec_context.has_b_frames)
        can_skip = stream.codec_context.name == "h264" and form != "avi" and not first.interlaced_frame
        unit, rate = float(stream.time_base or 0), float(stream.guessed_rate or 25)
    stamps = np.unique(shown)
    if not counted and first.pts is not None and first.pts <= stamps[-1]:
        stamps = stamps[stamps >= first.pts]  # A cut stream starts with frames that cannot be decoded.
    times = (stamps - stamps[0]) * unit
    times.flags.writeable = False
    length = last_length * unit or (times[-1] - times[-2] if len(times) > 1 else 1 / rate)
    quarter_turns = round(first.rotation / 90) % 4
    width, height = (first.height, first.width) if quarter_turns % 2 else (first.width, first.height)
    info = VideoInfo(width, height, times, float(times[-1] + length))
    keyframes = np.union1d([0], np.searchsorted(stamps, keys))
    return _Timeline(info, quarter_turns, None if counted else stamps, keyframes, can_skip)

"""A video file's frames and their true times. Frame counts and rates in headers are never trusted."""

import functools
from array import array
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import dropwhile

import av
import numpy as np
from av.container import InputContainer

from vl_lightning.data import limits
from vl_lightning.data.media.access import fetched, name_of
from vl_lightning.data.media.video_files import damaged, open_video
from vl_lightning.data.media.video_frames import Display, display_of
from vl_lightning.data.media.video_info import VideoInfo
from vl_lightning.files import file_stamp

_SEEK_GAIN = 8  # Frames that a seek must save.
_JOINABLE = ("mpegts", "mpeg", "flv")  # Their files can be laid end to end.
_LONGEST_GAP = 10  # Seconds. In those formats ffmpeg takes a longer one for a join.


@dataclass(frozen=True, eq=False)
class _Timeline:
    info: VideoInfo
    display: Display
    stamps: np.ndarray | None
    """Each frame's timestamp in the stream's units. None where frames can only be counted from the start."""
    keyframes: np.ndarray
    """Indices of the frames that decoding can start from."""
    can_skip: bool
    """Whether frames that no other refers to can be left out, with no change to the rest."""
    joins: dict[int, int]
    """By the number of the packet at which the clock jumps: what is added to the timestamps from there on."""


def probe(source: str | bytes) -> VideoInfo:
    return _timeline(fetched(source)).info


def rgb_frames(source: str | bytes, indices: Sequence[int], size: tuple[int, int] | None) -> Iterator[np.ndarray]:
    source = fetched(source)
    timeline = _timeline(source)
    reformatter = av.video.reformatter.VideoReformatter()
    with closing(_decode(source, timeline, indices)) as frames:
        for frame in frames:
            try:
                yield timeline.display.shown(frame, reformatter, size)
            except (av.FFmpegError, ValueError) as error:
                raise damaged(source, str(error)) from None


def _decode(
    source: str | bytes, timeline: _Timeline, indices: Sequence[int], seek: bool = True
) -> Generator[av.VideoFrame, None, None]:
    stamps = timeline.stamps
    done = 0
    with open_video(source) as (container, stream):
        wanted = set(stamps[list(indices)].tolist()) if seek and stamps is not None and timeline.can_skip else None
        packets = _packets(container, stream, timeline.joins)
        frames = _frames(packets, stream, wanted)
        position = -1
        frame = None
        for index in indices:
            start = int(timeline.keyframes[np.searchsorted(timeline.keyframes, index, "right") - 1])
            jumped = False
            if seek and stamps is not None and start > position + _SEEK_GAIN:
                if timeline.joins:  # A timestamp may occur twice, so the way there is read and not decoded.
                    stream.codec_context.flush_buffers()
                    frames = _frames(_from_stamp(packets, int(stamps[start])), stream, wanted)
                else:
                    container.seek(int(stamps[start]), stream=stream)
                    frames = _frames(container.demux(stream), stream, wanted)
                jumped = True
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


def _packets(container: InputContainer, stream: av.VideoStream, joins: dict[int, int]) -> Iterator[av.Packet]:
    shift = 0
    for number, packet in enumerate(container.demux(stream)):
        shift = joins.get(number, shift)
        if shift and packet.pts is not None:
            packet.pts += shift
        if shift and packet.dts is not None:
            packet.dts += shift
        yield packet


def _from_stamp(packets: Iterator[av.Packet], stamp: int) -> Iterator[av.Packet]:
    return dropwhile(lambda packet: packet.pts != stamp, packets)


def _frames(packets: Iterator[av.Packet], stream: av.VideoStream, wanted: set[int] | None) -> Iterator[av.VideoFrame]:
    """Given the `wanted` timestamps, only those and the frames that others refer to."""
    for packet in packets:
        if wanted:
            stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        yield from stream.decode(packet)


def _timeline(source: str | bytes) -> _Timeline:
    stamp = file_stamp(source) if isinstance(source, str) else ""
    return _scan_once(source, stamp) if stamp else _scan(source)


@functools.lru_cache(maxsize=32)
def _scan_once(path: str, stamp: str) -> _Timeline:
    return _scan(path)


@dataclass
class _Clock:
    """Collects a stream's timestamps, and carries them on across joins."""

    form: str
    unit: float
    """Seconds."""
    shown: "array[int]" = field(default_factory=lambda: array("q"))
    keys: "array[int]" = field(default_factory=lambda: array("q"))
    joins: dict[int, int] = field(default_factory=dict)
    is_untimed: bool = False
    last: int = 0
    last_length: int = 0
    _shift: int = 0
    _last_decoded: int | None = None

    def add(self, number: int, packet: av.Packet) -> None:
        self.is_untimed = self.is_untimed or packet.pts is None
        # AVI stores only the order of decoding; the presentation times are FFmpeg's guess.
        stamp = packet.dts if packet.pts is None or self.form == "avi" else packet.pts
        following = self.last + max(self.last_length, 1)
        if stamp is not None and self._jumps(packet.dts, stamp + self._shift):
            self._shift = self.joins[number] = following - stamp
        stamp = following if stamp is None else stamp + self._shift
        if not self.shown or stamp >= self.last:
            self.last = stamp
            self.last_length = packet.duration or 0
        self.shown.append(stamp)
        if packet.is_keyframe:
            self.keys.append(stamp)

    def _jumps(self, decoded: int | None, stamp: int) -> bool:
        before = self._last_decoded
        if decoded is None or self.form not in _JOINABLE:
            return False
        self._last_decoded = decoded
        if before is None:
            return False
        gap = abs(stamp - self.last) * self.unit
        return decoded < before or gap > _LONGEST_GAP and self.form != "flv"


def _scan(source: str | bytes) -> _Timeline:
    """Reads every packet's timestamp, and decodes only the first frame."""
    first = None
    with open_video(source) as (container, stream):
        form = container.format.name
        clock = _Clock(form, float(stream.time_base or 0))
        name = name_of(source)
        for number, packet in enumerate(container.demux(stream)):
            if first is None:
                first = next(iter(packet.decode()), None)
            if packet.size and not packet.is_discard:
                clock.add(number, packet)
                limits.check_frames(len(clock.shown), limits.MAX_VIDEO_FRAMES, name)
        if first is None or not clock.shown:
            raise damaged(source, "no frame can be decoded")
        # MPEG program streams stamp only some frames, so a seek in them cannot tell where it landed.
        counted = (
            clock.is_untimed or form in ("mpeg", "mpegvideo") or form == "avi" and stream.codec_context.has_b_frames
        )
        can_skip = stream.codec_context.name == "h264" and form != "avi" and not first.interlaced_frame
        rate = float(stream.guessed_rate or 25)
        display = display_of(first, float(stream.sample_aspect_ratio or 1), source)
        container_start = container.start_time
    stamps = np.unique(clock.shown)
    if not counted and first.pts is not None and first.pts <= stamps[-1]:
        stamps = stamps[stamps >= first.pts]  # A cut stream starts with frames that cannot be decoded.
    # A player's clock starts with the earliest stream, which may be the sound.
    lead = 0 if container_start is None else round(float(stamps[0] * clock.unit) - container_start / av.time_base, 5)
    times = (stamps - stamps[0]) * clock.unit + max(lead, 0)
    times.flags.writeable = False
    length = clock.last_length * clock.unit or (times[-1] - times[-2] if len(times) > 1 else 1 / rate)
    info = VideoInfo(*display.size, times, float(times[-1] + length))
    keyframes = np.union1d([0], np.searchsorted(stamps, clock.keys))
    return _Timeline(info, display, None if counted else stamps, keyframes, can_skip, clock.joins)

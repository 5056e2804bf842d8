"""A video's frames come out when and as a player shows them."""

from fractions import Fraction

import av
import numpy as np
import pytest
from data_sets import attached
from media_files import frame_number, numbered_frames, write_video

from vl_lightning.data.media import clip_of, load_frames, probe_video
from vl_lightning.data.row import Video
from vl_lightning.errors import RowError


def numbers(video, indices):
    return [frame_number(frame) for frame in load_frames(video, indices)]


def with_earlier_sound(stream):
    sound = stream.container.add_stream("mp2" if stream.container.format.name == "mpegts" else "aac", rate=48000)
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 96000), np.int16), layout="mono")
    silence.sample_rate = 48000
    silence.pts = 0
    stream.container.mux([*sound.encode(silence), *sound.encode()])


@pytest.mark.parametrize("name", ["late.mp4", "late.mkv", "late.ts"])
def test_times_count_from_the_containers_start(name, tmp_path):
    times = 1.5 + np.arange(20) / 10
    path = write_video(tmp_path / name, numbered_frames(20), 10, times=times, prepare=with_earlier_sound)
    video = Video(str(path), start=2.05, end=2.55)
    info = probe_video(video)
    np.testing.assert_allclose(info.times, times, atol=0.03)
    assert numbers(video, clip_of(video, info).frames.tolist()) == [6, 7, 8, 9, 10]
    assert set(clip_of(Video(str(path), end=1), info).frames) == {0}


@pytest.mark.parametrize(("ending", "codec"), [("ts", None), ("ts", "mpeg2video"), ("mpg", "mpeg2video")])
@pytest.mark.parametrize("second_start", [0, 600])
def test_joined_files_keep_every_frame(ending, codec, second_start, tmp_path):
    frames = numbered_frames(120)
    options = [None, {"output_ts_offset": str(second_start)}, None]
    parts = [
        write_video(tmp_path / f"{n}.{ending}", frames[40 * n : 40 * n + 40], 25, codec=codec, muxer_options=options[n])
        for n in range(3)
    ]
    video = Video(b"".join(part.read_bytes() for part in parts))
    np.testing.assert_allclose(probe_video(video).times, np.arange(120) / 25, atol=1e-3)
    for wanted in (list(range(120)), [3, 39, 40, 77, 119], [100]):
        assert numbers(video, wanted) == wanted


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("flip", ["hflip", "vflip"])
def test_a_mirrored_video(turns, flip, tmp_path):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :16] = 255
    path = write_video(
        tmp_path / "a.mp4", [stored], 4, prepare=lambda stream: stream.set_display_rotation(90 * turns, **{flip: True})
    )
    [shown] = load_frames(Video(str(path)), [0])
    assert np.array_equal(shown > 127, np.flip(np.rot90(stored, turns), 1 if flip == "hflip" else 0) > 127)


@pytest.mark.parametrize(("rotation", "size"), [(0, (128, 32)), (90, (32, 128))])
def test_pixels_are_made_square(rotation, size, tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    video = Video(str(write_video(tmp_path / "a.mp4", numbered_frames(2), 4, rotation=rotation, prepare=widen)))
    info = probe_video(video)
    assert (info.width, info.height) == size == next(load_frames(video, [0])).shape[1::-1]


def test_a_tilt_that_we_cannot_apply_is_refused(tmp_path):
    with pytest.raises(RowError, match="tilted video"):
        probe_video(Video(str(write_video(tmp_path / "a.mp4", numbered_frames(2), 4, rotation=30))))


def write_flat_video(path, luma, chroma=(512, 512), **tags):
    """One 10-bit frame of one colour."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=1, width=32, height=32, pix_fmt="yuv444p10le")
        frame = av.VideoFrame(32, 32, "yuv444p10le")
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        for plane, value in zip(frame.planes, (luma, *chroma), strict=True):
            plane.update(np.full(plane.buffer_size // 2, value, "<u2").tobytes())
        container.mux([*stream.encode(frame), *stream.encode()])
    return Video(str(path))


# ITU-R BT.2408 puts an 18% grey card at 38% of either signal, and white at 58% of PQ's and 75% of HLG's.
@pytest.mark.parametrize(("curve", "white"), [(16, 0.58), (18, 0.75)])
def test_hdr_is_tone_mapped(curve, white, tmp_path):
    def shown(signal, chroma=(512, 512), curve=curve):
        tags = {"color_trc": curve, "color_primaries": 9, "colorspace": 9, "color_range": 1}
        video = write_flat_video(tmp_path / "a.mkv", round(64 + 876 * signal), chroma, **tags)
        return next(load_frames(video, [0], (16, 16)))[8, 8].astype(int)

    black, grey, paper, peak = (shown(signal)[1] for signal in (0, 0.38, white, 1))
    assert (black, grey, paper) == pytest.approx((0, 109, 226), abs=3) and peak > 245
    assert np.ptp(shown(0.4, (480, 560))) > 1.3 * np.ptp(shown(0.4, (480, 560), curve=1))


@pytest.mark.parametrize(("matrix", "luma", "chroma"), [(1, 250, (409, 960)), (5, 326, (361, 960))])
def test_the_files_own_colour_matrix_is_used(matrix, luma, chroma, tmp_path):
    video = write_flat_video(tmp_path / "red.mkv", luma, chroma, colorspace=matrix, color_range=1)
    assert next(load_frames(video, [0]))[8, 8].tolist() == pytest.approx([255, 0, 0], abs=3)


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_a_held_frame_is_shown_for_as_long_as_it_is_held(family, models, tmp_path):
    times = np.array([0, *(10 + np.arange(20) / 10)])
    path = str(write_video(tmp_path / "screen.mp4", numbered_frames(21), 10, times=times))
    planner = attached(models(family), "synthetic").encoder.planner
    inside = planner.plan(Video(path, start=3, end=6))
    assert set(map(frame_number, inside.pictures())) == {0} and 3 <= min(inside.times) <= max(inside.times) <= 6
    assert len(inside.load()) == np.prod(inside.grid)
    shown = [frame_number(frame) for frame in planner.plan(Video(path, frames=12)).pictures()]
    assert shown[:10] == [0] * 10 and shown[-1] > 10
    assert set(map(frame_number, planner.plan(Video(path, start=10.12, end=10.18)).pictures())) == {2}
    with pytest.raises(RowError, match="empty video clip"):
        planner.plan(Video(path, start=13))

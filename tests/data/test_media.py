import gc
import os
import struct

import av
import numpy as np
import PIL.Image
import psutil
import pytest
from media_files import (
    frame_number,
    image_bytes,
    noise,
    numbered_frames,
    png_chunk,
    write_audio,
    write_image,
    write_video,
)

from vl_lightning.data import limits
from vl_lightning.data.media import load_frames, load_image, probe_image, probe_video, video_decoding
from vl_lightning.data.row import Image, Video
from vl_lightning.errors import RowError


def refusal(read, media):
    with pytest.raises(RowError) as caught:
        read(media)
    if isinstance(media.source, str):
        assert media.source in str(caught.value)
    return caught.value.kind


def numbers(video, indices):
    return [frame_number(frame) for frame in load_frames(video, indices)]


def exif(orientation):
    tags = PIL.Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize(
    ("format", "mode", "colour", "expected"),
    [
        *[(name, "RGB", (200, 30, 90), (200, 30, 90)) for name in ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF")],
        *[(name, "RGB", (1, 2, 3), (1, 2, 3)) for name in ("PPM", "JPEG2000")],
        ("JPEG", "CMYK", (255, 0, 0, 0), (0, 255, 255)),
        ("JPEG", "L", 77, (77, 77, 77)),
        ("PNG", "1", 1, (255, 255, 255)),
        ("PNG", "RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("PNG", "RGBA", (255, 0, 0, 128), (255, 127, 127)),
        ("PNG", "LA", (0, 0), (255, 255, 255)),
        ("PNG", "I;16", 100 * 257, (100, 100, 100)),
        ("TIFF", "I;16B", 100 * 257, (100, 100, 100)),
        ("TIFF", "I", 100 * 257, (100, 100, 100)),
        ("TIFF", "F", 0.2, (51, 51, 51)),
    ],
)
def test_formats_and_modes_are_read_whatever_the_name(tmp_path, format, mode, colour, expected):
    path = tmp_path / "picture.png"
    path.write_bytes(image_bytes(PIL.Image.new(mode, (20, 10), colour), format))
    pixels = load_image(Image(str(path)))
    assert probe_image(Image(str(path))) == (20, 10)
    assert (pixels.shape, pixels.dtype) == ((10, 20, 3), np.uint8)
    assert np.abs(pixels.astype(int) - expected).max() <= (3 if format in ("JPEG", "WEBP") else 0)


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_palette_transparency_is_white(format):
    picture = PIL.Image.new("P", (2, 1))
    picture.putpalette([0, 0, 0, 10, 20, 30])
    picture.putpixel((1, 0), 1)
    assert load_image(Image(image_bytes(picture, format, transparency=0))).tolist() == [[[255] * 3, [10, 20, 30]]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_turned_upright(format, orientation):
    stored = load_image(Image(image_bytes(noise(), format)))
    mirrored = {1: stored, 2: stored[:, ::-1], 3: stored[::-1, ::-1], 4: stored[::-1]}
    expected = mirrored.get(orientation)
    if expected is None:
        expected = mirrored[{5: 1, 6: 4, 7: 3, 8: 2}[orientation]].swapaxes(0, 1)
    image = Image(image_bytes(noise(), format, exif=exif(orientation)))
    assert probe_image(image) == expected.shape[1::-1]
    np.testing.assert_array_equal(load_image(image), expected)


def test_exif_after_a_pngs_pixels():
    plain = image_bytes(noise())
    image = Image(plain[:-12] + png_chunk(b"eXIf", exif(8).tobytes()[6:]) + plain[-12:])
    assert probe_image(image) == (24, 32)
    np.testing.assert_array_equal(load_image(image), np.rot90(noise()))


@pytest.mark.parametrize("size", [(1, 1), (2048, 9)])
def test_extreme_shapes(size):
    image = Image(image_bytes(noise(*size)))
    assert probe_image(image) == size
    np.testing.assert_array_equal(load_image(image), noise(*size))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF"])
def test_the_probe_finds_a_truncated_image(format):
    whole = image_bytes(noise(64, 64), format)
    assert refusal(probe_image, Image(whole[: len(whole) * 3 // 4])) in ("truncated file", "unreadable image")


def test_bytes_after_a_jpegs_end_are_harmless():
    assert probe_image(Image(image_bytes(noise(), "JPEG") + b"a camera's trailer")) == (32, 24)


@pytest.mark.parametrize(("media", "probe"), [(Image, probe_image), (Video, probe_video)])
def test_bad_files_are_named(tmp_path, media, probe):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("<html>Not found</html>")
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    write_audio(tmp_path / "sound")
    os.mkfifo(tmp_path / "pipe")
    kinds = [
        refusal(probe, media(str(tmp_path / name))) for name in ("no", "empty", "text", "pointer", "sound", "pipe")
    ]
    unreadable = f"unreadable {media.__name__.lower()}"
    assert kinds == ["missing file", "empty file", unreadable, "Git LFS pointer", "audio file", "not a file"]


@pytest.mark.parametrize("side", [12_500, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    small = image_bytes(noise())
    huge = Image(small[:8] + png_chunk(b"IHDR", struct.pack(">II", side, side) + small[24:29]) + small[33:])
    assert refusal(probe_image, huge) == refusal(load_image, huge) == "too many pixels"


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *[(f"clip.{ending}", None) for ending in ("mp4", "mkv", "webm", "avi", "ts")],
        ("h264.avi", "libx264"),
        ("clip.mpg", "mpeg2video"),
        ("clip.flv", "flv"),
        ("clip.wmv", "wmv2"),
        ("clip.ogv", "libvpx"),
        ("é: 100%d.mp4", None),
    ],
)
def test_frames_and_times(tmp_path, name, codec):
    path = write_video(tmp_path / name, numbered_frames(100), 25, codec=codec)
    wanted = [0, 0, 3, 47, 48, 48, 71, 99]
    for video in (Video(str(path)), Video(path.read_bytes())):
        info = probe_video(video)
        assert (info.width, info.height, info.duration) == (96, 32, pytest.approx(4))
        np.testing.assert_allclose(info.times, np.arange(100) / 25, atol=1e-3)
        assert numbers(video, wanted) == wanted
        assert numbers(video, [95]) == [95]


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.webm"])
def test_variable_rate(tmp_path, name):
    times = np.cumsum(np.random.default_rng(0).integers(40, 900, 40)) / 1000
    video = Video(str(write_video(tmp_path / name, numbered_frames(40), 25, times=times)))
    np.testing.assert_allclose(probe_video(video).times, times - times[0], atol=1e-3)
    assert numbers(video, [1, 26, 39]) == [1, 26, 39]


@pytest.mark.parametrize("claimed", [3, 500])
def test_a_wrong_frame_count_in_the_header(tmp_path, claimed):
    path = write_video(tmp_path / "clip.avi", numbered_frames(30), 10)
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.index(b"avih") + 24, claimed)
    struct.pack_into("<I", content, content.index(b"strh") + 40, claimed)
    path.write_bytes(content)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == claimed
    assert probe_video(Video(str(path))).duration == pytest.approx(3)
    assert numbers(Video(str(path)), [0, 29]) == [0, 29]


@pytest.mark.parametrize("name", ["clip.mp4", "clip.webm", "clip.avi"])
def test_one_frame(tmp_path, name):
    video = Video(str(write_video(tmp_path / name, numbered_frames(6)[5:], 4)))
    assert (probe_video(video).times.tolist(), probe_video(video).duration) == ([0], 0.25)
    assert numbers(video, [0, 0]) == [5, 5]


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_rotation_flag(tmp_path, turns):
    stored = [np.rot90(frame, -turns).copy() for frame in numbered_frames(8)]
    video = Video(str(write_video(tmp_path / "phone.mp4", stored, 4, rotation=90 * turns)))
    assert (probe_video(video).width, probe_video(video).height) == (96, 32)
    assert numbers(video, [1, 6]) == [1, 6]


def test_a_clip_cut_between_keyframes_starts_at_its_first_shown_frame(tmp_path):
    whole, cut = write_video(tmp_path / "whole.mp4", numbered_frames(50), 10), tmp_path / "cut.mp4"
    with av.open(str(whole)) as source, av.open(str(cut), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                shift = int(0.5 / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                target.mux(packet)
    assert len(probe_video(Video(str(cut))).times) == 45
    assert numbers(Video(str(cut)), [0, 30, 44]) == [5, 35, 49]


@pytest.mark.parametrize("name", ["clip.mp4", "streamable.mp4", "clip.mkv", "clip.webm", "clip.avi"])
def test_a_truncated_video(tmp_path, name):
    options = {"movflags": "faststart"} if name == "streamable.mp4" else None
    path = write_video(tmp_path / name, [noise(seed=seed) for seed in range(30)], 10, muxer_options=options)
    assert len(probe_video(Video(str(path))).times) == 30
    os.truncate(path, path.stat().st_size * 3 // 4)
    assert refusal(probe_video, Video(str(path))) == "truncated file"


def test_playlists_are_not_followed(tmp_path):
    write_video(tmp_path / "part.ts", numbered_frames(30), 10)
    (tmp_path / "list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\npart.ts\n#EXT-X-ENDLIST\n")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile part.ts\n")
    for name in ("list.m3u8", "list.mp4"):
        with av.open(str(tmp_path / name)) as unguarded:
            assert unguarded.streams.video
        assert refusal(probe_video, Video(str(tmp_path / name))) == "unreadable video"


def test_frame_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VIDEO_FRAMES", 9)
    path = write_video(tmp_path / "clip.mp4", numbered_frames(10), 10)
    assert refusal(probe_video, Video(str(path))) == "too many frames"
    assert refusal(probe_video, Video((Image(b"x"),) * (limits.MAX_LISTED_FRAMES + 1))) == "too many frames"


def test_a_list_of_frames(tmp_path):
    frames = tuple(Image(str(write_image(tmp_path / f"{n}.png", 32 + 8 * (n == 2), seed=n))) for n in range(3))
    assert probe_video(Video(frames)).times.tolist() == [0, 0.5, 1]
    assert probe_video(Video(frames, fps=10)).duration == pytest.approx(0.3)
    second, third = load_frames(Video(frames), [1, 2])
    np.testing.assert_array_equal(second, noise(seed=1))
    assert third.shape == (24, 32, 3)
    assert refusal(probe_video, Video((*frames, Image(str(tmp_path / "no.png"))))) == "missing file"


def test_far_frames_are_reached_by_seeking(tmp_path, monkeypatch):
    video = Video(str(write_video(tmp_path / "ten minutes.mp4", numbered_frames(1200), 2)))
    wanted, decoded = list(range(100, 1200, 150)), []
    assert probe_video(video).duration == 600
    monkeypatch.setattr(video_decoding, "next", lambda *args: decoded.append(1) or next(*args), raising=False)
    assert numbers(video, wanted) == wanted
    assert len(wanted) <= len(decoded) <= 12 * len(wanted)


def test_memory_and_open_files_stay_flat(tmp_path):
    video, process = Video(str(write_video(tmp_path / "clip.mp4", numbered_frames(30), 10))), psutil.Process()
    gc.disable()  # Files and frames must go without the collector's help.
    try:
        for load in range(1050):
            if load == 50:
                files, memory = process.num_fds(), process.memory_info().rss
            assert frame_number(next(load_frames(video, [load % 30, 29]))) == load % 30
        assert process.num_fds() == files
        assert process.memory_info().rss - memory < 10e6
    finally:
        gc.enable()


@pytest.mark.parametrize("indices", [[0, 7, 8, 30, 59], list(range(1, 60, 15)), [58, 58, 59]])
def test_frames_that_nothing_needs_are_skipped_and_the_others_are_the_same(indices, tmp_path, monkeypatch):
    scene = noise(160, 32)
    path = write_video(tmp_path / "pan.mp4", [scene[:, n : n + 96].copy() for n in range(60)], 30, keyframe_every=60)
    with av.open(path) as container:
        every = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    decoded, frames = [], video_decoding._frames
    monkeypatch.setattr(
        video_decoding, "_frames", lambda *given: (decoded.append(1) or frame for frame in frames(*given))
    )
    assert np.array_equal(list(load_frames(Video(str(path)), indices)), [every[index] for index in indices])
    assert len(decoded) < 0.9 * max(indices)

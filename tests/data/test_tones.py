"""An image's values come out as a viewer shows them."""

import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from media_files import deep_png, image_bytes, noise, png_chunk, tiff_bytes
from PIL import ImageCms, PngImagePlugin

from vl_lightning.data.media import image_files, load_image, probe_image
from vl_lightning.data.row import Image
from vl_lightning.errors import RowError

RAMP = np.linspace(0, 1, 64).reshape(4, 16)
EACH_TIFF = pytest.mark.parametrize("form", [{"order": order, "deflate": d} for order in "<>" for d in (False, True)])


def assert_shown(content, shares):
    expected = 255 * (shares if shares.ndim == 3 else shares[..., None])
    assert np.abs(load_image(Image(content)) - expected).max() <= 1


@pytest.mark.parametrize("depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_16_bit_png_is_scaled_by_the_depth_that_its_values_use(depth, channels):
    shares = 0.9 * (np.dstack([RAMP, 1 - RAMP, RAMP / 2]) if channels > 2 else RAMP[..., None])
    opaque = [np.full(RAMP.shape, 65535)] if channels in (2, 4) else []
    assert_shown(deep_png(np.dstack([np.rint(shares * (2**depth - 1)), *opaque])), shares)


def test_a_dark_picture_stays_dark_where_its_file_tells_the_depth():
    dark = RAMP / 5
    assert_shown(deep_png(np.rint(dark * 4095)[..., None], png_chunk(b"sBIT", b"\x0c")), dark)
    assert_shown(deep_png(257 * np.rint(dark * 255)[..., None]), dark)
    assert_shown(tiff_bytes((np.rint(dark * 4095).astype("u2"), {281: 4095})), dark)
    assert_shown(b"P5 16 4 4095\n" + np.rint(dark * 4095).astype(">u2").tobytes(), dark)
    assert_shown(deep_png(16 * np.rint(RAMP * 4095)[..., None], png_chunk(b"sBIT", b"\x0c")), RAMP)


@EACH_TIFF
@pytest.mark.parametrize(
    ("dtype", "least", "most"), [("i1", -100, 89), ("i2", -1024, 3071), ("i4", -1000, 400), ("f4", -1000, 400)]
)
def test_signed_values_span_black_to_white(dtype, least, most, form):
    assert_shown(tiff_bytes((np.rint(least + RAMP * (most - least)).astype(dtype), {}), **form), RAMP)


def test_the_padding_around_a_ct_slice_takes_none_of_its_contrast():
    values = np.rint(RAMP * 2000 - 1000).astype("i2")
    assert_shown(tiff_bytes((np.pad(values, 1, constant_values=-32768), {})), np.pad(RAMP, 1))


@EACH_TIFF
@pytest.mark.parametrize(("dtype", "most"), [("u1", 255), ("u2", 65535), ("u2", 4095), ("f4", 1)])
def test_min_is_white(dtype, most, form):
    assert_shown(tiff_bytes(((RAMP * most).astype(dtype), {262: 0}), **form), 1 - RAMP)


@EACH_TIFF
def test_12_bit_colour_in_a_tiff(form):
    shares = np.dstack([RAMP, 1 - RAMP, RAMP / 2])
    assert_shown(tiff_bytes((np.rint(shares * 4095).astype("u2"), {}), **form), shares)


def test_unsigned_32_bits():
    assert_shown(tiff_bytes(((RAMP * (2**32 - 1)).astype("u4"), {})), RAMP)


@pytest.mark.parametrize(("kind", "head"), [(b"zTXt", b"a\0\0"), (b"iTXt", b"a\0\1\0\0\0"), (b"iCCP", b"a\0\0")])
def test_large_metadata_in_a_png_is_no_damage(kind, head, monkeypatch):
    plain = image_bytes(noise())
    image = Image(plain[:33] + png_chunk(kind, head + zlib.compress(b"x" * 3_000_000)) + plain[33:])
    assert probe_image(image) == (32, 24) and np.array_equal(load_image(image), noise())
    assert PngImagePlugin.MAX_TEXT_CHUNK < 3_000_000
    monkeypatch.setattr(image_files, "_WIDER_SETTINGS", [])
    with pytest.raises(RowError, match="too much metadata"):
        probe_image(image)


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"gXYZ", b"rXYZ").replace(b"temp", b"gXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sGRB".encode("utf-16-be"))
    assert_shown(image_bytes(noise(), icc_profile=swapped), noise()[..., [1, 0, 2]] / 255)
    assert np.array_equal(load_image(Image(image_bytes(noise(), icc_profile=srgb))), noise())


def test_a_fax_gets_square_pixels():
    fax = Image(image_bytes(PIL.Image.new("1", (40, 20)), "TIFF", dpi=(200, 100), compression="group3"))
    assert probe_image(fax) == (40, 40) and load_image(fax).shape == (40, 40, 3)


def test_an_image_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.webp").open("wb") as file:
        file.write(b"RIFF" + struct.pack("<I", 100) + b"WEBPVP8 ")
        file.truncate(image_files.MAX_IMAGE_BYTES + 1)
    with pytest.raises(RowError, match="image file too large"):
        probe_image(Image(str(tmp_path / "a.webp")))

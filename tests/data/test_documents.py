"""A PDF or a TIFF under an image key is an image for each page."""

import numpy as np
import PIL.Image
import pytest
from chats import write_rows
from data_sets import attached, losses
from media_files import image_bytes, noise, pdf_bytes, tiff_bytes
from runs import fit

import vl_lightning
from vl_lightning.data.media import documents, load_image, pages, probe_image, with_pages
from vl_lightning.data.row import Box, Image, Turn
from vl_lightning.errors import RowError

GREYS = (40, 80, 120)
PDF = pdf_bytes(*((f"{grey / 255:.4f} g 0 0 100 50 re f", "") for grey in GREYS))
TIFF = tiff_bytes(*((np.full((100, 200), grey, np.uint8), {}) for grey in GREYS))
EACH_FORM = pytest.mark.parametrize("content", [PDF, TIFF], ids=["PDF", "TIFF"])


def parts_of(*parts, **record):
    return with_pages((Turn("user", parts),), record)[0].parts


def greys(content, **record):
    return [int(load_image(page)[0, 0, 0]) for page in parts_of(Image(content), **record)]


def refusal(*parts, **record):
    with pytest.raises(RowError) as caught:
        parts_of(*parts, **record)
    return caught.value.kind


@EACH_FORM
def test_pages_are_picked(content):
    spellings = {
        (1, 2, 3): [None, "", "All", "1-", "1 - 3"],
        (1, 3): [[1, 3], "1,3", "1; 3", "[1, 3]", [1.0, 3.0], ["1", "3"]],
        (2, 3): ["2-3", "2\N{EN DASH}3", ["2-3"]],
        (3, 1): ["3 1"],
        (2,): [2, "2", 2.0],
    }
    for numbers, given in spellings.items():
        assert [greys(content, pages=one) for one in given] == [[GREYS[n - 1] for n in numbers]] * len(given)
    assert {refusal(Image(content), pages=one) for one in ([4], 0, "2-9", "4-")} == {"no such page"}
    assert {refusal(Image(content), pages=one) for one in ([], -1, "3-2", "ii", 1.5, True, [1, None])} == {"bad pages"}
    assert refusal(Image(content), Image(content), pages=1) == "pages of several documents"


@EACH_FORM
def test_limits_and_damage(content, monkeypatch):
    assert refusal(Image(content[:-20])) == refusal(Image(content[: len(content) // 3])) == "truncated file"
    with pytest.raises(RowError, match="several pages"):
        probe_image(Image(content))
    monkeypatch.setattr(documents, "MAX_PAGES_IN_A_ROW", 2)
    assert refusal(Image(content)) == "too many pages" and greys(content, pages="2-3") == [80, 120]
    monkeypatch.setattr(pages, "MAX_PAGES_IN_A_FILE", 2)
    assert refusal(Image(content + b"\n"), pages=1) == "too many pages"


def test_a_locked_or_broken_pdf():
    lock = f"<</Filter/Standard/V 1/R 2/P -4/O<{'1' * 64}>/U<{'2' * 64}>>>"
    assert refusal(Image(pdf_bytes(("", ""), objects=[lock], trailer="/Encrypt 3 0 R/ID[<01><01>]"))) == "locked PDF"
    assert refusal(Image(b"%PDF-1.7\nnothing\n%%EOF")) == "unreadable PDF"


def test_a_pdf_page_is_upright_on_white_and_sharp_at_any_size():
    [page] = parts_of(Image(pdf_bytes(("1 0 0 rg 0 25 50 25 re f", "/Rotate 90"))))
    assert probe_image(page) == (100, 200)
    expected = np.full((1000, 640, 3), 255)
    expected[:500, 320:, 1:] = 0
    assert np.array_equal(load_image(page, (640, 1000)), expected)


def test_a_form_shows_what_was_filled_in():
    field = "<</Subtype/Widget/FT/Tx/T(name)/V(WWW)/DA(/Helv 30 Tf 0 g)/F 4/Rect[0 0 100 50]>>"
    form = pdf_bytes(
        ("", "/Annots[3 0 R]"), objects=[field], catalog="/AcroForm<</Fields[3 0 R]/NeedAppearances true>>"
    )
    pixels = load_image(*parts_of(Image(form)))
    assert 0.05 < (pixels < 128).mean() < 0.5 and np.median(pixels) == 255 and not np.ptp(pixels, axis=2).any()


def test_thumbnails_and_animation_frames_are_no_pages():
    small = np.zeros((4, 4), np.uint8)
    large = np.full((6, 8), 9, np.uint8)
    content = tiff_bytes((small, {254: 1}), (large, {}), (small, {254: 1}), (large + 1, {254: 2, 274: 6}))
    assert greys(content) == [9, 10]
    assert [probe_image(page) for page in parts_of(Image(content))] == [(8, 6), (6, 8)]
    assert [load_image(page).shape for page in parts_of(Image(content))] == [(6, 8, 3), (8, 6, 3)]
    animation = Image(image_bytes(noise(), "GIF", save_all=True, append_images=[PIL.Image.fromarray(noise(seed=1))]))
    assert parts_of(animation) == (animation,)


def test_a_box_stays_on_its_picture():
    photo = Image(image_bytes(noise()))
    *images, box = parts_of(Image(PDF), photo, Box((1, 1, 2, 2), image=1))
    assert images[box.image] is photo
    assert refusal(Image(TIFF), Box((1, 1, 2, 2))) == "box on several pages"
    assert refusal(Image(PDF), Box((1, 1, 2, 2)), pages=2) == "box in pixels on a PDF"
    assert parts_of(Image(PDF), Box((0, 0, 1, 1), relative=True), pages=2)[1].image == 0


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_each_page_is_planned_unrendered_and_rendered_at_the_models_size(family, models, tmp_path, monkeypatch):
    (tmp_path / "report.pdf").write_bytes(PDF)
    row = {"image": "report.pdf", "question": "<image>Total?", "answer": "6"}
    path = write_rows(
        tmp_path / "rows.jsonl", [row, row | {"pages": [1, 3]}, row | {"pages": "2-3"}, row | {"pages": [4]}]
    )
    data = attached(models(family), path)
    with monkeypatch.context() as patch:
        patch.delattr("vl_lightning.data.media.pdf.render")
        rows = data.dataset("train")
    assert rows.problems[3].kind == "no such page" and not any(rows.unused.values())
    assert [[item.page for item in rows.sample(n).media] for n in range(3)] == [[1, 2, 3], [1, 3], [2, 3]]
    assert len(set(rows.columns["media_content"])) == 3 and len(rows.keys()) == 1
    media = rows.sample(0).media
    assert [item.load().unique().tolist() for item in media] == [[grey] for grey in GREYS]
    assert len({item.key for item in media}) == 3 and len(media[0].load()) == np.prod(media[0].grid)
    [picture] = media[0].pictures()
    tiles = media[0].grid[0]
    assert picture.size == media[0].load().numel() * (
        1 / 2 if family == "qwen3_vl" else max(tiles - 1, 1) / tiles  # a frame is doubled; a tile shows the whole
    )


@pytest.mark.slow
def test_a_tiff_trains_and_is_asked_about_as_its_pages_are(models, tmp_path):
    pictures = [noise(seed=seed) for seed in range(2)]
    (tmp_path / "scan.tif").write_bytes(tiff_bytes(*((picture, {}) for picture in pictures)))
    given = {"document": str(tmp_path / "scan.tif"), "pictures": list(map(image_bytes, pictures))}
    for name, images in given.items():
        fit(models(), [{"images": images, "question": "?", "answer": "A"}], tmp_path / name)
    assert losses(tmp_path / "document") == losses(tmp_path / "pictures")
    assistant = vl_lightning.load(models(), device="cpu")
    answers = [assistant.ask("?", images, max_new_tokens=8) for images in given.values()]
    assert answers[0] == answers[1]

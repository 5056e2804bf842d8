"""Input past a stated limit is refused before any costly work."""

import multiprocessing
import resource

import psutil
import pytest
from data_sets import attached
from media_files import write_image
from test_layouts import TEXT, chat

from vl_lightning import RowError, Source
from vl_lightning.data import limits
from vl_lightning.data.layouts import RowReader

SPARE_BYTES = 400 << 20
SPARE_SECONDS = 20


def image(**settings):
    return chat([{"type": "image", "image": "a.png"} | settings, TEXT], "A")


def oversized():
    long = "word " * 4_000_000
    yield {"question": "Q", "answer": long}, "text too long"
    yield chat(*[long[:30_000]] * 1000), "text too long"
    yield {"question": "Q", "options": [long, "x"], "answer": 1}, "text too long"
    yield chat("Q", "A", tools=[{"name": "zoom", "description": long}]), "text too long"
    yield chat(*["x"] * (limits.MAX_TURNS + 2)), "too many turns"
    yield {"question": "Q", "answer": "A", "history": [["Q", "A"]] * limits.MAX_TURNS}, "too many turns"
    yield chat("Q", "A", images=["a.png"] * (limits.MAX_MEDIA + 1)), "too many images"
    yield {"image": "a.png", "detections": [[1, 2, 3, 4]] * (limits.MAX_BOXES + 1)}, "too many boxes"
    yield chat("Q", "A", images=[{"image": "a.png", "min_pixels": 6e7}] * 2000), "too many media tokens"
    yield image(resized_width=1e6, resized_height=1e6), "size too large: resized_width"
    yield image(resized_width=6e4, resized_height=6e4), "size too large: resized_width x resized_height"
    yield image(min_pixels=1e20), "size too large: min_pixels"


def refuse_all(encoder, folder):
    """An allocation past the cap, or a long computation, ends this process with another code than 0."""
    cap = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CPU, (SPARE_SECONDS, SPARE_SECONDS))
    for predicting in (False, True):
        reader = RowReader(Source("rows"), folder, predicting=predicting)
        for record, message in oversized():
            with pytest.raises(RowError, match=message):
                encoder.encode(reader(record), predicting)


@pytest.mark.slow
def test_oversized_rows_are_refused_under_a_cap_on_memory(models, tmp_path):
    write_image(tmp_path / "a.png")
    encoder = attached(models(), [chat("Q", "A")]).encoder
    process = multiprocessing.get_context("fork").Process(target=refuse_all, args=(encoder, tmp_path))
    process.start()
    process.join()
    assert process.exitcode == 0

"""A cached index is never used for rows that have come to mean something else."""

import numpy as np
import PIL.Image
import pytest
from chats import chat, write_rows
from data_sets import attached, dataset
from media_files import noise, write_image
from runs import fit

from vl_lightning import Checkpointer, UserError
from vl_lightning.heads import Regression


def test_reordered_heads_keep_their_own_divisors(models, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [chat("Q", "A", x=1), *[chat("Q", "A", y=1)] * 7])
    for names, counts in [("xy", [1, 7]), ("yx", [7, 1])]:
        data = attached(models(), path, {"heads": {name: Regression(name) for name in names}})
        assert next(iter(data.sampler())).step.targets == counts


def test_a_file_that_appears_earlier_on_the_search_path_is_taken(models, tmp_path):
    write_image(tmp_path / "a.png", 64, 64)
    (tmp_path / "first").mkdir()
    source = {
        "path": write_rows(tmp_path / "r.jsonl", [chat("Q", "A", image="a.png")]),
        "media_root": tmp_path / "first",
    }
    before = dataset(models(), source).columns["patches"][0]
    write_image(tmp_path / "first/a.png", 128, 128)
    assert dataset(models(), source).columns["patches"][0] == 4 * before


@pytest.mark.parametrize("side", [64, 400])
def test_resuming_notices_other_pixels_in_a_file_of_the_same_size(side, models, tmp_path):
    PIL.Image.fromarray(noise(side, side)).save(tmp_path / "a.bmp")
    path = write_rows(tmp_path / "rows.jsonl", [chat("Q", "A", image="a.bmp")])
    fit(models(), path, tmp_path / "run", callbacks=[Checkpointer()])
    PIL.Image.fromarray(np.flipud(noise(side, side))).save(tmp_path / "a.bmp")
    with pytest.raises(UserError, match=r"the training media \(data.train\) changed"):
        fit(models(), path, tmp_path / "run", ckpt_path=Checkpointer.newest(tmp_path / "run"), max_steps=2)

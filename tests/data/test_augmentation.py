"""data.transform, and the sheet that shows its pictures."""

import json
import random

import numpy as np
import pytest
import torch
from chats import chat, write_rows
from commands import run_cli
from data_sets import attached, dataset, losses
from lightning import Callback
from media_files import noise, write_image
from PIL import Image, ImageDraw
from runs import fit, weights
from torchvision.transforms import v2

from vl_lightning import Checkpointer, UserError

CROP = v2.Compose([v2.RandomCrop(20), v2.ColorJitter(0.5)])


class Pixels(Callback):
    def __init__(self):
        self.train, self.val = [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.train.append(batch.pack.pixels)

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        self.val.append(batch.pack.pixels)


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_training_pictures_change_with_the_epoch_and_are_still_shared(family, models, mixed, tmp_path, capsys):
    rows, seen = [mixed[1][0], mixed[1][2]], Pixels()
    data = {"val": rows, "transform": CROP, "feature_cache": True}
    module = fit(models(family), rows, tmp_path, data=data, max_steps=2, callbacks=[seen])
    plain = module.data.dataset("train").sample(0).media[0].load()
    assert [pixels.shape for pixels in seen.train] == [plain.shape] * 2
    assert not seen.train[0].equal(seen.train[1]) and not seen.train[0].equal(plain) and seen.val[0].equal(plain)
    assert "features are not cached" in capsys.readouterr().out


def test_all_frames_get_one_draw_from_any_generator(models, tmp_path):
    def fill(picture):
        return Image.new("RGB", (9, 9), (random.randrange(256), np.random.randint(256), int(torch.randint(256, ()))))

    frames = [Image.fromarray(noise(32, 32, seed)) for seed in range(4)]
    data = attached(models(), [chat("<video>", "A", videos=[frames])], transform=fill)
    media, state = data.dataset("train").sample(0).media[0], torch.get_rng_state()
    draws = [
        data.transform.load(seed, media, epoch).view(-1, 3, 2 * 16 * 16) for seed, epoch in [(0, 0), (0, 1), (1, 0)]
    ]
    assert all((pixels == pixels[:1, :, :1]).all() for pixels in draws) and state.equal(torch.get_rng_state())
    assert len({tuple(pixels[0, :, 0].tolist()) for pixels in draws}) == 3


@pytest.mark.slow
def test_resuming_is_exact_with_any_workers(models, mixed, tmp_path):
    def run(name, steps, workers, transform=CROP, **options):
        data = {"global_batch_size": 4, "transform": transform, "num_workers": workers}
        fit(models(), mixed[0], tmp_path / name, data=data, max_steps=steps, callbacks=[Checkpointer()], **options)

    run("whole", 4, 0)
    run("halves", 3, 1)
    run("halves", 4, 1, ckpt_path=Checkpointer.newest(tmp_path / "halves"))
    run("plain", 1, 0, None)
    torch.testing.assert_close(
        weights(tmp_path / "halves/adapter"), weights(tmp_path / "whole/adapter"), rtol=0, atol=0
    )
    assert losses(tmp_path / "plain")[0] != losses(tmp_path / "whole")[0]


def test_rows_with_boxes_take_only_transforms_that_move_nothing(models, tmp_path):
    image = str(write_image(tmp_path / "a.png", 64, 64))
    rows = [
        chat("Q", "<bbox>", image=image, objects={"bbox": [[1, 2, 9, 9]]}),
        chat("Q", "[10, 10, 90, 90]", image=image),
    ]
    path = write_rows(tmp_path / "rows.jsonl", [*rows, chat("Q", "A", image=image)])
    for transform, bad in [("ColorJitter", []), (v2.RandomApply([CROP]), [0, 1]), (lambda picture: picture, [0, 1])]:
        assert list(dataset(models(), path, transform=transform).problems) == bad


def test_a_transform_that_gives_no_picture_is_named(models, mixed, tmp_path):
    normalize = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.5] * 3)]
    with pytest.raises(UserError, match="Leave normalising to the model"):
        fit(models(), mixed[0], tmp_path, data={"transform": normalize})
    with pytest.raises(UserError, match="data.transform needs pictures"):
        fit(models(), "synthetic", tmp_path, data={"transform": CROP})


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm"])
def test_the_sheet_shows_the_transformed_picture_with_its_box(family, models, tmp_path):
    picture = Image.new("RGB", (200, 200), "black")
    ImageDraw.Draw(picture).rectangle((100, 20, 180, 100), "red")
    picture.save(tmp_path / "a.png")
    path = write_rows(
        tmp_path / "r.jsonl", [chat("Q", "<bbox>", image="a.png", objects={"bbox": [[100, 20, 180, 100]]})]
    )
    invert = json.dumps([{"class_path": "torchvision.transforms.v2.RandomInvert", "init_args": {"p": 1.0}}])
    flags = ["--data.train", path, "--data.transform", invert, "--sheet", tmp_path / "sheet.png"]
    result = run_cli("check", "--model.name_or_path", models(family), *flags)
    assert result.code == 0, result.err
    sheet = np.asarray(Image.open(tmp_path / "sheet.png")).astype(int)
    square, box = (np.argwhere(np.abs(sheet - colour).sum(2) < 60) for colour in [(0, 255, 255), (255, 0, 255)])
    assert np.abs(np.r_[square.min(0) - box.min(0), square.max(0) - box.max(0)]).max() < 10

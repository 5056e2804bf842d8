"""Pixel limits that the kit picks where media would make rows too long."""

import pytest
from chats import chat, write_rows
from media_files import noise, write_image, write_video
from runs import fit, history, trainer

from vl_lightning import UserError, VLDataModule, VLModule, load
from vl_lightning.data.encoding import SHRUNK


@pytest.fixture
def large(tmp_path):
    write_image(tmp_path / "large.png", 256, 256)
    write_video(tmp_path / "long.mp4", [noise(128, 128, seed) for seed in range(24)], 2)
    rows = [chat("<image>?", "a", images=["large.png"]), chat("<video>?", "b", videos=["long.mp4"])]
    return write_rows(tmp_path / "rows.jsonl", rows)


def tokens(module, split="train"):
    dataset = module.data.dataset(split)
    return [len(dataset.sample(number).input_ids) for number in range(len(dataset))]


def test_limits_are_picked_named_and_saved_with_the_adapter(models, large, tmp_path, capsys):
    roomy = fit(models(), large, tmp_path / "roomy")
    assert min(tokens(roomy)) > 80 and "this uses" not in capsys.readouterr().out

    tight = fit(models(), large, tmp_path / "tight", data={"max_length": 80, "val": large}, val_check_interval=1)
    assert len(tokens(tight)) == 2 and max(tokens(tight)) <= 80
    assert "data.max_pixels 32768 and data.video_max_pixels" in capsys.readouterr().out

    [scores] = trainer(tmp_path).validate(VLModule(tmp_path / "tight/adapter"), VLDataModule(val=large, num_workers=0))
    assert scores["val/loss"] == pytest.approx(history(tmp_path / "tight")[-1]["val/loss"], rel=1e-5)


def test_a_limit_of_the_users_stays_and_the_row_is_refused(models, large, tmp_path):
    with pytest.raises(UserError, match=r"rows\.jsonl:1"):
        fit(models(), large, tmp_path / "run", data={"max_length": 80, "max_pixels": 256 * 256})


def fitted(base, rows, folder, **options):
    data = VLDataModule(write_rows(folder / "rows.jsonl", rows), max_length=120, on_error="skip", **options)
    data.serve(VLModule(base).data_needs(is_fit=True))
    data.fit_media(["train"])
    dataset = data.dataset("train")
    grids = {int(row): dataset.sample(number).media[0].grid for number, row in enumerate(dataset.input_rows)}
    return grids, data


def test_a_long_answer_shrinks_no_image(models, tmp_path):
    write_image(tmp_path / "a.png", 256, 256)
    rows = [chat("<image>?", answer, images=["a.png"]) for answer in ("a", "b" * 80)]
    grids, data = fitted(models(), rows, tmp_path)
    assert (grids, data.dataset("train").problems[1].kind) == ({0: (1, 16, 16)}, "row too long")


def test_a_long_row_shrinks_only_its_own_media_also_when_asked(models, tmp_path):
    write_image(tmp_path / "a.png", 256, 256)
    rows = [chat("?", "a", images=[str(tmp_path / "a.png")] * count) for count in (1, 2, 5)]
    grids, data = fitted(models(), rows, tmp_path)
    assert grids == {0: (1, 16, 16), 1: (1, 10, 10), 2: (1, 8, 8)} and data.dataset("train").notes == {SHRUNK: 2}
    assert fitted(models(), rows[:2], tmp_path)[0][1] == grids[1]

    fit(models(), str(tmp_path / "rows.jsonl"), tmp_path / "run", data={"max_length": 120})
    assistant = load(tmp_path / "run/adapter", device="cpu")
    shown = []
    assistant.model.model.visual.patch_embed.register_forward_pre_hook(lambda _, inputs: shown.append(len(inputs[0])))
    assistant.ask("?", rows[1]["images"], max_new_tokens=1)
    assert shown == [10 * 10]  # the one picture, computed once

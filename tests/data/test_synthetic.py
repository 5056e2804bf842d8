"""The source "synthetic"."""

import numpy as np
import pytest
import torch
from data_sets import attached, dataset, losses, without_processor
from runs import fit, weights

from vl_lightning.errors import UserError

SHAPE = {"count": 6, "length": 40, "grid": (2, 4, 6), "kinds": ["image", "video", "text"]}


def content(sample):
    return sample.input_ids.tobytes(), *(item.load().numpy().tobytes() for item in sample.media)


def test_rows_have_the_chosen_shape(models):
    rows = dataset(models(), "synthetic", synthetic=SHAPE)
    assert rows.columns["tokens"].tolist() == [40] * 6 and rows.columns["labels"].tolist() == [16, 12, 20] * 2
    assert [[item.grid for item in rows.sample(n).media] for n in range(3)] == [[(1, 4, 6)], [(2, 4, 6)], []]
    assert [rows.type_names[kind] for kind in rows.types] == SHAPE["kinds"] * 2


def test_a_row_depends_on_its_seed_number_split_and_source_only(models):
    data = attached(models(), ["synthetic", "synthetic"], val="synthetic", synthetic=SHAPE)
    rows = [
        content(data.dataset(split).sample(n)) for split, count in [("train", 12), ("val", 6)] for n in range(count)
    ]
    assert len({part for row in rows for part in row}) == 18 + 12
    assert content(dataset(models(), "synthetic", synthetic=SHAPE | {"count": 99}).sample(4)) == rows[4]
    assert content(dataset(models(), "synthetic", synthetic=SHAPE | {"seed": 1}).sample(4)) != rows[4]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_it_trains_from_a_config_alone_with_the_stock_loss(family, models, tmp_path):
    base = without_processor(models(family), tmp_path / "base", ["config.json"])
    model = {"random_weights": True, "config_overrides": {"text_config": {"intermediate_size": 48}}}
    module = fit(base, "synthetic", tmp_path, model | {"optimizer": {"lr": 0.0}}, {"synthetic": SHAPE})
    assert any(48 in tensor.shape for tensor in weights(tmp_path / "adapter").values())
    total, rows, frontend = 0, module.data.dataset("train"), module.data.frontend
    for sample in map(rows.sample, range(6)):
        ids = torch.from_numpy(sample.input_ids)[None]
        inputs = {"input_ids": ids, "mm_token_type_ids": (ids == frontend.image_id) + 2 * (ids == frontend.video_id)}
        for item in sample.media:
            names = ("pixel_values_videos", "video_grid_thw") if item.is_video else ("pixel_values", "image_grid_thw")
            inputs |= zip(names, (item.load() / 127.5 - 1, torch.tensor([item.grid])), strict=True)
        positions, _ = module.model.model.get_rope_index(**inputs)
        assert np.array_equal(frontend.positions(sample), positions[:, 0])
        total += module(**inputs, labels=torch.from_numpy(sample.labels)[None]).loss.item() * sample.label_count
    assert losses(tmp_path) == pytest.approx([total / rows.columns["labels"].sum()], rel=1e-5)


@pytest.mark.parametrize(
    ("shape", "message"), [({"grid": (1, 3, 4)}, "multiples of 2"), ({"length": 17}, "needs 18"), ({"size": 1}, "size")]
)
def test_an_impossible_shape_is_refused(shape, message, models):
    with pytest.raises(UserError, match=message):
        dataset(models(), "synthetic", synthetic=SHAPE | shape)


def test_answers_cannot_be_generated_for_it(models):
    with pytest.raises(UserError, match="only for chats"):
        attached(models(), None, predict="synthetic").ready("predict")

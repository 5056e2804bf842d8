"""Records that a program holds are a source like any other."""

import datasets
import numpy as np
import pytest
import strategy_runs
import torch
from chats import write_rows
from data_sets import attached, dataset
from media_files import noise
from PIL import Image
from runs import fit, trainer, weights

from vl_lightning import Checkpointer, UserError, VLModule
from vl_lightning.heads import Classification


def records(count=6, first_seed=0):
    pictures = [Image.fromarray(noise(40, 32, first_seed + number // 2)) for number in range(count)]
    return [{"image": picture, "question": f"Q{n}", "answer": "A" * (n + 1)} for n, picture in enumerate(pictures)]


class Tensors(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, number):
        record = records()[number]
        return record | {"image": torch.tensor(np.asarray(record["image"])).permute(2, 0, 1), "n": torch.tensor(1)}


def test_each_kind_trains_as_the_same_rows_in_a_file(models, tmp_path):
    for number, record in enumerate(records()):
        record["image"].save(tmp_path / f"{number}.png")
    path = write_rows(tmp_path / "rows.jsonl", [row | {"image": f"{n}.png"} for n, row in enumerate(records())])
    fit(models(), path, tmp_path / "file")
    reordered = datasets.Dataset.from_list(records()[::-1]).select(range(5, -1, -1))
    for name, source in {"list": records(), "torch": Tensors(), "datasets": reordered}.items():
        fit(models(), source, tmp_path / name, data={"num_workers": int(name == "torch")})
        torch.testing.assert_close(weights(tmp_path / name / "adapter"), weights(tmp_path / "file/adapter"))


def test_they_are_checked_by_row_number_mixed_and_split(models, mixed):
    bad = dataset(models(), [*records(2), {"image": Image.new("RGB", (9, 9))}, 7]).problems.values()
    assert [(item.where, item.kind) for item in bad] == [
        ("list row 3", "nothing to learn"),
        ("list row 4", "not an object"),
    ]
    both = dataset(models(), {"mine": {"path": records(), "weight": 2, "system": "S"}, "theirs": mixed[0]})
    assert (both.source_names, both.weights.sum(), both.sample(0).row.turns[0].parts) == (
        ["mine", "theirs"],
        20,
        ("S",),
    )
    data = attached(models(), records(40), val_fraction=0.3)
    train, val = (set(data.dataset(split).columns["media_key"]) for split in ("train", "val"))
    assert train and val and not train & val


def test_rows_that_are_added_later_count(models):
    held = records(2)
    data = attached(models(), held)
    assert len(data.dataset("train")) == 2
    held += records(3, first_seed=5)
    with pytest.raises(UserError, match="changed its length while it was in use"):
        data.dataset("train").sample(0)
    data.serve(VLModule(models()).data_needs(is_fit=True))
    assert len(data.dataset("train")) == 5
    held[0] = held[0] | {"answer": "A" * 40}
    data.teardown("fit")
    assert data.dataset("train").columns["labels"][0] > 40


def test_a_class_label_means_its_name(rows, models, tmp_path):
    features = datasets.Features(
        {"question": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    )
    held = datasets.Dataset.from_dict({"question": list("QRS"), "label": [1, 0, -1]}, features)
    held.to_parquet(tmp_path / "a.parquet")
    held.save_to_disk(tmp_path / "saved")
    for source in (held, "a.parquet", "saved"):
        assert rows.answers(source, columns={"answer": "label"}) == ["yes", "no", "nothing to learn"]
    rows(held.select([0]), answer="It is {label}.")
    heads = [Classification(num_labels=2), Classification(["yes", "no"]), Classification(["bad", "good"])]
    assert [head.target(rows.samples[0].row) for head in heads] == [1, "yes", "good"]


def test_a_run_resumes_on_the_same_pictures_only(models, tmp_path):
    def run(name, rows, steps, **options):
        data = {"global_batch_size": 2}
        fit(models(), rows, tmp_path / name, data=data, max_steps=steps, callbacks=[Checkpointer()], **options)

    run("whole", records(), 4)
    run("halves", records(), 2)
    checkpoint = Checkpointer.newest(tmp_path / "halves")
    with pytest.raises(UserError, match="data.train. changed"):
        run("halves", records(first_seed=9), 4, ckpt_path=checkpoint)
    run("halves", records(), 4, ckpt_path=checkpoint)
    torch.testing.assert_close(
        weights(tmp_path / "halves/adapter"), weights(tmp_path / "whole/adapter"), rtol=0, atol=0
    )


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one(models, tmp_path):
    one, two = (strategy_runs.fit(name, models(), Tensors(), tmp_path / name) for name in ("one", "ddp"))
    strategy_runs.assert_same(two, one)


def test_a_plain_dataloader_gets_the_line_to_write(models, tmp_path):
    loader = torch.utils.data.DataLoader(Tensors())
    with pytest.raises(UserError, match=r"trainer.fit\(module, VLDataModule\(train=loader.dataset\)\)"):
        trainer(tmp_path, max_steps=1).fit(VLModule(models()), loader)
    with pytest.raises(UserError, match="data.train is a DataLoader.*.dataset"):
        dataset(models(), loader)

"""Several sources, and validation splits."""

import re
import shutil
from collections import Counter

import numpy as np
import pytest
from chats import chat, write_rows
from commands import run_cli
from data_sets import attached, losses
from media_files import write_image
from runs import fit

from vl_lightning import VLDataModule
from vl_lightning.errors import UserError


def texts(path, count):
    return write_rows(path, [chat(f"{path.stem} {number}?", "Yes.") for number in range(count)])


def test_weights_types_and_names_reach_the_steps(models, mixed, tmp_path):
    train = {
        "chats": mixed[0],
        "maths": {"path": texts(tmp_path / "a.jsonl", 3), "weight": 2, "type": "maths"},
        "prose": {"path": texts(tmp_path / "b.jsonl", 10), "weight": 0.5},
    }
    data = attached(models(), train, global_batch_size=4, group_by_type=True)
    rows = data.dataset("train")
    steps = [first + second for first, second in zip(data.sampler(0, 2), data.sampler(1, 2), strict=True)]
    assert Counter(rows.source_name(row) for step in steps for row in step) == {"chats": 8, "maths": 6, "prose": 5}
    kinds = sorted((*{rows.type_names[rows.types[row]] for row in step}, len(step)) for step in steps)
    assert kinds == [("image", 1), ("image", 4), ("maths", 2), ("maths", 4), ("text", 2), ("text", 4), ("video", 2)]


def test_a_weight_of_two_counts_a_source_twice_in_the_loss(models, tmp_path):
    a, b = texts(tmp_path / "a.jsonl", 2), texts(tmp_path / "b.jsonl", 2)
    fit(models(), [{"path": a, "weight": 2}, b], tmp_path)
    [first], [second] = (losses(tmp_path, f"train/source/{name}/loss") for name in "ab")
    assert first != second and losses(tmp_path) == pytest.approx([(2 * first + second) / 3], rel=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_val_fraction_never_puts_an_image_on_both_sides(seed, models, tmp_path):
    random = np.random.default_rng(seed)
    names = [write_image(tmp_path / f"{number}.png", seed=number).name for number in range(50)]
    files = []
    for part in "ab":
        shown = [random.choice(names, random.choice([0, 1, 1, 1, 1, 2])).tolist() for _ in range(40)]
        rows = [
            chat("?", "Yes.", **{"videos": [own]} if len(own) > 1 and n % 2 else {"images": own})
            for n, own in enumerate(shown)
        ]
        files.append(write_rows(tmp_path / f"{part}.jsonl", [chat("no answer"), *rows]))
    data = attached(models(), files, val_fraction=0.2)
    sides = [data.dataset(split) for split in ("val", "train")]
    val, train = (
        {name for n in range(len(side)) for item in side.sample(n).media for name in item.origin.split("\n")}
        for side in sides
    )
    assert val and train and not val & train and 4 <= len(sides[0]) <= 40
    assert sorted([*sides[0].input_rows, *sides[1].input_rows, *sides[1].problems]) == list(range(82))
    assert attached(models(), files, val_fraction=0.2).dataset("val").fingerprint == sides[0].fingerprint


def test_an_image_stays_on_one_side_under_any_path(models, tmp_path):
    for number in range(20):
        write_image(tmp_path / f"images/{number}.png", seed=number)
        write_image(tmp_path / f"b/copy-{number}.png", seed=number)
    (tmp_path / "a").mkdir()
    patterns = {"a/one": "../images/{}.png", "b/two": "../images/{}.png", "b/three": "copy-{}.png"}
    files = [
        write_rows(tmp_path / f"{name}.jsonl", [chat(name, "A", image=pattern.format(n)) for n in range(20)])
        for name, pattern in patterns.items()
    ]
    data = attached(models(), files, val_fraction=0.3)
    val, train = (set(data.dataset(split).input_rows % 20) for split in ("val", "train"))
    assert val and train and not val & train


def test_a_rows_side_depends_on_neither_other_rows_nor_the_model(models):
    rows = [chat(f"{number}?", "Yes.") for number in range(600)]

    def held_out(first, family="qwen3_vl"):
        return set(attached(models(family), rows[first:], val_fraction=0.1).dataset("val").input_rows + first)

    assert 40 <= len(held_out(0)) <= 80
    assert held_out(7) == held_out(0) - set(range(7)) == held_out(7, "smolvlm")


def test_a_folders_test_file_is_never_trained_on(models, tmp_path):
    texts(tmp_path / "data.jsonl", 3)
    texts(tmp_path / "test.jsonl", 2)
    data = attached(models(), tmp_path, test=tmp_path)
    assert (len(data.dataset("train")), len(data.dataset("test"))) == (3, 2)


def test_check_counts_repeats_of_training_rows_and_answers_that_would_be_cut(models, mixed, tmp_path):
    copy = shutil.copy(mixed[1][0]["images"][0], tmp_path / "copy.png")
    rows = [mixed[1][1], mixed[1][0] | {"images": [str(copy)]}, chat("New?", "x" * 30, image=str(copy)), chat("?", "A")]
    flags = ["--data.train", mixed[0], "--data.test", write_rows(tmp_path / "test.jsonl", rows)]
    out = run_cli("check", "--model.name_or_path", models(), "--model.generation.max_new_tokens=30", *flags).out
    assert "test: 2 rows repeat a training row's question, and 2 show its media." in out
    assert re.findall(r"(\w+): (\d+) answers are longer.*needs (\d+)", out) == [("test", "1", "31")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [([chat("?", "Yes.", images=["a.png"])] * 4, "leaves no training row"), ([chat("?")], "No row is usable")],
)
def test_a_split_that_cannot_be_made_says_why(rows, message, models, tmp_path):
    write_image(tmp_path / "a.png")
    with pytest.raises(UserError, match=message):
        attached(models(), write_rows(tmp_path / "rows.jsonl", rows), val_fraction=0.5).ready("fit")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": {"path": "a", "wieght": 2}}, "Did you mean 'weight'"),
        ({"train": {"path": "a", "weight": float("inf")}}, "the most is"),
        ({"train": {"path": 3}}, "must be text"),
        ({"val": "a", "val_fraction": 0.1}, "not both"),
        ({"max_skipped": -1}, "data.max_skipped"),
        ({"min_pixels": 9, "max_pixels": 4}, "above data.max_pixels"),
    ],
)
def test_wrong_settings_are_named(options, message):
    with pytest.raises(UserError, match=message):
        VLDataModule(**options)

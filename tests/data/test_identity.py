"""Media are known by all their bytes, in splits, resumes and the feature cache's keys."""

import os
import shutil

import numpy as np
import PIL.Image
import pytest
from chats import chat, write_rows
from data_sets import attached, dataset
from media_files import noise, write_image

from vl_lightning.data import scanning
from vl_lightning.data.media import identity
from vl_lightning.errors import UserError
from vl_lightning.migrations.held_out import first_format_held_out, first_format_media_fingerprint


def write_form(path, mark):
    """Scans of one form: large files of one size, which differ in one pixel."""
    pixels = noise(320, 320)
    pixels[311, 7] = mark
    path.parent.mkdir(exist_ok=True)
    PIL.Image.fromarray(pixels).save(path)


def forms(folder, count):
    for number in range(count):
        write_form(folder / f"{number}.bmp", number)
    return write_rows(folder / "rows.jsonl", [chat("?", "A", image=f"{number}.bmp") for number in range(count)])


def pictures_and_texts(folder, count):
    rows = [chat(f"{number}?", "A") for number in range(count)]
    for number in range(0, count, 2):
        rows[number] |= {"image": str(write_image(folder / f"{number // 4}.png", seed=number // 4))}
    return rows


def test_scans_of_one_form_are_different_pictures_wherever_they_lie(models, tmp_path):
    here = dataset(models(), forms(tmp_path / "here", 6))
    there = dataset(models(), shutil.copytree(tmp_path / "here", tmp_path / "there") / "rows.jsonl")
    assert len(here.keys()) == 6 and all(map(len, here.split(0.5)))
    assert np.array_equal(here.columns, there.columns)
    assert here.sample(0).media[0].key == there.sample(0).media[0].key != there.sample(1).media[0].key


def test_a_change_at_the_same_size_and_time_is_noticed(models, tmp_path):
    path = forms(tmp_path, 1)
    before = dataset(models(), path)
    key = before.sample(0).media[0].key
    status = (tmp_path / "0.bmp").stat()
    write_form(tmp_path / "0.bmp", 99)
    os.utime(tmp_path / "0.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before.sample(0).media[0].key != key
    assert dataset(models(), path).media_fingerprint != before.media_fingerprint


def test_only_changed_files_are_read_again(models, tmp_path, monkeypatch):
    path = forms(tmp_path, 12)
    dataset(models(), path)
    identity._remembered.cache_clear()
    hashed, scanned = [], []
    read_digest, scan = identity._read_digest, scanning.Scanner.scan
    monkeypatch.setattr(identity, "_read_digest", lambda path: hashed.append(path) or read_digest(path))
    monkeypatch.setattr(scanning.Scanner, "scan", lambda self, rows: scanned.extend(rows) or scan(self, rows))
    write_form(tmp_path / "0.bmp", 99)
    renewed = dataset(models(), path)
    assert scanned == [0]
    dataset(models(), path, max_pixels=4096)
    assert hashed == [str(tmp_path / "0.bmp")]
    fresh = dataset(models(), path, cache_dir=tmp_path / "empty")
    assert np.array_equal(renewed.columns, fresh.columns) and np.array_equal(renewed.origins(), fresh.origins())


def test_a_new_index_leaves_every_other_file_in_the_cache(models, tmp_path):
    path = forms(tmp_path / "data", 1)
    dataset(models(), path, cache_dir=tmp_path / "cache")
    ours = list((tmp_path / "cache").rglob("*"))
    theirs = [item / "rows.npy" if item.is_dir() else item.with_name(f".{item.name}.draft") for item in ours]
    for item in theirs:
        item.write_text("mine")
    write_form(tmp_path / "data/0.bmp", 99)
    dataset(models(), path, cache_dir=tmp_path / "cache")
    assert {item.read_text() for item in theirs} == {"mine"}


def test_keys_depend_on_neither_the_model_nor_the_order(models, tmp_path):
    rows = pictures_and_texts(tmp_path, 16)
    keys = dataset(models(), rows).keys()
    assert keys.dtype == np.uint64 and len(keys) == 4 + 8
    assert np.array_equal(keys, dataset(models("smolvlm"), rows[::-1]).keys())


def test_rows_that_an_earlier_run_trained_on_are_never_held_out(models, tmp_path):
    rows = pictures_and_texts(tmp_path, 80)
    seen = dataset(models(), rows[:41]).keys()
    grown = dataset(models(), rows)
    assert grown.seen_rows(seen).tolist() == [*range(41), 42]  # the last shows row 40's picture
    assert len(grown.split(0.3)[1].seen_rows(seen))
    training, held = grown.split(0.3, seen=seen)
    assert len(held) and not len(held.seen_rows(seen)) and len(training) + len(held) == 80
    with pytest.raises(UserError, match="no row to hold out"):
        grown.split(0.3, seen=grown.keys())


def test_a_stored_runs_rows_are_held_out_as_given(models):
    whole = dataset(models(), [chat("bad"), *(chat(f"{number}?", "A") for number in range(5))])
    training, held = whole.split(0.1, held=[4, 0, 2])
    assert (training.input_rows.tolist(), held.input_rows.tolist()) == ([1, 3, 5], [2, 4])


def released_rows(folder):
    """Forms that a sample of bytes takes for one picture, large and small pictures, lists of frames, and text."""
    rows = [chat("bad"), *pictures_and_texts(folder, 20)]
    for number in range(12):
        write_form(folder / f"form{number}.bmp", number)
        large = str(write_image(folder / f"large{number}.bmp", 160, 160, seed=number))
        rows.append(chat("?", "A", image=str(folder / f"form{number}.bmp")))
        rows.append(chat("?", "A", image=large) if number % 3 else chat("?", "A", videos=[[large, large]]))
    return rows


@pytest.mark.parametrize(
    ("rule", "expected"),
    [(1, [4, 5, 6, 7, 14, 16, 23, 26, 27, 28, 29, 42, 43]), (2, [5, 6, 7, 12, 14, 16, 24, 26, 34, 36])],
)
def test_the_first_formats_rules_give_the_rows_that_they_gave(rule, expected, models, tmp_path):
    """The expected values are those of the last release."""
    rows = released_rows(tmp_path)
    whole = attached(models(), rows).dataset("train")
    assert first_format_held_out(whole, 0.3, rule).tolist() == expected
    rows[2] = chat("refused by a later reading")
    assert first_format_held_out(dataset(models(), rows), 0.3, rule, skipped=[0]).tolist() == expected
    assert first_format_media_fingerprint(whole) == "190fa632a91a72004006e07c41d4966e"

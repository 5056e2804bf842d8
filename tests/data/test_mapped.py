"""A large index is mapped from the cache, and so is all that follows from it row by row."""

import numpy as np
import pytest
from chats import chat, write_rows
from data_sets import attached
from media_files import write_image

from vl_lightning.data import mapped


@pytest.fixture
def opened(models, tmp_path):
    """Gives a data module with two files, bad rows, shared openings and held-out rows."""
    images = [write_image(tmp_path / f"{number}.png", seed=number).name for number in range(12)]
    pictures = [chat("bad"), *(chat(f"{number}?", "A", image=images[number // 2]) for number in range(24))]
    texts = [*(chat("x" * 80 + str(number), "A") for number in range(30)), chat("long" * 99, "A")]
    sources = [
        write_rows(tmp_path / "a.jsonl", pictures),
        {"path": write_rows(tmp_path / "b.jsonl", texts), "weight": 1.5},
    ]
    return lambda fraction=0.3: attached(models(), sources, val_fraction=fraction, max_length=300, global_batch_size=4)


def tables(data):
    sides = {split: data.dataset(split) for split in ("train", "val")}
    return [
        table
        for split, side in sides.items()
        for table in (side.columns, side.input_rows, side.types, side.weights, side.origins(), data.planned_rows(split))
    ]


def share_everything(monkeypatch):
    monkeypatch.setattr(mapped, "WORTH_SHARING", 2)
    monkeypatch.setattr(mapped, "_BLOCK", 7)


def test_ranks_map_the_same_files_and_get_what_memory_would_hold(opened, monkeypatch):
    in_memory = opened()
    expected = tables(in_memory)
    packs = list(in_memory.sampler())
    fingerprint = in_memory.dataset("train").fingerprint
    share_everything(monkeypatch)
    first, second = tables(opened()), tables(opened())
    assert all(map(np.array_equal, first, expected)) and not any(map(mapped.path_of, expected))
    assert all(map(mapped.path_of, first)) and list(map(mapped.path_of, first)) == list(map(mapped.path_of, second))
    assert list(opened().sampler()) == packs and opened().dataset("train").fingerprint == fingerprint
    assert not opened().sampler().splitter.columns.flags.owndata
    assert len(opened(0.6).dataset("val")) > len(in_memory.dataset("val"))


def test_a_cut_table_is_written_again(opened, monkeypatch):
    share_everything(monkeypatch)
    columns = opened().dataset("train").columns
    expected = np.array(columns)
    mapped.path_of(columns).write_bytes(expected[:-1].tobytes())
    assert np.array_equal(opened().dataset("train").columns, expected)


def test_rows_can_be_left_out_with_a_note(opened, monkeypatch):
    share_everything(monkeypatch)
    rows = opened().dataset("val")
    for step in (2, 3):
        mask = np.arange(len(rows)) % step == 0
        rest = rows.without(mask, "seen before")
        assert np.array_equal(rest.columns, rows.columns[~mask]) and rest.notes == {"seen before": mask.sum()}
    assert not rows.notes

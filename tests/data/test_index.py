"""The index and its cache."""

import contextlib
import multiprocessing
import os
import signal
import time

import numpy as np
import psutil
import pytest
from chats import chat, write_rows
from data_sets import attached, dataset, losses
from media_files import write_image
from runs import fit

from vl_lightning.data import index, parallel
from vl_lightning.errors import UserError

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Gives the number of indexes built so far, in any process."""
    log, build = tmp_path / "builds", index._build
    log.touch()

    def counted(*arguments):
        with log.open("a") as file:
            file.write("x")
        time.sleep(0.05)
        return build(*arguments)

    monkeypatch.setattr(index, "_build", counted)
    return lambda: len(log.read_text())


@pytest.fixture
def train(tmp_path):
    write_image(tmp_path / "a.png", 64, 64)
    rows = [chat("<image>?", "A.", images=["a.png"]), chat("<image>?", "B.", images=["b.png"]), chat("Hi", "Hello.")]
    return write_rows(tmp_path / "train.jsonl", rows)


@pytest.fixture
def always_parallel(monkeypatch):
    monkeypatch.setattr(parallel, "_SECONDS_ALONE", 0)
    monkeypatch.setattr(parallel, "usable_cpus", lambda: 2)


def test_the_index_is_reused_until_data_media_or_settings_change(models, train, builds, tmp_path):
    first, again = dataset(models(), train), dataset(models(), train, global_batch_size=3, max_length=500)
    assert builds() == 1 and again.problems == first.problems and np.array_equal(again.columns, first.columns)
    assert first.columns["patches"].tolist() == [16, 0] and first.problems[1].kind == "missing file"
    write_image(tmp_path / "b.png", 32, 32)
    assert dataset(models(), train).columns["patches"].tolist() == [16, 4, 0]
    write_image(tmp_path / "a.png", 128, 64)
    assert dataset(models(), train).columns["patches"].tolist() == [32, 4, 0]
    assert dataset(models(), train, max_pixels=1024).columns["patches"].tolist() == [4, 4, 0]
    (tmp_path / "b.png").unlink()
    assert list(dataset(models(), train).problems) == [1]
    write_rows(tmp_path / "train.jsonl", [chat("Hi", "Hello.")])
    assert len(dataset(models(), train)) == len(dataset(models(), train)) == 1 and builds() == 6


def test_one_repair_among_many_bad_rows_is_noticed(models, tmp_path):
    train = write_rows(tmp_path / "train.jsonl", [chat("?", "A.", images=[f"{n}.png"]) for n in range(1100)])
    assert len(dataset(models(), train)) == 0
    write_image(tmp_path / "777.png")
    assert dataset(models(), train).input_rows.tolist() == [777]


def test_a_linked_data_file_finds_the_media_beside_each_link(models, train, tmp_path):
    write_image(tmp_path / "other/a.png", 32, 32)
    write_image(tmp_path / "b.png")
    (tmp_path / "other/train.jsonl").symlink_to(train)
    assert [dataset(models(), path).columns["patches"][0] for path in (train, tmp_path / "other")] == [16, 4]


@pytest.mark.parametrize("name", ["rows", "origins", "record"])
def test_a_damaged_index_is_rebuilt(name, models, train, builds, tmp_path):
    first = dataset(models(), train, cache_dir=tmp_path / "cache")
    [record] = tmp_path.glob("cache/index/*.jsonl")
    path = record if name == "record" else getattr(first.files[0].index, f"{name}_path")
    path.write_bytes(path.read_bytes()[:-9])
    assert np.array_equal(dataset(models(), train, cache_dir=tmp_path / "cache").columns, first.columns)
    assert builds() == 2


def test_racing_processes_build_it_once(models, train, builds):
    data, start = attached(models(), train), FORK.Barrier(3)
    assert data.encoder.fingerprint

    def race():
        start.wait()
        assert len(data.dataset("train")) == 2

    racers = [FORK.Process(target=race) for _ in range(3)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 3 and builds() == 1


def test_workers_give_the_same_index(models, mixed, train, tmp_path, request):
    alone = dataset(models(), [mixed[0], train], cache_dir=tmp_path / "cache")
    request.getfixturevalue("always_parallel")
    spread = attached(models(), [mixed[0], train]).dataset("train", deep=True)
    assert np.array_equal(spread.columns, alone.columns) and spread.problems == alone.problems
    assert np.array_equal(spread.origins(), alone.origins())


def test_a_few_slow_items_are_spread_over_the_cores(always_parallel):
    both = FORK.Barrier(2)

    def meet(items):
        if items[0] in (1, 2):
            both.wait(30)
        return [(item, os.getpid()) for item in items]

    items, processes = zip(*(pair for chunk in parallel.in_chunks(meet, range(8)) for pair in chunk), strict=True)
    assert items == tuple(range(8)) and len(set(processes) - {os.getpid()}) == 2


def test_a_killed_worker_is_a_plain_error(always_parallel):
    with pytest.raises(UserError, match="was killed"):
        list(parallel.in_chunks(lambda items: items[0] and os.kill(os.getpid(), signal.SIGKILL), range(4)))


def test_workers_end_with_a_killed_parent(always_parallel):
    started = FORK.SimpleQueue()

    def wait(items):
        if items[0]:
            started.put(os.getpid())
            time.sleep(60)

    parent = FORK.Process(target=lambda: list(parallel.in_chunks(wait, range(3))))
    parent.start()
    workers = [psutil.Process(pid) for pid in sorted([started.get(), started.get()])]
    parent.kill()
    deadline = time.monotonic() + 30
    with contextlib.suppress(psutil.NoSuchProcess):
        while workers[0].status() != psutil.STATUS_ZOMBIE:  # the first to start is the last to notice
            assert time.monotonic() < deadline
            time.sleep(0.01)
    parent.join()


def test_a_read_only_folder_with_spaces_and_accents_trains(models, tmp_path):
    folder = tmp_path / "données d'été [1]"
    write_image(folder / "mes images/château 1.png")
    (folder / "très bon.csv").write_text("image,question,answer\nmes images/château 1.png,Où ?,Là.\n")
    before = {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
    for path in before:
        path.chmod(0o555)
    run, options = tmp_path / "résultat 1", {"cache_dir": tmp_path / "mon caché", "num_workers": 1}
    fit(models(), folder / "très bon.csv", run, data=options, max_steps=2)
    assert losses(run)[1] < losses(run)[0] and list(tmp_path.glob("mon caché/features/*/*"))
    assert {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]} == before  # root ignores modes


def test_an_unusable_cache_folder_names_the_setting(models, train):
    with pytest.raises(UserError, match="data.cache_dir"):
        dataset(models(), train, cache_dir=f"{train}/cache")

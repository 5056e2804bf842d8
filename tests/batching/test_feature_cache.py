"""The cache of frozen vision features."""

import multiprocessing
import os
import resource
import shutil
import signal

import pytest
import torch
from chats import chat, write_rows
from data_sets import losses
from lightning import Callback
from media_files import write_image
from runs import distance, fit, trainer, weights
from safetensors.torch import load_file, save_file

from vl_lightning import LoRA, VLDataModule, VLModule
from vl_lightning.batching.feature_cache import FeatureCache
from vl_lightning.data.sample import Media

FORK = multiprocessing.get_context("fork")
FEATURES = torch.arange(2500.0).view(2, 50, 25)  # 10 kB


@pytest.fixture
def decodes(monkeypatch):
    """Gives the number of images and videos decoded since it was last called."""
    calls, make = [], Media.__init__

    def counting(media, *args, **kwargs):
        make(media, *args, **kwargs)
        load = media.load
        media.load = lambda: calls.append(1) or load()

    monkeypatch.setattr(Media, "__init__", counting)
    return lambda: (len(calls), calls.clear())[0]


def files(root):
    return sorted(root.glob("features/*/*"))


@pytest.mark.parametrize("train", [[], ["merger"]], ids=["frozen merger", "trained merger"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "smolvlm"])
@pytest.mark.slow
def test_it_changes_no_result_and_spares_all_decoding(family, train, models, mixed, decodes, tmp_path):
    model, counts = {"train": train, "optimizer": {"name": "sgd", "lr": 0.05}}, []
    for name, cached in [("plain", False), ("filling", True), ("full", True)]:
        data = {"feature_cache": cached, "global_batch_size": 4}
        fit(models(family), mixed[0], tmp_path / name, model, data, max_steps=3)
        counts.append(decodes())
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "plain"), rel=1e-6)
        actual, expected = weights(tmp_path / name / "adapter"), weights(tmp_path / "plain/adapter")
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)
        assert distance(actual, expected) < 1e-5
    assert counts[0] >= counts[1] >= 4 and counts[2] == 0


@pytest.mark.slow
def test_other_weights_media_or_sizes_miss(models, decodes, tmp_path):
    def misses(base=None, model=(), precision="32-true", **data):
        run = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        fit(base or models(), train, run, model, data | {"feature_cache": True}, precision=precision)
        return decodes()

    train = write_rows(tmp_path / "t.jsonl", [chat("?", "A", images=[str(write_image(tmp_path / "a.png", 64, 64))])])
    other = shutil.copytree(models(), tmp_path / "other")
    assert (misses(), misses(other, {"lora": LoRA(r=2)})) == (1, 0)
    tensors = {name: tensor.clone() for name, tensor in load_file(other / "model.safetensors").items()}
    tensors["model.visual.merger.linear_fc2.bias"] += 1
    save_file(tensors, other / "model.safetensors", {"format": "pt"})
    assert (misses(other), misses(max_pixels=1024), misses(precision="bf16-mixed")) == (1, 1, 1)
    assert (misses(model={"train": ["merger"]}), misses(other, {"train": ["merger"]})) == (1, 0)
    write_image(tmp_path / "a.png", 64, 64, seed=1)
    assert misses() == 1


def test_validation_passes_reuse_it(models, mixed, decodes, tmp_path):
    class Flush(Callback):
        def on_validation_end(self, trainer, module):
            module.data.feature_caches["val"].flush()

    train = write_rows(tmp_path / "t.jsonl", [chat("?", "A")])
    options = {"max_steps": 3, "callbacks": [Flush()]}
    fit(models(), train, tmp_path, {"optimizer": {"lr": 0.0}}, {"val": mixed[0]}, **options)
    assert decodes() == 4 and losses(tmp_path, "val/loss") == pytest.approx(losses(tmp_path, "val/loss")[:1] * 3)


@pytest.mark.parametrize(
    ("names", "weight", "steps", "model", "expected"),
    [
        ("ab", 1, 1, {}, 0),
        ("aab", 1, 1, {}, 2),
        ("ab", 2, 1, {}, 2),
        ("ab", 1, 2, {}, 2),
        ("ab", 1, 2, {"lora": LoRA(parts=["vision"])}, 0),
    ],
)
def test_auto_caches_when_media_recur_under_a_frozen_tower(names, weight, steps, model, expected, models, tmp_path):
    rows = [chat("?", "A", images=[str(write_image(tmp_path / f"{name}.png", seed=ord(name)))]) for name in names]
    train = {"path": write_rows(tmp_path / "t.jsonl", rows), "weight": weight}
    fit(models(), train, tmp_path, model, {"cache_dir": tmp_path}, max_steps=steps)
    assert len(files(tmp_path)) == expected


@pytest.mark.slow
def test_auto_lets_scoring_read_what_a_fit_has_left_and_add_nothing(models, decodes, tmp_path):
    rows = [chat("?", "A", images=[str(write_image(tmp_path / f"{seed}.png", seed=seed))]) for seed in (1, 2)]
    fit(models(), write_rows(tmp_path / "t.jsonl", rows[:1]), tmp_path, data={"cache_dir": tmp_path}, max_steps=2)
    decodes()
    scores = []
    for cached, expected in [("auto", 1), (False, 2)]:
        data = VLDataModule(test=rows, cache_dir=tmp_path, feature_cache=cached, num_workers=0)
        scores += trainer(tmp_path / "scored").test(VLModule(tmp_path), data, verbose=False)
        assert decodes() == expected and len(files(tmp_path)) == 1
    assert scores[0] == pytest.approx(scores[1])


def fill(root, keys, budget=55_000):
    cache = FeatureCache(root, "tower", budget)
    for key in keys:
        cache.put(key, FEATURES)
    cache.flush()
    return cache


def hits(cache, keys):
    return "".join(key for key in keys if cache.get(key) is not None)


def test_the_budget_keeps_this_runs_files_and_evicts_the_oldest_of_others(tmp_path, caplog):
    assert hits(fill(tmp_path, "abcdefg"), "abcdefg") == "abcde" and "data.feature_cache_gb" in caplog.text
    for path in files(tmp_path):
        os.utime(path, (0, 0))
    cache = FeatureCache(tmp_path, "tower", 55_000)
    assert torch.equal(cache.get("b"), FEATURES)
    cache = fill(tmp_path, "wxyz")
    assert hits(cache, "abcdewxyz") == "bwxyz"


def test_eviction_leaves_the_users_files_even_under_names_like_ours(tmp_path):
    fill(tmp_path, "abcde")
    ours = files(tmp_path)
    theirs = [
        tmp_path / "features/ab" / f"ab{'0' * 30}.safetensors",
        tmp_path / "features/ab/mine.safetensors",
        ours[0],
    ]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        save_file({"features": FEATURES}, path)
    for path in {*ours, *theirs}:
        os.utime(path, (0, 0))
    fill(tmp_path, "vwxyz")
    assert all(path.exists() for path in theirs) and not any(path.exists() for path in ours[1:])


def test_processes_share_one_budget(tmp_path):
    writers = [FORK.Process(target=fill, args=(tmp_path, [f"{n}-{m}" for m in range(9)], 105_000)) for n in range(3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(files(tmp_path)) >= 8 and sum(path.stat().st_size for path in files(tmp_path)) <= 105_000


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-4],
        lambda content: content[:-1] + b"x",
        lambda content: content.replace(b"[2,50,25]", b"[2,25,50]"),
        lambda content: content.replace(b"features", b"creature"),
    ],
)
def test_a_damaged_file_is_a_miss_and_is_replaced(damage, tmp_path):
    cache = fill(tmp_path, "a")
    [path] = files(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    (tmp_path / "features/used").write_bytes(b"\xff")
    assert cache.get("a") is None and torch.equal(fill(tmp_path, "a").get("a"), FEATURES)


def test_a_full_disk_leaves_no_half_file_and_no_error(tmp_path):
    def fill_a_full_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        assert hits(fill(tmp_path, "bc"), "abc") == "a"

    fill(tmp_path, "a")
    writer = FORK.Process(target=fill_a_full_disk)
    writer.start()
    writer.join()
    assert writer.exitcode == 0 and len(files(tmp_path)) == 1

"""Pre-tokenized rows."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from chats import HAS_OLD_VIDEOS, chat, stock_inputs, stock_loss, stock_model, write_rows
from commands import run_cli
from data_sets import attached, dataset, losses, without_processor
from runs import fit
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

from vl_lightning.batching.packing import Packer
from vl_lightning.data.presets import open_preset, write_preset
from vl_lightning.errors import RowError, UserError

FUZZ_ROUNDS = 300 * int(os.environ.get("FUZZ_SCALE", 1))
PADDED = {"input_ids": 0, "labels": -100, "attention_mask": 0, "mm_token_type_ids": 0}


def batch_of(base, rows, left=False):
    processor = AutoProcessor.from_pretrained(base)
    singles = [inputs | {"labels": labels} for inputs, labels in (stock_inputs(processor, row) for row in rows)]
    length, batch = max(single["labels"].shape[1] for single in singles), {}
    for name in dict.fromkeys(name for single in singles for name in single):
        values = [torch.as_tensor(single[name]) for single in singles if name in single]
        if name in PADDED:
            gaps = [length - value.shape[1] for value in values]
            sides = [(gap, 0) if left else (0, gap) for gap in gaps]
            values = [F.pad(value, side, value=PADDED[name]) for value, side in zip(values, sides, strict=True)]
        batch[name] = torch.cat(values)
    return batch


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_batches_replay_with_the_stock_loss_and_no_processor(family, models, mixed, tmp_path):
    if HAS_OLD_VIDEOS and family == "qwen2_5_vl":
        pytest.skip("stock gives the text after a video other positions in this transformers")
    base, rows = models(family), mixed[1]
    first, second, third = batch_of(base, rows[:5]), batch_of(base, rows[5:7], left=True), batch_of(base, rows[7:])
    third = {name: third[name][0] for name in ("input_ids", "labels", "image_grid_thw")} | {
        "pixel_values": third["pixel_values"]
    }
    torch.save([[first, second], third], tmp_path / "batches.pt")
    module = fit(without_processor(base, tmp_path / "base"), tmp_path / "batches.pt", tmp_path)
    assert losses(tmp_path) == pytest.approx([stock_loss(stock_model(base), base, rows).item()], rel=1e-5)
    replayed = module.data.dataset("train")
    assert [len(replayed.sample(number).media) for number in range(8)] == [1, 0, 1, 1, 2, 2, 1, 1]
    assert replayed.where(6).endswith("batches.pt batch 1 rank 1 row 2")
    assert replayed.sample(0).media[0].key == replayed.sample(5).media[0].key != replayed.sample(7).media[0].key


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: {"labels": None}, "labels is missing"),
        (lambda batch: {"labels": batch["labels"] * 0 - 100}, "all its labels are -100"),
        (lambda batch: {"labels": batch["labels"].abs() + 9999}, "outside the model's vocabulary"),
        (lambda batch: {"pixel_values": batch["pixel_values"][1:]}, "floats of shape"),
        (lambda batch: {"pixel_values": None, "image_grid_thw": None}, "do not match its grids"),
        (lambda batch: {"attention_mask": batch["attention_mask"] * 2}, "packed already"),
        (lambda batch: {"mm_token_type_ids": batch["mm_token_type_ids"] * 0}, "does not mark"),
    ],
)
def test_a_bad_batch_costs_only_its_own_rows(change, message, models, mixed, tmp_path):
    good = batch_of(models(), mixed[1][:1])
    torch.save([good | change(good), good], tmp_path / "batches.pt")
    rows = dataset(models(), tmp_path / "batches.pt")
    assert len(rows) == 1 and message in rows.problems[0].detail and "batch 1 row 1" in rows.problems[0].where


def test_a_pickle_that_runs_code_is_refused(models, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save([{"input_ids": Trap()}], tmp_path / "batches.pt")
    with pytest.raises(UserError, match="more than tensors"):
        dataset(models(), tmp_path / "batches.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("source", ["mixed", "text", "two kinds of pixels"])
@pytest.mark.slow
def test_a_written_preset_replays_to_the_same_losses(source, models, mixed, tmp_path):
    base, out, weighted = models("qwen2_5_vl"), tmp_path / "my rows.safetensors", chat("Hi", "Hello.")
    weighted["messages"][1]["loss_weight"] = 0.5
    text = write_rows(tmp_path / "text.jsonl", [weighted, chat("Bye", "So long.")])
    train = {"mixed": [mixed[0], text], "text": [text], "two kinds of pixels": [mixed[0], "synthetic"]}[source]
    flags = ["--model.name_or_path", base, "--data.train", train, "--data.synthetic", "{count: 2, length: 30}"]
    result = run_cli("preset", *flags, "--out", out)
    assert result.code == 0 and "rows to" in result.out, result.err
    data = {"global_batch_size": 4, "synthetic": {"count": 2, "length": 30}}
    fit(base, train, tmp_path / "source", data=data, max_steps=3)
    fit(without_processor(base, tmp_path / "base"), out, tmp_path / "replay", data=data, max_steps=3)
    assert losses(tmp_path / "replay") == pytest.approx(losses(tmp_path / "source"), rel=1e-6)


@pytest.fixture
def stored(models, mixed, tmp_path):
    """The path of a safetensors preset, its tensors and its metadata."""
    data, path = attached(models(), mixed[0]), tmp_path / "rows.safetensors"
    write_preset(map(data.dataset("train").sample, [0, 1, 3]), path, data.frontend)
    with safe_open(path, "pt") as file:
        return path, {name: tensor.clone() for name, tensor in load_file(path).items()}, file.metadata()


def test_other_models_versions_and_files_are_refused(models, stored):
    path, tensors, metadata = stored
    with pytest.raises(UserError, match="another patch size"):
        dataset(models("qwen2_5_vl"), path)
    save_file(tensors, path, metadata | {"vl_lightning_preset": "2"})
    with pytest.raises(UserError, match="format version 2"):
        dataset(models(), path)
    with pytest.raises(UserError, match="is not a preset"):
        dataset(models(), models() / "model.safetensors")


def mutated(tensor, rng, stored):
    poked = tensor.to(torch.float32 if tensor.is_floating_point() else torch.long).flatten().clone()
    values = [0, 1, 2, 3, -1, -100, 266, 267, 2**31, 2**62] + [torch.nan, torch.inf] * tensor.is_floating_point()
    poked[rng.randrange(len(poked))] = rng.choice(values)
    poked = poked.reshape(tensor.shape).to(tensor.dtype)
    dtype = rng.choice([torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float64, torch.float8_e5m2])
    choices = [poked] * 6 + [tensor[1:], tensor[:0], tensor[..., :0], tensor[None], tensor.flatten(), tensor.sum()]
    choices += [tensor.flip(-1), tensor.roll(1), tensor.to(dtype)]
    if not stored:
        choices += [None, "text", {1: 2}, [[]], [10**400], 1.5, tensor.to_sparse(), tensor.to("meta"), tensor * 1j]
        choices += [torch.ones(1, 1, dtype=torch.long).expand(10**6, 10**6), torch.zeros(10**12, 0), tensor.t()]
        choices += [tensor.float().clone().requires_grad_()]
    return rng.choice(choices)


def outcome(path, frontend):
    """Takes every row as far as a pack. Any error but our own escapes."""
    try:
        preset = open_preset(str(path), frontend)
    except UserError:
        return "refused"
    result = "read"
    for number in range(len(preset)):
        try:
            sample = preset.sample(number)
        except RowError:
            result = "bad row"
            continue
        pack = Packer(frontend).pack([sample], {item.key: (item.load(), False) for item in sample.media})
        assert pack.input_ids.dtype == pack.label_ids.dtype == torch.long and pack.label_weights.isfinite().all()
        assert pack.positions.min() >= 0 and pack.label_ids.min() >= 0
        assert not sample.media or len(pack.pixels) == 4 * sum(item.tokens for item in pack.media)
    return result


@pytest.mark.parametrize("form", ["pt", "safetensors"])
def test_fuzzed_presets_give_only_our_errors(form, models, mixed, stored, tmp_path):
    base, rng, outcomes = models("qwen2_5_vl" if form == "pt" else "qwen3_vl"), random.Random(0), set()
    frontend, (_, tensors, metadata) = attached(base, None).frontend, stored
    tensors = batch_of(base, mixed[1][1:4]) if form == "pt" else tensors
    for number in range(FUZZ_ROUNDS):
        path, names = tmp_path / f"{number}.{form}", rng.sample(sorted(tensors), rng.choice([0, 1, 1, 1, 2]))
        changed = tensors | {name: mutated(tensors[name], rng, form != "pt") for name in names}
        if form == "pt":
            torch.save(rng.choice([[changed]] * 20 + [changed, [], [[[changed]]], [3]]), path)
        else:
            odd = {rng.choice(sorted(metadata)): rng.choice(["null", "[[1], [0]]", "x", "{}", "[1, 2]", "7"])}
            changed = {name: tensor.contiguous().clone() for name, tensor in changed.items()}
            save_file(changed, path, metadata | (odd if rng.random() < 0.1 else {}))
        if not names:
            content = bytearray(path.read_bytes())
            content[rng.randrange(800)] = rng.randrange(256)
            path.write_bytes(content[: rng.choice([None, None, rng.randrange(len(content))])])
        outcomes.add(outcome(path, frontend))
        path.unlink()
    assert outcomes == {"read", "bad row", "refused"}

"""The checkpoint folder: when it is written, what it holds, and what happens when it is damaged."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
from contextlib import suppress

import pytest
import torch
from chats import stock_loss, stock_model
from commands import run_cli, run_ranks
from lightning.pytorch import Callback
from runs import fit, history, weights
from safetensors import safe_open
from short_runs import during_step, fit_arguments, outcome, saved_steps

from vl_lightning import Checkpointer, UserError, VLModule
from vl_lightning.checkpoint import format as checkpoint_format
from vl_lightning.checkpoint.format import read_checkpoint, write_checkpoint
from vl_lightning.run_folder import RunFolder
from vl_lightning.tuning.loading import skeleton

pytestmark = pytest.mark.slow

ADAM = {"lora": {"r": 2}, "optimizer": {"name": "adamw", "lr": 0.01}}
FILES = [
    *("adapter_config.json", "adapter_model.safetensors", "extras.safetensors", "optimizer.safetensors"),
    *("state.json", "vl_lightning.json"),
]


@pytest.fixture(scope="module")
def trained(models, mixed, tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VL_LIGHTNING_CACHE", str(tmp_path_factory.mktemp("cache")))
        fit(models(), mixed[0], root, ADAM, max_steps=2, callbacks=[Checkpointer({"every_n_steps": 1})])
    return root


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture(scope="module")
def unbroken(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("unbroken")
    assert run_cli(*fit_arguments(models(), root)).code == 0
    return outcome(root)


class AnHourPasses(Callback):
    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step == 4:
            trainer.checkpoint_callback._saved_at -= 3600


@pytest.mark.parametrize(
    "options, steps",
    [
        ({"every_n_steps": 2}, [4, 6, 7]),
        ({"every_n_steps": 5, "every_n_epochs": 1, "keep": 9}, [3, 5, 6, 7]),
        ({"every_n_steps": None, "every_n_minutes": 59}, [4, 7]),
        ({"every_n_steps": None, "every_n_minutes": 119}, [7]),
    ],
)
def test_when_it_saves_and_what_it_keeps(models, tmp_path, options, steps):
    data = {"global_batch_size": 2, "synthetic": {"count": 6, "length": 40}}
    fit(models(), "synthetic", tmp_path, data=data, max_steps=7, callbacks=[AnHourPasses(), Checkpointer(options)])
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [f"step-{n:06d}" for n in steps]


def test_a_checkpoint_is_a_stock_adapter_without_pickle(trained, models, mixed):
    folder = trained / "checkpoints/step-000001"
    assert sorted(path.name for path in folder.iterdir()) == FILES
    for path in folder.glob("*.json"):
        assert isinstance(json.loads(path.read_text()), dict)
    names = set(weights(folder))
    assert all(".lora_" in name for name in names)
    with safe_open(folder / "optimizer.safetensors", "pt") as file:
        assert set(file.keys()) == {f"{name}:{key}" for name in names for key in ("step", "exp_avg", "exp_avg_sq")}
    with torch.no_grad():  # every step has all the rows, so this is the loss of step 2
        loss = float(stock_loss(stock_model(models(), folder), models(), mixed[1]))
    first, second = (line["train/loss"] for line in history(trained))
    assert loss == pytest.approx(second, rel=1e-5) and loss != pytest.approx(first, rel=1e-3)


def test_weights_only(models, tmp_path):
    arguments = fit_arguments(models(), tmp_path, {"checkpoint.weights_only": True, "trainer.max_steps": 2})
    assert run_cli(*arguments).code == 0
    assert not (tmp_path / "checkpoints/step-000002/optimizer.safetensors").exists()
    result = outcome(tmp_path)
    shutil.rmtree(tmp_path / "adapter")
    assert run_cli(*arguments).code == 0 and outcome(tmp_path) == result
    refused = run_cli(*arguments, "--trainer.max_steps=3")
    assert refused.code == 1 and "holds weights only" in refused.err


def test_a_kill_during_a_save_leaves_the_one_before(models, tmp_path, unbroken):
    def die_before_the_last_file(module):
        checkpoint_format.file_digest = lambda path: os.kill(os.getpid(), signal.SIGKILL)

    arguments = fit_arguments(models(), tmp_path, {"checkpoint.keep": 1})
    assert run_cli(*arguments, prepare=during_step(3, die_before_the_last_file)).code == -signal.SIGKILL
    assert saved_steps(tmp_path) == [2] and (tmp_path / "checkpoints/.step-000004.draft").is_dir()
    assert "after step 2" in run_cli(*arguments).out
    assert outcome(tmp_path) == unbroken and os.listdir(tmp_path / "checkpoints") == ["step-000006"]


@pytest.fixture
def fill_disk(tmp_path):
    """Gives two functions: one for the run to call, that leaves room for no checkpoint, and one that makes room."""
    disk = tmp_path / "checkpoints"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", disk], capture_output=True).returncode:
        yield lambda module: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)), lambda: None
        return
    ballast = disk / "ballast"
    yield (
        lambda module: module.global_rank or ballast.write_bytes(bytes(shutil.disk_usage(disk).free - 30_000)),
        ballast.unlink,
    )
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_stops_all_ranks_and_leaves_the_one_before(models, tmp_path, fill_disk, unbroken):
    fill, make_room = fill_disk
    arguments = fit_arguments(models(), tmp_path, {"checkpoint.keep": 1})
    for rank in run_ranks(*arguments, prepare=during_step(3, fill)):
        assert rank.code == 1 and "Traceback" not in rank.err
        assert "Cannot save" in rank.err and "step-000004" in rank.err and "Free some space" in rank.err
    assert Checkpointer.newest(tmp_path).name == "step-000002" and not any(tmp_path.glob("checkpoints/.*"))
    make_room()
    assert "after step 2" in run_cli(*arguments).out and saved_steps(tmp_path) == [6]


def test_a_damaged_newest_is_named_and_the_one_before_is_used(models, tmp_path, unbroken):
    arguments = fit_arguments(models(), tmp_path)
    run_cli(*arguments, prepare=during_step(5, lambda module: os.kill(os.getpid(), signal.SIGKILL)))
    path = tmp_path / "checkpoints/step-000004/optimizer.safetensors"
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)
    out = run_cli(*arguments).out
    assert "step-000004 is damaged" in out and str(path) in out and "after step 2" in out
    assert outcome(tmp_path) == unbroken and len(list(tmp_path.glob("checkpoints/step-000004.set-aside-*"))) == 1


@pytest.mark.parametrize("name", FILES)
def test_a_missing_or_cut_file_is_named(run, name, capsys):
    (run / "checkpoints/step-000002" / name).unlink()
    assert Checkpointer.newest(run).name == "step-000001" and name in capsys.readouterr().out
    os.truncate(run / "checkpoints/step-000001" / name, 40)
    with pytest.raises(UserError, match=f"(?s)step-000001/{name}.*No checkpoint is whole"):
        Checkpointer.newest(run)


def test_a_missing_trainable_tensor_is_an_error(run, models, mixed):
    folder = run / "checkpoints/step-000002"
    snapshot = read_checkpoint(folder)
    name, _ = snapshot.weights.popitem()
    write_checkpoint(folder, snapshot)
    with pytest.raises(UserError, match=f"lacks 1 of the tensors.*{name}"):
        fit(models(), mixed[0], run, ADAM, ckpt_path=folder, max_steps=3)


def test_a_newer_format_is_refused_and_not_passed_over(run):
    path = run / "checkpoints/step-000002/state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(UserError, match="format version 3; this release reads up to 2"):
        Checkpointer.newest(run)


def test_a_pickled_checkpoint_is_not_opened(models, mixed, tmp_path):
    torch.save({"state_dict": {}}, tmp_path / "old.ckpt")
    with pytest.raises(UserError, match="is not a checkpoint folder"):
        fit(models(), mixed[0], tmp_path, ckpt_path=tmp_path / "old.ckpt")


def test_a_checkpoint_replaces_the_link_to_one_again_and_again(run):
    last = run / "checkpoints/last.ckpt"
    last.symlink_to("step-000001")
    for _ in "12":
        write_checkpoint(last, read_checkpoint(run / "checkpoints/step-000002"))
    assert sorted(os.listdir(last.parent)) == ["last.ckpt", "step-000001", "step-000002"]
    assert (
        read_checkpoint(last).state["step"] == 2 and read_checkpoint(last.with_name("step-000001")).state["step"] == 1
    )


def mutated(content, chance):
    """Damages the bytes, or removes or retypes one value at any depth."""
    if chance.random() < 0.25:
        place = chance.randrange(len(content) - 2)
        return content[:place] + chance.choice([b"", b"\xff\0" + content[place:], b"[" * 9999 + content[place:]])
    whole = node = json.loads(content)
    while True:
        key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and chance.random() < 0.6):
            break
        node = node[key]
    old = node.pop(key)
    if isinstance(node, dict) and chance.random() < 0.85:
        values = [None, True, -1, 0, 2.5, "", "(", [], [None], ["x"], {}, {"x": None}, {"x": {"y": 1}}]
        node[key] = chance.choice([value for value in values if value != old])
    return json.dumps(whole).encode()


@pytest.mark.parametrize("name", ["state.json", "vl_lightning.json", "adapter_config.json"])
def test_every_change_to_a_checkpoint_is_our_error(run, name):
    folder, chance = run / "checkpoints/step-000002", random.Random(0)
    content = (folder / name).read_bytes()
    for _ in range(200):
        (folder / name).write_bytes(mutated(content, chance))
        with pytest.raises(UserError, match=name):
            read_checkpoint(folder)


@pytest.mark.parametrize("name", ["vl_lightning.json", "adapter_config.json"])
def test_a_changed_adapter_is_used_or_gives_our_error(run, name):
    """No checksum guards a folder that is given as the model."""
    folder, chance, escaped = run / "checkpoints/step-000002", random.Random(0), []
    content = (folder / name).read_bytes()
    for _ in range(60):
        (folder / name).write_bytes(changed := mutated(content, chance))
        try:
            with suppress(UserError):
                tuning = VLModule(folder).tuning
                tuning.targets.apply(skeleton(tuning.spec))
                tuning.description(RunFolder(run), {})
        except Exception as error:
            before, after = json.loads(content), json.loads(changed)
            escaped.append(({key: after.get(key) for key in before if before[key] != after.get(key)}, repr(error)))
    assert not escaped, "\n".join(map(str, escaped))

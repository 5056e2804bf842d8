"""A checkpoint from any strategy and device count resumes under any other."""

import pytest
import runs
import torch
from chats import stock_loss, stock_model
from commands import run_cli
from safetensors.torch import load_file
from strategy_runs import EVERY_PART, assert_same, devices, fit, launch, make_strategy

from vl_lightning import Checkpointer, LoRA
from vl_lightning.export.folder import export

pytestmark = pytest.mark.slow
DATA = {"global_batch_size": 3}
SCHEDULE = {"scheduler": {"name": "cosine", "warmup": 0}}
# Adam's default epsilon would blow the rounding noise of a gradient that is truly zero up into a whole step.
ADAMW = EVERY_PART | SCHEDULE | {"optimizer": {"name": "adamw", "lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}}
MOMENTUM = EVERY_PART | SCHEDULE | {"optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9}}
# Each strategy reads and writes. Three ranks divide few of the tensors' sizes.
CHAIN = [
    ("one", 1),
    ("zero3", 3),
    ("fsdp", 3),
    ("zero2", 3),
    ("ddp", 2),
    ("zero3_offload", 2),
    ("zero2", 2),
    ("one", 1),
]


def checkpoint(root, step):
    return root / "checkpoints" / f"step-{step:06}"


class StopAfter(runs.L.Callback):
    """Unlike max_steps, this leaves the schedule as it is."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop |= trainer.global_step >= self.step


@pytest.mark.parametrize(("model", "chain"), [(ADAMW, CHAIN), (MOMENTUM, CHAIN[:5])], ids=["adamw", "momentum"])
def test_a_run_handed_from_strategy_to_strategy_equals_the_unbroken_one(model, chain, models, mixed, tmp_path):
    unbroken = fit("one", models(), mixed[0], tmp_path / "unbroken", model, DATA, max_steps=len(chain))
    root = tmp_path / "handed"
    for done, (strategy, ranks) in enumerate(chain):
        options = {"max_steps": len(chain), "accumulate_grad_batches": 1 + done % 2, "callbacks": [StopAfter(done + 1)]}
        options |= {"ckpt_path": checkpoint(root, done) if done else None} | ({"ranks": ranks} if ranks > 1 else {})
        run = fit(strategy, models(), mixed[0], root, model, DATA, **options)
        assert run.column("step") == list(range(1, done + 2))
    assert_same(run, unbroken)
    states = [
        load_file(checkpoint(root, len(chain)) / "optimizer.safetensors") for root in (root, tmp_path / "unbroken")
    ]
    assert runs.distance(*states) < 1e-3


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3"])
def test_the_same_layout_resumes_bit_for_bit(strategy, models, mixed, tmp_path):
    """In bf16, where ZeRO's master weights hold more than the model's do."""
    model = ADAMW | {"lora": LoRA(r=3, dropout=0.1, parts=["language", "vision"])}
    options = {"max_steps": 3, "precision": "bf16-mixed", "save_every": 2}
    fit(strategy, models(), mixed[0], tmp_path / "a", model, DATA, **options)
    fit(strategy, models(), mixed[0], tmp_path / "b", model, DATA, ckpt_path=checkpoint(tmp_path / "a", 2), **options)
    for name in ("adapter_model.safetensors", "optimizer.safetensors"):
        torch.testing.assert_close(*(load_file(checkpoint(tmp_path / r, 3) / name) for r in "ab"), rtol=0, atol=0)


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_fp16_supported(), reason="DeepSpeed refuses fp16 on this processor")
def test_fp16_overflows_skip_steps_and_the_loss_scale_is_restored(models, mixed, tmp_path):
    options = {"precision": "16-mixed", "zero": {"initial_scale_power": 30, "hysteresis": 1}}
    first = fit("zero3", models(), mixed[0], tmp_path, ADAMW, DATA, **options)
    assert runs.distance(first.weights, first.ranks[0]["start"]) == 0
    options |= {"max_steps": 3, "ckpt_path": checkpoint(tmp_path, 2)}
    resumed = fit("zero2", models(), mixed[0], tmp_path, ADAMW, DATA, **options)
    assert [resumed.ranks[0][key]["scale"] for key in ("first_loss_scale", "loss_scale")] == [2**28, 2**27]


def test_stock_loads_the_export_of_a_zero3_checkpoint(models, mixed, tmp_path):
    run = fit("zero3", models(), mixed[0], tmp_path, EVERY_PART, save_every=1)
    export(checkpoint(tmp_path, 1), tmp_path / "peft")
    export(checkpoint(tmp_path, 1), tmp_path / "merged", merge=True)
    for model in (stock_model(models(), tmp_path / "peft"), stock_model(tmp_path / "merged")):
        assert stock_loss(model, models(), mixed[1]).item() == pytest.approx(run.column("train/loss")[1], rel=1e-5)


def test_a_random_base_does_not_move_to_zero_3(models, tmp_path):
    arguments = ["fit", "--model.name_or_path", models(), "--model.random_weights=true", "--data.train=synthetic"]
    arguments += ["--data.synthetic.count=2", "--trainer.default_root_dir", tmp_path, "--trainer.accelerator=cpu"]
    assert run_cli(*arguments).code == 0
    assert (
        "the random base" in run_cli(*arguments, "--trainer.max_epochs=2", "--trainer.strategy=deepspeed_stage_3").err
    )


def weights_after_fit(name, base, rows, root):
    """The loss falls, so the first step is the best by `max`."""
    callbacks = [Checkpointer({"monitor": "val/loss", "mode": "max"})]
    options = {"strategy": make_strategy(name), "devices": devices(name), "callbacks": callbacks}
    module = runs.fit(base, rows, root, data={"val": rows}, max_steps=3, **options)
    return module.state_dict()


@pytest.mark.parametrize("name", ["zero3", "fsdp"])
def test_sharded_ranks_are_left_with_the_best_weights(name, models, mixed, tmp_path):
    left, _ = launch(name, weights_after_fit, models(), mixed[0], tmp_path)
    best = runs.weights(tmp_path / "checkpoints/step-000001")
    assert runs.distance(left, best) == runs.distance(runs.weights(tmp_path / "adapter"), best) == 0

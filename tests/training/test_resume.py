"""A resumed run equals an unbroken one."""

import json
import math
import multiprocessing
import shutil

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from runs import distance, fit, history, weights
from short_runs import outcome, saved_steps

from vl_lightning import Checkpointer, UserError

MODEL = {
    "lora": {"r": 2, "dropout": 0.2},
    "optimizer": {"name": "adamw", "lr": 0.01},
    "scheduler": {"name": "cosine", "warmup": 2},
}
EVERY_STEP = {"every_n_steps": 1, "keep": 99}
# At this rate the validation loss goes up and down.
UNSTEADY = MODEL | {"optimizer": {"name": "adamw", "lr": 0.3}, "scheduler": {"name": "constant", "warmup": 0}}


class Recorder(Callback):
    def __init__(self):
        self.packs, self.validated = [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        rows, rate = [row.number for row in batch.pack.rows], trainer.optimizers[0].param_groups[0]["lr"]
        self.packs.append((trainer.global_step, trainer.current_epoch, rows, rate))

    def on_validation_end(self, trainer, module):
        self.validated.append(trainer.global_step)


@pytest.fixture
def train(models, mixed, tmp_path):
    """Eight rows in steps of three: an epoch has three steps, and the last is short."""

    def run(name, callback, model=MODEL, data=(), ckpt_path=None, **options):
        recorder, others = Recorder(), options.pop("others", [])
        options = {"max_steps": 7, "accumulate_grad_batches": 2, "callbacks": [recorder, *others, callback]} | options
        data = {"global_batch_size": 3} | dict(data)
        recorder.module = fit(models(), mixed[0], tmp_path / name, model, data, ckpt_path, **options)
        return recorder

    return run


def killed_after(step, run):
    """A copy of the run, as a kill soon after that step's save leaves it."""
    copy = shutil.copytree(run, run.with_name(f"from-{step}"), ignore=shutil.ignore_patterns("adapter"))
    for later in saved_steps(copy):
        if later > step:
            shutil.rmtree(copy / f"checkpoints/step-{later:06d}")
    return copy


@pytest.mark.slow
@pytest.mark.parametrize(
    "limits, validated, stops",
    [
        ({"max_steps": 7, "val_check_interval": 2}, [2, 4, 6, 7], [3, 4, 6]),
        ({"max_steps": -1, "max_epochs": 3}, [3, 6, 9], [2, 3]),
    ],
)
def test_resume_is_exact_in_mid_epoch_and_at_its_end(train, mixed, tmp_path, limits, validated, stops):
    data = {"num_workers": 2, "val": mixed[0]}
    others = set(multiprocessing.active_children())
    whole = train("whole", Checkpointer(EVERY_STEP), data=data, **limits)
    assert whole.validated == validated and set(multiprocessing.active_children()) <= others
    epochs = [[row for _, epoch, rows, _ in whole.packs if epoch == n for row in rows] for n in (0, 1)]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == list(range(8))
    for step in stops:
        run = killed_after(step, tmp_path / "whole")
        rest = train(run.name, Checkpointer(EVERY_STEP), data=data, ckpt_path=Checkpointer.newest(run), **limits)
        assert rest.packs == [pack for pack in whole.packs if pack[0] >= step]
        assert rest.validated == [later for later in validated if later > step]
        assert outcome(run) == outcome(tmp_path / "whole")


def test_resume_with_another_accumulation(train, tmp_path):
    model = MODEL | {"lora": {"r": 2}, "optimizer": {"name": "sgd", "lr": 0.3, "momentum": 0.9}}
    train("whole", Checkpointer(EVERY_STEP), model)
    run = killed_after(4, tmp_path / "whole")
    rest = train(run.name, Checkpointer(), model, ckpt_path=Checkpointer.newest(run), accumulate_grad_batches=3)
    assert [pack[0] for pack in rest.packs] == [4] * 3 + [5] * 3 + [6] * 3
    start = weights(run / "checkpoints/step-000004")
    assert distance(weights(run / "adapter"), weights(tmp_path / "whole/adapter"), start) < 1e-5


@pytest.mark.slow
def test_stock_checkpoints_by_steps_lose_no_validation(train, mixed, tmp_path):
    """ModelCheckpoint saves a step before it is validated, and the plateau schedule must still see that score."""
    plateau = {"name": "plateau", "warmup": 0, "patience": 0, "mode": "max"}
    options = {"model": MODEL | {"scheduler": plateau}, "data": {"val": mixed[0]}, "val_check_interval": 2}
    whole = train("whole", ModelCheckpoint(every_n_train_steps=1, save_top_k=-1, filename="{step}"), **options)
    assert [line["lr/lora"] for line in history(tmp_path / "whole")] == [0.01] * 4 + [0.005] * 2 + [0.0025]
    for step, validated in [(3, [4, 6, 7]), (4, [4, 6, 7]), (6, [6, 7])]:
        stock = ModelCheckpoint(every_n_train_steps=1, save_top_k=-1, filename="{step}")
        rest = train(f"{step}", stock, ckpt_path=tmp_path / f"whole/checkpoints/step={step}.ckpt", **options)
        assert rest.validated == validated
        assert rest.packs == [pack for pack in whole.packs if pack[0] >= step]
        assert outcome(tmp_path / f"{step}")[1] == outcome(tmp_path / "whole")[1]
        saved = sorted(path.name for path in (tmp_path / f"{step}/checkpoints").iterdir())
        assert saved == [f"step={later}.ckpt" for later in range(step + 1, 8)]


@pytest.mark.slow
@pytest.mark.parametrize("save_last", [True, "link"])
def test_stock_last_best_and_top_k(train, mixed, tmp_path, save_last):
    def stock():
        return ModelCheckpoint(filename="{step}", monitor="val/loss", save_top_k=2, save_last=save_last)

    model = MODEL | {"scheduler": {"name": "constant", "warmup": 0}}
    options = {"model": model, "data": {"val": mixed[0]}, "max_steps": -1}
    train("whole", stock(), max_epochs=3, **options)
    train("run", stock(), max_epochs=2, **options)
    rest = train("run", stock(), max_epochs=3, ckpt_path="last", **options)
    assert rest.packs[0][0] == 6 and outcome(tmp_path / "run") == outcome(tmp_path / "whole")
    folders = sorted((tmp_path / "run/checkpoints").iterdir())
    assert [folder.name for folder in folders] == ["last.ckpt", "step=6.ckpt", "step=9.ckpt"]
    assert all(".lora_" in name for folder in folders for name in weights(folder))
    trainer, losses = rest.module.trainer, [line.get("val/loss") for line in history(tmp_path / "run")]
    for path, loss in [(folders[1], losses[5]), ("best", losses[8])]:
        [scores] = trainer.validate(rest.module, rest.module.data, ckpt_path=path, verbose=False)
        assert scores["val/loss"] == pytest.approx(loss, rel=1e-6)


@pytest.mark.slow
def test_best_patience_and_plateau_survive_a_resume(train, mixed, tmp_path):
    """Told that a higher loss is better, both see step 1 as the best, and then wait."""
    keeping = {"every_n_steps": 1, "monitor": "val/loss", "mode": "max", "patience": 5, "use_best": True}
    plateau = {"name": "plateau", "warmup": 0, "patience": 1, "mode": "max"}
    options = {"model": MODEL | {"scheduler": plateau}, "data": {"val": mixed[0]}, "val_check_interval": 1}
    train("whole", Checkpointer(keeping | {"keep": 99}), max_steps=20, **options)
    assert [line["lr/lora"] for line in history(tmp_path / "whole")] == [0.01] * 3 + [0.005] * 2 + [0.0025]
    assert distance(weights(tmp_path / "whole/adapter"), weights(tmp_path / "whole/checkpoints/step-000001")) == 0
    for step in (4, 6):
        run = killed_after(step, tmp_path / "whole")
        checkpointer = Checkpointer(keeping | {"keep": 1})
        rest = train(run.name, checkpointer, ckpt_path=Checkpointer.newest(run), max_steps=20, **options)
        assert outcome(run) == outcome(tmp_path / "whole")
        assert rest.validated == list(range(step + 1, 7))
    assert saved_steps(tmp_path / "from-4") == [1, 6]
    [scores] = rest.module.trainer.validate(rest.module, rest.module.data, ckpt_path="best", verbose=False)
    assert scores["val/loss"] == pytest.approx(history(tmp_path / "whole")[0]["val/loss"], rel=1e-6)


@pytest.mark.parametrize("metric, pick", [("val/loss", min), ("val/token_accuracy", max)])
@pytest.mark.slow
def test_the_best_is_kept_by_any_metric(train, mixed, tmp_path, metric, pick):
    checkpointer = Checkpointer({"every_n_steps": 1, "keep": 1, "monitor": metric})
    train("run", checkpointer, UNSTEADY, {"val": mixed[0]}, val_check_interval=1)
    lines = history(tmp_path / "run")
    tied = [line for line in lines if line[metric] == pick(line[metric] for line in lines)]
    best = int(min(tied, key=lambda line: line["val/loss"])["step"])
    assert saved_steps(tmp_path / "run") == sorted({best, 7})
    assert Checkpointer.best_in(tmp_path / "run").name == f"step-{best:06d}"
    assert json.loads((tmp_path / "run/adapter/vl_lightning.json").read_text())["step"] == best


@pytest.mark.slow
def test_a_best_checkpoint_that_is_gone_is_replaced(train, mixed, tmp_path, capsys):
    keeping = {"every_n_steps": 1, "monitor": "val/loss", "mode": "max", "use_best": True}
    options = {"model": MODEL | {"scheduler": UNSTEADY["scheduler"]}, "data": {"val": mixed[0]}}
    train("run", Checkpointer(keeping), max_steps=2, val_check_interval=1, **options)
    shutil.rmtree(tmp_path / "run/checkpoints/step-000001")
    newest = Checkpointer.newest(tmp_path / "run")
    train("run", Checkpointer(keeping), max_steps=4, val_check_interval=1, ckpt_path=newest, **options)
    assert "The best checkpoint, of step 1, is not in" in capsys.readouterr().out
    assert json.loads((tmp_path / "run/adapter/vl_lightning.json").read_text())["step"] == 3


@pytest.mark.slow
def test_fp16_skips_go_on_and_the_scale_is_restored(train, tmp_path):
    def fp16():  # given as a string, Lightning would swap it for bf16 on a CPU
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-10, growth_interval=3)
        return [MixedPrecision("16-mixed", "cpu", scaler)]

    train("whole", Checkpointer(EVERY_STEP), plugins=fp16())
    skipped = [not math.isfinite(line["train/grad_norm"]) for line in history(tmp_path / "whole")]
    assert skipped == [True] * 2 + [False] * 5
    run = killed_after(4, tmp_path / "whole")
    rest = train(run.name, Checkpointer(), ckpt_path=Checkpointer.newest(run), plugins=fp16())
    assert rest.module.placement.loss_scale == {"scale": 2.0**11, "good_steps": 2}
    assert outcome(run)[1] == outcome(tmp_path / "whole")[1]


class Poison(Callback):
    """In step 2, spoils one pack's activations, or a gradient alone."""

    def __init__(self, what):
        self.what, self.rows = what, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 1 and (self.what == "gradient" or batch_idx % 2):
            self.rows += [row.number for row in batch.pack.rows]
            if self.what == "loss":
                module.model.model.language_model.norm.register_forward_hook(lambda _, inputs, out: out * math.nan)
            else:
                trainer.optimizers[0].param_groups[0]["params"][0].register_hook(lambda grad: grad + math.inf)


@pytest.mark.parametrize("what, stock", [("loss", False), ("gradient", False), ("gradient", True)])
def test_a_non_finite_step_names_its_rows_and_is_not_saved(train, tmp_path, what, stock):
    poison = Poison(what)
    saver = ModelCheckpoint(every_n_train_steps=1, save_on_exception=True) if stock else Checkpointer(EVERY_STEP)
    with pytest.raises(UserError, match=f"The {what} is not finite in step 2") as caught:
        train("run", saver, others=[poison])
    assert [n for n in range(8) if f"train.jsonl:{n + 1}" in str(caught.value)] == sorted(poison.rows)
    [folder] = (tmp_path / "run/checkpoints").iterdir()
    assert json.loads((folder / "state.json").read_text())["step"] == 1
    assert not (tmp_path / "run/adapter").exists()


def test_weights_that_overflow_in_a_finite_step_are_not_saved(train, tmp_path):
    model = {"optimizer": {"name": "sgd", "lr": 1e38, "weight_decay": 1e38}}
    with pytest.raises(UserError, match="Cannot save .* is not finite"):
        train("run", Checkpointer(EVERY_STEP), model)
    assert saved_steps(tmp_path / "run") == []

"""Ordinary Lightning: subclasses, their own optimizers, stock callbacks and the Tuner."""

import json

import pytest
import torch
import yaml
from commands import run_cli
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from runs import SGD, distance, history, trainer, weights
from safetensors.torch import load_file
from short_runs import fit_arguments
from strategy_runs import devices, launch, make_strategy
from torch import nn
from torchmetrics import MeanMetric

from vl_lightning import Checkpointer, Term, UserError, VLDataModule, VLModule, load


class WithProbe(VLModule):
    """Has a layer, a bare parameter and a buffer of its own, and both ways to add to the loss."""

    def __init__(self, pull: float = 0.5, **kwargs):
        super().__init__(**kwargs)
        self.pull, self.scale = pull, nn.Parameter(torch.ones(3))
        self.register_buffer("packs_seen", torch.zeros(()))
        self.probe = nn.Linear(32, 1)
        nn.init.constant_(self.probe.weight, 0.01), nn.init.zeros_(self.probe.bias)

    def terms(self, batch, outputs):
        errors = (self.probe(outputs.hidden[[row.end for row in batch.pack.rows]])[:, 0] - 1) ** 2
        return super().terms(batch, outputs) | {"probe": Term(errors, [1] * len(errors), batch.step.rows, 0.01)}

    def training_step(self, batch, batch_idx):
        self.packs_seen += 1
        penalty = self.pull * self.scale.square().sum()
        self.log("train/penalty", penalty)
        return super().training_step(batch, batch_idx)["loss"] + penalty

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val/pack_rows", float(len(batch.pack.rows)))


def run(module, mixed, root, ckpt_path=None, saving=None, extra=(), **options):
    data = VLDataModule(mixed[0], mixed[0], global_batch_size=4, num_workers=0)
    own = [Checkpointer(saving or {"every_n_steps": 1, "keep": 9}), *extra]
    trainer(root, callbacks=own, **{"max_steps": 4} | options).fit(module, data, ckpt_path=ckpt_path)
    return module


def everything(root):
    return weights(root / "adapter") | load_file(root / "adapter/module.safetensors")


@pytest.mark.slow
def test_own_parameters_train_and_are_saved_resumed_and_continued(models, mixed, tmp_path):
    def make(name=None):
        return WithProbe(
            name_or_path=name or models(), optimizer={"lr": 0.01, "head_lr": 0.1}, scheduler=SGD["scheduler"]
        )

    run(make(), mixed, tmp_path / "whole")
    saved, lines = everything(tmp_path / "whole"), history(tmp_path / "whole")
    assert saved["module.scale"][0] == pytest.approx(0.6, abs=0.01) and saved["module.packs_seen"] == 4
    assert saved["module.probe.bias"] != 0 and lines[0]["lr/head"] == 0.1
    assert lines[0]["train/penalty"] == 1.5 and lines[-1]["val/pack_rows"] == 4
    first = lines[0]
    assert first["train/total_loss"] == pytest.approx(first["train/loss"] + 0.01 * first["train/probe"] + 1.5)
    assert "train/penalty" in (tmp_path / "whole/report.html").read_text()

    run(make(), mixed, tmp_path / "resumed", tmp_path / "whole/checkpoints/step-000001")
    assert distance(everything(tmp_path / "resumed"), saved) == 0
    run(make(tmp_path / "whole/adapter"), mixed, tmp_path / "continued", max_steps=1)
    assert history(tmp_path / "continued")[0]["train/penalty"] == pytest.approx(
        0.5 * saved["module.scale"].square().sum()
    )
    assert load(tmp_path / "whole/adapter").ask("Hi", max_new_tokens=2)


def probe_on_ranks(name, base, mixed, root, ckpt_path=None):
    module = WithProbe(
        0.1, name_or_path=base, optimizer={"name": "sgd", "lr": 0.2, "momentum": 0.9}, scheduler=SGD["scheduler"]
    )
    run(module, mixed, root, ckpt_path, max_steps=2, strategy=make_strategy(name), devices=devices(name))
    weight = module.probe.weight
    return module.placement.share(weight).numel()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "zero3", "fsdp"])
def test_own_parameters_are_sharded_and_resume_anywhere(name, models, mixed, tmp_path):
    probe_on_ranks("one", models(), mixed, tmp_path / "one")
    held = launch(name, probe_on_ranks, models(), mixed, tmp_path / "two", tmp_path / "one/checkpoints/step-000001")
    assert distance(everything(tmp_path / "two"), everything(tmp_path / "one")) < 1e-4
    assert sum(held) == 64 if name == "ddp" else sum(held) <= 32


class OwnOptimizer(VLModule):
    make_scheduler = None

    def configure_optimizers(self):
        optimizer = torch.optim.RMSprop([item for item in self.parameters() if item.requires_grad], lr=0.008)
        return (
            {"optimizer": optimizer, "lr_scheduler": self.make_scheduler(optimizer)}
            if self.make_scheduler
            else optimizer
        )

    def training_step(self, batch, batch_idx):
        self.tokens = getattr(self, "tokens", None) or MeanMetric()
        self.tokens(float(len(batch.pack.input_ids)))
        self.log("tokens", self.tokens, metric_attribute="tokens")
        return -self.network(pack=batch.pack).log_probs.mean()


schedulers = torch.optim.lr_scheduler


@pytest.mark.parametrize(
    ("make", "rates"),
    [
        (None, [8, 8, 8, 8, 8, 8]),
        (lambda it: {"scheduler": schedulers.MultiStepLR(it, [1, 4], 0.5), "interval": "step"}, [8, 4, 4, 4, 2, 2]),
        pytest.param(lambda it: schedulers.StepLR(it, 1, 0.5), [8, 8, 4, 4, 2, 2], marks=pytest.mark.slow),
        pytest.param(
            lambda it: {"scheduler": schedulers.ReduceLROnPlateau(it, "max", 0.5, 0), "monitor": "val/loss"},
            [8, 8, 8, 8, 4, 4],
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.slow
def test_an_own_optimizer_and_step_train_and_resume(make, rates, models, mixed, tmp_path):
    for name, start in [("whole", None), ("resumed", tmp_path / "whole/checkpoints/step-000003")]:
        module = OwnOptimizer(models())
        module.make_scheduler = make
        run(module, mixed, tmp_path / name, start, max_steps=6)
    lines = history(tmp_path / "whole")
    assert [round(1000 * line["lr/group0"]) for line in lines] == rates
    assert lines[-1]["train/loss"] < lines[0]["train/loss"] and lines[0]["tokens"] > 100
    assert distance(weights(tmp_path / "resumed/adapter"), weights(tmp_path / "whole/adapter")) == 0


def test_ema_is_what_is_validated_and_saved_and_it_resumes(models, mixed, tmp_path):
    def averaged(name, start=None):
        return run(
            VLModule(models(), **SGD), mixed, tmp_path / name, start, extra=[callbacks.EMAWeightAveraging(decay=0.75)]
        )

    run(VLModule(models(), **SGD), mixed, tmp_path / "plain")
    expected, *later = (weights(folder) for folder in sorted((tmp_path / "plain/checkpoints").iterdir()))
    for step in later:
        expected = {name: 0.75 * value + 0.25 * step[name] for name, value in expected.items()}
    module = averaged("ema")
    assert (
        distance(weights(tmp_path / "ema/adapter"), expected) < 1e-5 and distance(module.state_dict(), expected) < 1e-5
    )
    [scores] = trainer(tmp_path / "again").validate(
        VLModule(tmp_path / "ema/adapter"), VLDataModule(val=mixed[0], num_workers=0)
    )
    assert history(tmp_path / "ema")[-1]["val/loss"] == pytest.approx(scores["val/loss"], rel=1e-5)
    averaged("resumed", tmp_path / "ema/checkpoints/step-000003")
    assert distance(weights(tmp_path / "resumed/adapter"), weights(tmp_path / "ema/adapter")) == 0


@pytest.mark.slow
def test_lr_find_suggests_a_rate_and_leaves_no_trace(models, mixed, tmp_path):
    module, data = VLModule(models()), VLDataModule(mixed[0], global_batch_size=2, num_workers=0)
    own = trainer(tmp_path / "tuned", max_epochs=7, accumulate_grad_batches=2, limit_train_batches=4, max_steps=3)
    finder = Tuner(own).lr_find(module, datamodule=data, num_training=20, min_lr=1e-5, early_stop_threshold=None)
    assert len(finder.results["loss"]) == 20 and module.lr == finder.suggestion() == module.hparams.optimizer["lr"]
    own.fit(module, data)
    fresh = trainer(tmp_path / "fresh", accumulate_grad_batches=2, max_steps=3)
    fresh.fit(VLModule(models(), optimizer={"lr": module.lr}), data)
    assert distance(weights(tmp_path / "tuned/adapter"), weights(tmp_path / "fresh/adapter")) == 0


@pytest.mark.parametrize(
    "callback",
    [
        callbacks.GradientAccumulationScheduler({0: 2}),
        callbacks.StochasticWeightAveraging(0.1),
        callbacks.LearningRateFinder(),
    ],
    ids=lambda callback: type(callback).__name__,
)
def test_a_callback_that_cannot_work_is_refused_with_the_reason(callback, models, mixed, tmp_path):
    module = VLModule(models())
    with pytest.raises(UserError, match=f"{type(callback).__name__} cannot be used here: .{{20}}"):
        run(module, mixed, tmp_path, extra=[callback])
    assert not hasattr(module, "network")


def test_loggers_get_the_settings(models, mixed, tmp_path):
    module = VLModule(models(), lora={"r": 3}, optimizer={"lr": 0.02})
    run(
        module,
        mixed,
        tmp_path,
        max_steps=1,
        logger=CSVLogger(tmp_path, "csv", ""),
        extra=[callbacks.LearningRateMonitor()],
    )
    logged = yaml.safe_load((tmp_path / "csv/hparams.yaml").read_text())
    assert (logged["lora"]["r"], logged["optimizer"]["lr"], logged["data"]["global_batch_size"]) == (3, 0.02, 4)
    assert logged["objective"]["class_path"].endswith("SFT") and logged["data"]["train"] == [mixed[0]]


def test_a_live_module_answers_as_its_adapter_does_also_in_mid_fit(models, mixed, tmp_path):
    question, said = {"question": "What?", "images": mixed[1][0]["images"], "max_new_tokens": 6}, []

    def ask(trainer, module, *_):
        said.append(load(module).ask(**question))
        assert module.network.training

    module = VLModule(models(), **SGD)
    with pytest.raises(UserError, match="no weights until"):
        load(module)
    run(module, mixed, tmp_path, extra=[callbacks.LambdaCallback(on_train_batch_end=ask)])
    assert load(module).model is module.model and said[0] != said[-1]
    assert load(module).ask(**question) == load(tmp_path / "adapter").ask(**question) == said[-1]


@pytest.mark.slow
def test_the_command_takes_a_subclass_by_flag_or_config(models, tmp_path):
    result = run_cli(
        *fit_arguments(models(), tmp_path, {"model": "test_subclasses.WithProbe", "model.init_args.pull": 2})
    )
    assert result.code == 0, result.err
    assert history(tmp_path)[0]["train/penalty"] == 6
    assert "after step 6" in run_cli("fit", "--config", tmp_path / "config.yaml", "--trainer.max_steps=7").out

    (tmp_path / "own.yaml").write_text(
        json.dumps({"model": {"class_path": "test_subclasses.WithProbe", "init_args": {"pull": 3}}})
    )
    result = run_cli(
        *fit_arguments(models(), tmp_path / "b", {"trainer.max_steps": 1}), "--config", tmp_path / "own.yaml"
    )
    assert result.code == 0 and history(tmp_path / "b")[0]["train/penalty"] == 9
    assert "must name a subclass of vl_lightning.VLModule" in run_cli("fit", "--model", "pathlib.Path").err

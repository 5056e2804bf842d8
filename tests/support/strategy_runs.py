"""The same run under any strategy, and what it leaves to compare."""

from dataclasses import dataclass

import pytest
import runs
import torch
from lightning.pytorch import Callback
from ranks import on_ranks

from vl_lightning import Checkpointer, FSDP2Strategy, LoRA, ZeroStrategy

EVERY_PART = {"lora": LoRA(r=3, alpha=3, parts=["language", "vision"]), "train": ["merger"]}
# By default ZeRO-3 keeps small tensors whole, and here all tensors are small.
_RELEASE = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
_BUCKETS = {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000}


def make_strategy(name, **options):
    if name in ("one", "ddp", "fsdp") or not isinstance(name, str):
        return FSDP2Strategy() if name == "fsdp" else "auto" if name == "one" else name
    if name.endswith(".json"):
        return ZeroStrategy(config=name)
    strategy = ZeroStrategy(stage=int(name[4]), offload=name.endswith("offload"), **_BUCKETS | options)
    strategy.config["zero_optimization"] |= _RELEASE
    return strategy


def devices(name):
    return 1 if name == "one" else torch.distributed.get_world_size()


def launch(name, function, *args, ranks=2, **kwargs):
    """Each rank's result of function(name, ...)."""
    if name == "one":
        return [function(name, *args, **kwargs)]
    return on_ranks(ranks, function, name, *args, **kwargs)


def held_values(tensor):
    """How many of the tensor's values this rank stores."""
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local.numel() + (tensor.ds_tensor.numel() if hasattr(tensor, "ds_tensor") else 0)


class Probe(Callback):
    def __init__(self):
        self.packs = []

    def on_train_start(self, trainer, module):
        self.start, self.first_loss_scale = module.state_dict(), module.placement.loss_scale

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        pack = batch.pack
        hits = sum(item.features is not None for item in pack.media)
        facts = {"rows": len(pack.rows), "media": len(pack.media), "hits": hits, "shared": pack.visibility.has_shared}
        self.packs.append(facts | {"targets": {name for row in pack.rows for name in row.targets}})

    def on_train_end(self, trainer, module):
        self.held = sum(map(held_values, module.parameters()))
        self.buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        self.loss_scale = module.placement.loss_scale


@dataclass
class Run:
    weights: dict
    history: list
    ranks: list
    """Each rank's Probe."""

    def column(self, name):
        return [line[name] for line in self.history]


def fit_here(name, base, train, root, model=(), data=(), zero=(), save_every=None, **options):
    probe = Probe()
    callbacks = [probe, Checkpointer({"every_n_steps": save_every, "keep": 99}), *options.pop("callbacks", [])]
    options = {"max_steps": 2, "strategy": make_strategy(name, **dict(zero)), "devices": devices(name)} | options
    runs.fit(base, train, root, model, data, callbacks=callbacks, **options)
    return {name: fact for name, fact in vars(probe).items() if not callable(fact)}


def fit(name, base, train, root, model=(), data=(), **options):
    """Two steps of plain SGD, unless told otherwise."""
    ranks = launch(name, fit_here, base, train, root, model, data, **options)
    return Run(runs.weights(max((root / "checkpoints").iterdir())), runs.history(root), ranks)


def assert_same(run, expected, tolerance=1e-5):
    """The whole update, each tensor's own update, and each step's loss and gradient norm."""
    start = expected.ranks[0]["start"]
    start = {name: start.get(name, start.get(f"heads.{name}")) for name in expected.weights}
    start = {name: value.float() for name, value in start.items() if value is not None}
    distance = runs.distance(run.weights, expected.weights, start)
    assert distance < tolerance, distance
    for name, value in start.items():
        error, update = run.weights[name] - expected.weights[name], expected.weights[name] - value
        assert error.float().norm() < 30 * tolerance * update.norm() + 1e-6 * (1 + value.norm()), name
    for name in ("train/loss", "train/grad_norm"):
        values = run.column(name)
        assert values == pytest.approx(expected.column(name)[-len(values) :], rel=tolerance)

"""Every strategy on two real ranks takes the steps of one process."""

import json

import pytest
import runs
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from ranks import on_ranks
from strategy_runs import EVERY_PART, assert_same, fit, held_values, launch, make_strategy

from vl_lightning import UserError, VLDataModule, VLModule, ZeroStrategy
from vl_lightning.strategies.placement import placement_of

slow = pytest.mark.slow
MODEL = EVERY_PART | {"activation_checkpointing": True}
# Three rows in four packs: in every step a rank has no row, and in the first a rank has only text.
DATA = {"global_batch_size": 3, "shuffle": False, "share_prefixes": False}
STEPS = {"max_steps": 3, "accumulate_grad_batches": 2}
OTHERS = ["ddp", "fsdp", "zero1", "zero2", "zero2_offload", "zero3_offload"]
TRANSFORMERS_JSON = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "none", "pin_memory": True},
        "overlap_comm": True,
        "sub_group_size": 1e3,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


@pytest.fixture(scope="module")
def reference(models, mixed, tmp_path_factory):
    done = {}

    def run(**options):
        key = str(options)
        if key not in done:
            root = tmp_path_factory.mktemp("one")
            done[key] = fit("one", models(), mixed[0], root, MODEL, DATA, **STEPS | options)
        return done[key]

    return run


@pytest.mark.parametrize("strategy", ["zero3", *(pytest.param(name, marks=slow) for name in OTHERS)])
def test_steps_equal_one_process(strategy, reference, models, mixed, tmp_path):
    run = fit(strategy, models(), mixed[0], tmp_path, MODEL, DATA, **STEPS)
    assert_same(run, reference())
    pairs = list(zip(*(rank["packs"] for rank in run.ranks), strict=True))
    assert any(first["media"] and not second["rows"] for first, second in pairs)
    assert any({bool(pack["media"]) for pack in pair if pack["rows"]} == {True, False} for pair in pairs)
    share = max(rank["held"] for rank in run.ranks) / reference().ranks[0]["held"]
    assert share < 0.52 if strategy.startswith(("fsdp", "zero3")) else share == 1


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3"])
def test_clipping_equals_one_process(strategy, reference, models, mixed, tmp_path):
    run = fit(strategy, models(), mixed[0], tmp_path, MODEL, DATA, gradient_clip_val=0.5, **STEPS)
    assert min(run.column("train/grad_norm")) > 0.5
    assert_same(run, reference(gradient_clip_val=0.5))


@slow
def test_a_json_written_for_transformers_works(reference, models, mixed, tmp_path):
    (tmp_path / "zero.json").write_text(json.dumps(TRANSFORMERS_JSON))
    run = fit(str(tmp_path / "zero.json"), models(), mixed[0], tmp_path, MODEL, DATA, gradient_clip_val=0.5, **STEPS)
    assert_same(run, reference(gradient_clip_val=0.5))


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3"])
def test_bf16_stays_close_and_keeps_rotary_frequencies(strategy, reference, models, mixed, tmp_path):
    options = STEPS | {"gradient_clip_val": 0.5, "precision": "bf16-mixed"}
    run, exact = fit(strategy, models(), mixed[0], tmp_path, MODEL, DATA, **options), reference(gradient_clip_val=0.5)
    assert run.column("train/loss") == pytest.approx(exact.column("train/loss"), rel=0.01)
    assert 1e-4 < runs.distance(run.weights, exact.weights, exact.ranks[0]["start"]) < 0.2
    assert {weight.dtype for weight in run.weights.values()} == {torch.float32}
    frequencies = {name: value for name, value in exact.ranks[0]["buffers"].items() if "inv_freq" in name}
    assert frequencies
    torch.testing.assert_close(
        {name: run.ranks[1]["buffers"][name] for name in frequencies}, frequencies, atol=0, rtol=0
    )


class _Loaded(Exception):
    pass


class _StopsAfterLoading(VLModule):
    def configure_model(self):
        model = self.placement.load(self.spec, torch.float32, None)
        shards = getattr(self.placement, "_shards", {})
        tensors = [shards.get(tensor, tensor) for tensor in model.parameters()]
        raise _Loaded(sum(map(held_values, tensors)))


def _values_after_loading(name, base, train, root):
    trainer = runs.trainer(root, strategy=make_strategy(name), devices=1 if name == "one" else 2, max_steps=1)
    with pytest.raises(_Loaded) as loaded:
        trainer.fit(_StopsAfterLoading(base), VLDataModule(train))
    return loaded.value.args[0]


@slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_the_base_loads_sharded(strategy, models, mixed, tmp_path):
    [whole] = launch("one", _values_after_loading, models("qwen3_vl_moe", True), mixed[0], tmp_path)
    assert max(launch(strategy, _values_after_loading, models("qwen3_vl_moe", True), mixed[0], tmp_path)) < 0.52 * whole


def _refusals(base, train, root):
    messages = []
    for kind in (DeepSpeedStrategy, ModelParallelStrategy):
        with pytest.raises(UserError) as refusal:
            runs.fit(base, train, root, strategy=kind())
        messages.append(str(refusal.value))
    with pytest.raises(UserError) as refusal:
        placement_of(FSDPStrategy())  # without a GPU, no Trainer takes it
    messages.append(str(refusal.value))
    for config in ({"train_batch_size": 8}, {"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, {}):
        with pytest.raises(UserError) as refusal:
            ZeroStrategy(config=config)
        messages.append(str(refusal.value))
    return messages


@slow
def test_refusals_name_the_line_to_change(models, mixed, tmp_path):
    [messages] = on_ranks(1, _refusals, models(), mixed[0], tmp_path)
    remedies = ["ZeroStrategy(stage=3)", "FSDP2Strategy()", "FSDP2Strategy()"]
    remedies += ["data.global_batch_size", "model.optimizer", "zero_optimization.stage"]
    for message, remedy in zip(messages, remedies, strict=True):
        assert remedy in message

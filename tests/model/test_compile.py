"""Compiled blocks. Most cases trace without generating C++, which takes half a minute for each kind of block."""

import pytest
import torch
from chats import chat, write_rows
from runs import assert_second_step_is_stock, distance, fit, weights
from strategy_runs import fit as fit_under
from strategy_runs import fit_here, launch
from torch._dynamo.utils import counters

from vl_lightning import LoRA
from vl_lightning.families import projection, stages
from vl_lightning.model import fusion
from vl_lightning.training import network_setup

pytestmark = pytest.mark.slow
UNCACHED = {"feature_cache": False}
TOWERS = ["language", "vision"]


def trace_only(patch):
    stock = torch.compile
    patch.setattr(
        torch, "compile", lambda *args, **kwargs: stock(*args, backend="aot_eager_decomp_partition", **kwargs)
    )
    fusion.compiled.cache_clear()


@pytest.fixture
def traced(monkeypatch):
    trace_only(monkeypatch)
    yield
    fusion.compiled.cache_clear()


def assert_all_compiled(module, kinds):
    verdicts = module.network.blocks.fusion.verdicts
    assert len(verdicts) == kinds and None not in verdicts.values()


def test_inductors_code_gives_the_stock_step_with_one_graph_for_each_stage(models, mixed, tmp_path):
    counters.clear()
    model = {"lora": LoRA(r=4, alpha=4), "compile": True, "activation_checkpointing": True}
    module = assert_second_step_is_stock(models(), *mixed, tmp_path, model, UNCACHED, accumulate_grad_batches=3)
    assert_all_compiled(module, 2)
    assert counters["stats"]["unique_graphs"] == 4  # for six packs of other lengths, and two layers and two blocks


@pytest.mark.parametrize(
    ("family", "model", "kinds"),
    [
        ("qwen2_vl", {"lora": LoRA(r=4, alpha=4, parts=TOWERS, modules=["q_proj", "fc1", "down_proj"])}, 2),
        ("qwen2_5_vl", {"lora": LoRA(r=4, alpha=8, parts=TOWERS, dora=True)}, 2),
        ("qwen3_5_moe", {"lora": LoRA(r=4, alpha=4)}, 3),
        ("smolvlm", {"lora": LoRA(r=4, alpha=4, parts=TOWERS)}, 2),
    ],
)
def test_each_kind_of_block_gives_the_stock_step(family, model, kinds, traced, models, mixed, tmp_path):
    assert_all_compiled(
        assert_second_step_is_stock(models(family), *mixed, tmp_path, model | {"compile": True}, UNCACHED), kinds
    )


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("int8", LoRA(r=4, modules=["q_proj", "o_proj", "down_proj"])),
        pytest.param("nf4", LoRA(r=4), marks=pytest.mark.release),
        pytest.param("int8", LoRA(r=4, dora=True), marks=pytest.mark.release),
        pytest.param("nf4", LoRA(r=4, dora=True), marks=pytest.mark.release),
    ],
    ids=["int8", "nf4", "int8 dora", "nf4 dora"],
)
def test_quantized_layers_give_the_eager_step(kind, lora, traced, models, tmp_path):
    base = models("qwen2_vl")  # its projections have biases
    path = write_rows(tmp_path / "rows.jsonl", [chat("Why?", "So."), chat("How so?", "Thus, and so.")])
    for name, compiled in [("eager", False), ("fused", True)]:
        model = {"lora": lora, "quantization": kind, "compile": compiled}
        module = fit(base, path, tmp_path / name, model, max_steps=2)
    assert_all_compiled(module, 1)
    assert distance(weights(tmp_path / "fused/adapter"), weights(tmp_path / "eager/adapter")) < 1e-4


def test_full_tuning_gives_the_eager_step(traced, models, mixed, tmp_path):
    eager, fused = (fit(models(), mixed[0], tmp_path / str(it), {"lora": None, "compile": it}) for it in (False, True))
    assert_all_compiled(fused, 2)
    assert distance(fused.state_dict(), eager.state_dict()) < 1e-4


def test_dropout_drops_its_share_and_recomputation_draws_the_same(traced, models, mixed, tmp_path):
    kept = [projection._dropped(torch.ones(400, 500), torch.nn.Dropout(0.3), torch.arange(400) * 7 + n) for n in (1, 2)]
    assert kept[0].mean() == pytest.approx(1, abs=0.01) and (kept[0] == 0).float().mean() == pytest.approx(
        0.3, abs=0.01
    )
    for first, second in [kept, (kept[0][1:], kept[0][:-1]), (kept[0][:, 1:], kept[0][:, :-1])]:
        assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.09, abs=0.005)

    for name, dropout, recomputed in [("kept", 0.3, False), ("recomputed", 0.3, True), ("none", 0.0, False)]:
        model = {"lora": LoRA(dropout=dropout), "compile": True, "activation_checkpointing": recomputed}
        assert_all_compiled(fit(models(), mixed[0], tmp_path / name, model, UNCACHED, max_steps=2), 2)
    kept, recomputed, none = (weights(tmp_path / name / "adapter") for name in ("kept", "recomputed", "none"))
    assert distance(recomputed, kept) < 1e-6 and distance(none, kept) > 0.05


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_faulty_block_runs_eagerly_with_one_line(fault, traced, models, mixed, tmp_path, monkeypatch, caplog):
    if fault == "wrong":  # in the LoRA path, which B = 0 would hide
        monkeypatch.setattr(projection, "_scaled_b", lambda layer: 3 * layer.lora_B["default"].weight)
    else:
        monkeypatch.setattr(stages, "_after_attention", lambda *_: print("cannot be traced") or 1 / 0)
    for name, compiled in [("fused", True), ("eager", False)]:
        fit(models(), mixed[0], tmp_path / name, {"compile": compiled}, max_steps=2)
    assert caplog.text.count("DecoderLayer runs uncompiled") == 1
    assert distance(weights(tmp_path / "fused/adapter"), weights(tmp_path / "eager/adapter")) < 1e-4


def test_auto_is_off_on_a_cpu(models, mixed, tmp_path, monkeypatch):
    monkeypatch.setattr(network_setup, "_WORTH_COMPILING", 0)
    assert fit(models(), mixed[0], tmp_path).network.blocks.fusion is None


def traced_fit(name, *args, **kwargs):
    with pytest.MonkeyPatch.context() as patch:
        trace_only(patch)
        counters.clear()
        fit_here(name, *args, **kwargs)
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(("name", "graphs"), [("ddp", 4), ("zero2", 4), ("fsdp", 4), ("zero3", 0)])
def test_each_strategy_compiles_or_falls_back(name, graphs, models, mixed, tmp_path):
    expected = fit_under("one", models(), mixed[0], tmp_path / "one")
    model = {"compile": True, "activation_checkpointing": True}
    assert launch(name, traced_fit, models(), mixed[0], tmp_path / "two", model, UNCACHED) == [graphs] * 2
    assert distance(weights(tmp_path / "two/adapter"), expected.weights, expected.ranks[0]["start"]) < 1e-5

"""LoRA on routed tokens, against PEFT's merged experts. Whole steps are in the tests of families and strategies."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from chats import stock_model
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from peft.tuners.lora.layer import ParamWrapper
from runs import fit
from transformers import Qwen3VLMoeTextConfig
from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import Qwen3VLMoeTextSparseMoeBlock

from vl_lightning import GRPO, LoRA, load
from vl_lightning.model.expert_lora import route_expert_lora

BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def lora(targets=BOTH, r=3, **options):
    return LoraConfig(r=r, target_modules=[], target_parameters=targets, init_lora_weights=False, **options)


def twins(config, kind="grouped_mm"):
    """PEFT's block and ours. Its matrices are square or not, and most of its experts get no token."""
    torch.manual_seed(0)
    shape = Qwen3VLMoeTextConfig(hidden_size=32, num_experts=16, num_experts_per_tok=2, moe_intermediate_size=16)
    shape._experts_implementation = kind
    stock = Qwen3VLMoeTextSparseMoeBlock(shape)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    inject_adapter_in_model(config, stock)
    ours = copy.deepcopy(stock)
    route_expert_lora(ours)
    return stock, ours


@pytest.fixture
def never_merged(monkeypatch):
    monkeypatch.setattr(ParamWrapper, "_activate_lora", lambda *_: pytest.fail("PEFT merged the experts"))


@pytest.mark.parametrize("kind", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"r": 8, "use_rslora": True},
        {"targets": BOTH[:1]},
        {"targets": [BOTH[1], "gate.weight"]},
        {"rank_pattern": {BOTH[1]: 9}, "alpha_pattern": {BOTH[0]: 2}},
    ],
    ids=["plain", "rslora", "gate_up", "down and router", "patterns"],
)
def test_outputs_and_gradients_are_pefts(options, kind):
    blocks = twins(lora(**options), kind)
    hidden = torch.randn(1, 5, 32, requires_grad=True)
    direction = torch.randn_like(hidden)
    results = []
    for block in blocks:
        output = block(hidden)
        trained = [item for item in block.parameters() if item.requires_grad]
        results.append([output, *torch.autograd.grad(output, [hidden, *trained], direction)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    with torch.inference_mode():
        torch.testing.assert_close(blocks[1](hidden), results[0][0], atol=1e-4, rtol=1e-4)


def test_pefts_switches_still_work():
    blocks = twins(lora())
    hidden = torch.randn(1, 5, 32)
    for switch in (lambda layer: layer.merge(), lambda layer: layer.enable_adapters(False)):
        for block in blocks:
            switch(block.experts.base_layer)
            switch(block.experts)
        torch.testing.assert_close(*(block(hidden) for block in blocks))


@pytest.mark.slow
def test_training_sampling_and_a_reference_merge_nothing(never_merged, models, mixed, tmp_path):
    objective = GRPO([lambda completion_ids, **_: [sum(ids) / 1000 for ids in completion_ids]], 2, 3, beta=0.1)
    model = {"lora": LoRA(r=2, experts=True), "objective": objective}
    module = fit(models("qwen3_vl_moe"), mixed[0], tmp_path, model, {"global_batch_size": 2})
    assert all(item.any() for name, item in module.named_parameters() if ".experts." in name and "lora_B" in name)


@pytest.mark.slow
def test_load_switches_between_adapters_and_merges_none(models, tmp_path, request):
    base = models("qwen3_vl_moe")
    ids = torch.arange(40, 52)[None]
    configs = {"low": lora(), "attention": LoraConfig(target_modules=["q_proj"]), "high": lora(r=8)}
    expected = {None: stock_model(base)(ids).logits}
    for name, config in configs.items():
        model = get_peft_model(stock_model(base), config)
        model.save_pretrained(tmp_path / name, save_embedding_layers=False)
        expected[name] = model(input_ids=ids).logits
    request.getfixturevalue("never_merged")
    assistant = load({name: tmp_path / name for name in configs}, device="cpu")
    for name, logits in expected.items():
        torch.testing.assert_close(assistant.use(name).model(ids).logits, logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(expected["low"], expected["high"], atol=1e-2)


def test_its_arithmetic_is_near_that_of_frozen_experts():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/benchmark/expert_lora.py"))
    for work in [(2048, True), (64, False)]:
        frozen = script["flops"](script["layer"](0, routed=False), *work)
        assert frozen == (4 if work[1] else 2) * work[0] * 8 * 3 * 2048 * 768
        assert frozen < script["flops"](script["layer"](16, routed=True), *work) < 1.15 * frozen

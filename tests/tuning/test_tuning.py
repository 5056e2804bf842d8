"""Every way to tune: exact against stock, exactly the expected tensors, and stock PEFT loads the result."""

import json
import re

import pytest
import torch
from chats import chat, stock_inputs, stock_loss, stock_model, write_rows
from peft import LoraConfig, PeftModel, get_peft_model
from runs import assert_second_step_is_stock, distance, fit, history, stock_step, weights
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

from vl_lightning import LoRA, UserError
from vl_lightning.model import log_probs


def small(**options):
    return LoRA(r=4, alpha=4, **options)


@pytest.mark.parametrize("accumulation", [1, 2, 3, 11])
@pytest.mark.slow
def test_any_accumulation_equals_stock(accumulation, models, mixed, tmp_path):
    model = {"lora": small(parts=["language", "vision", "merger"])}
    assert_second_step_is_stock(models(), *mixed, tmp_path, model, accumulate_grad_batches=accumulation)


def test_a_small_pack_limit_raises_the_accumulation_and_says_so(models, mixed, tmp_path, capsys):
    module = assert_second_step_is_stock(models(), *mixed, tmp_path, {"lora": small()}, {"max_pack_tokens": 128})
    assert module.data.train_sampler.accumulation > 3
    assert f"Raised accumulate_grad_batches to {module.data.train_sampler.accumulation}" in capsys.readouterr().out


LANGUAGE = r"language_model\.layers\.\d\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj\.lora_[AB]\.weight"
MERGERS = r"visual\.(merger|deepstack_merger_list\.\d)"
SWITCHES = {
    "language": ({"lora": small()}, LANGUAGE, 42),
    "vision": ({"lora": small(parts=["vision"])}, r"visual\.blocks\.\d\..*\.lora_[AB]\.weight", 16),
    "merger": ({"lora": small(parts=["merger"])}, MERGERS + r"\.linear_fc\d\.lora_[AB]\.weight", 12),
    "modules": ({"lora": small(modules=["q_proj", "layers.0.mlp.*"])}, r".*(q_proj|layers\.0\.mlp\.\w+)\.lora_.*", 12),
    "exclude": ({"lora": small(exclude=["mlp.*", "layers.1.*"])}, r".*layers\.[02]\.self_attn\..*lora_.*", 16),
    "dora": ({"lora": small(dora=True)}, LANGUAGE + r"|.*\.lora_magnitude_vector", 63),
    "rslora": ({"lora": small(rslora=True)}, LANGUAGE, 42),
    "all biases": ({"lora": small(bias="all")}, LANGUAGE + r"|visual\..*\.bias", 42 + 22),
    "lora biases": (
        {"lora": small(bias="lora_only", parts=["vision"])},
        r"visual\.blocks.*(lora_.*|base_layer\.bias)",
        24,
    ),
    "full merger": ({"lora": small(), "train": ["merger"]}, f"{LANGUAGE}|{MERGERS}.*", 42 + 18),
    "full vision": ({"lora": small(), "train": ["vision"]}, LANGUAGE + r"|visual\.(blocks|p\w+_embed)\..*", 42 + 27),
    "full embeddings": (
        {"lora": small(), "train": ["embeddings"]},
        LANGUAGE + r"|.*(embed_tokens|lm_head)\.weight",
        44,
    ),
    "full language": (
        {"lora": small(parts=["merger"]), "train": ["language"]},
        MERGERS + r".*lora_.*|language_model\.(layers|norm)\..*",
        12 + 34,
    ),
}


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.slow
def test_exactly_the_expected_tensors_train(switch, models, mixed, tmp_path):
    model, pattern, count = SWITCHES[switch]
    module = assert_second_step_is_stock(models(), *mixed, tmp_path, model)
    before, after = weights(tmp_path / "one/adapter"), weights(tmp_path / "two/adapter")
    assert len(after) == count
    assert all(re.fullmatch(pattern, re.sub(r"^base_model\.model\.(model\.)?", "", name)) for name in after)
    assert all(not before[name].equal(after[name]) for name in after)
    stored = load_file(models() / "model.safetensors")
    frozen = {
        name.replace(".base_layer", ""): item
        for name, item in module.model.named_parameters()
        if not item.requires_grad
    }
    assert all(stored[name].equal(item) for name, item in frozen.items())


def test_dropout_changes_the_update(models, mixed, tmp_path):
    for name, dropout in {"off": 0.0, "on": 0.5}.items():
        fit(models(), mixed[0], tmp_path / name, {"lora": small(dropout=dropout)})
    assert distance(weights(tmp_path / "on/adapter"), weights(tmp_path / "off/adapter")) > 0.1


def test_logits_in_many_chunks_give_the_same_step(models, mixed, tmp_path, monkeypatch):
    monkeypatch.setattr(log_probs, "CHUNK_LOGITS", 288 * 7)
    assert_second_step_is_stock(models(), *mixed, tmp_path, {"lora": small(), "train": ["embeddings"]})


def test_tied_embeddings_train_as_one_matrix(models, mixed, tmp_path):
    base = models(tied=True)
    module = fit(base, mixed[0], tmp_path, {"lora": small(), "train": ["embeddings"]})
    stock = stock_model(base)
    stock_loss(stock, base, mixed[1]).backward()
    expected = stock.lm_head.weight - 0.5 * stock.lm_head.weight.grad
    torch.testing.assert_close(module.model.lm_head.weight, expected)
    inputs, _ = stock_inputs(AutoProcessor.from_pretrained(base), mixed[1][0])
    torch.testing.assert_close(module(**inputs).logits, stock_model(base, tmp_path / "adapter")(**inputs).logits)


@pytest.mark.parametrize("tied", [False, True])
def test_new_tokens_train_only_their_rows(tied, models, tmp_path):
    base, rows = models(tied=tied), [chat("Is <cat> here?", "<dog> is."), chat("And <dog>?", "<cat><cat>")]
    path, model = write_rows(tmp_path / "rows.jsonl", rows), {"lora": small(), "new_tokens": ["<cat>", "<dog>"]}
    fit(base, path, tmp_path / "one", model)
    fit(base, path, tmp_path / "two", model, max_steps=2)
    _, expected = stock_step(base, tmp_path / "one/adapter", rows, processor=tmp_path / "one/adapter")
    before, after = weights(tmp_path / "one/adapter"), weights(tmp_path / "two/adapter")
    assert distance(after, {name: expected[name] for name in after}, start=before) < 1e-5
    others = {name: tuple(value.shape) for name, value in after.items() if ".lora_" not in name}
    assert list(others.values()) == [(2, 32)] * (1 if tied else 2)
    assert all(not before[name].equal(after[name]) for name in others)
    assert AutoProcessor.from_pretrained(tmp_path / "two/adapter").tokenizer.encode("<cat><dog>") == [274, 275]


def test_tokens_beyond_the_spare_rows_enlarge_the_matrix(models, tmp_path):
    base, tokens = models(), [f"<t{number}>" for number in range(20)]
    rows = [chat("Say <t19>.", "<t19><t0>")]
    module = fit(base, write_rows(tmp_path / "rows.jsonl", rows), tmp_path, {"lora": small(), "new_tokens": tokens})
    stock = stock_model(base)
    stock.resize_token_embeddings(294, mean_resizing=False)
    inputs, _ = stock_inputs(AutoProcessor.from_pretrained(tmp_path / "adapter"), rows[0])
    torch.testing.assert_close(
        module(**inputs).logits, PeftModel.from_pretrained(stock, tmp_path / "adapter")(**inputs).logits
    )


@pytest.mark.parametrize(("family", "tied"), [("qwen3_vl", True), ("qwen2_5_vl", False), ("qwen4_moe", False)])
@pytest.mark.slow
def test_full_fine_tuning_leaves_an_ordinary_model(family, tied, models, mixed, tmp_path):
    base = models(family, tied)
    fit(base, mixed[0], tmp_path, {"lora": None})
    stock, start = stock_model(base), dict(stock_model(base).named_parameters())
    stock_loss(stock, base, mixed[1]).backward()
    torch.optim.SGD(stock.parameters(), lr=0.5).step()
    assert not (tmp_path / "adapter/adapter_config.json").exists()
    with torch.no_grad():
        actual = dict(stock_model(tmp_path / "adapter").named_parameters())
        assert distance(actual, dict(stock.named_parameters()), start=start) < 1e-5


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_qlora_trains_near_the_plain_model(quantization, models, mixed, tmp_path):
    module = fit(models(), mixed[0], tmp_path, {"lora": small(), "quantization": quantization}, max_steps=4)
    layer = module.model.model.language_model.layers[0].mlp.up_proj.base_layer
    assert layer.weight.dtype == {"nf4": torch.uint8, "int8": torch.int8}[quantization]
    assert module.model.model.visual.merger.linear_fc1.weight.dtype == torch.float32
    losses, plain = (
        [line["train/loss"] for line in history(tmp_path)],
        stock_loss(stock_model(models()), models(), mixed[1]),
    )
    assert 0 < abs(losses[0] - plain) < 0.1
    assert losses[-1] < losses[0] - 0.1


def stock_adapter(base, folder, **options):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=4, target_modules=["q_proj", "qkv"], init_lora_weights=False, **options)
    get_peft_model(stock_model(base), config).save_pretrained(folder, save_embedding_layers=False)
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["visual.merger"], "rank_pattern": {"qkv": 2}},
        {"use_dora": True, "trainable_token_indices": [5, 70]},
    ],
)
def test_a_stock_adapter_is_continued(options, models, mixed, tmp_path):
    start = stock_adapter(models(), tmp_path / "start", **options)
    fit(start, mixed[0], tmp_path / "run")
    _, expected = stock_step(models(), start, mixed[1])
    assert distance(weights(tmp_path / "run/adapter"), expected, start=weights(start)) < 1e-5
    loaded = stock_model(models(), tmp_path / "run/adapter")
    assert stock_loss(loaded, models(), mixed[1]) < history(tmp_path / "run")[0]["train/loss"]


def test_our_adapter_is_continued_with_its_pixel_limit(models, mixed, tmp_path):
    model, data = {"lora": small(), "train": ["merger"], "new_tokens": ["Two"]}, {"max_pixels": 2048}
    fit(models(), mixed[0], tmp_path / "one", model, data)
    fit(models(), mixed[0], tmp_path / "two", model, data, max_steps=2)
    fit(tmp_path / "one/adapter", mixed[0], tmp_path / "continued")
    assert distance(weights(tmp_path / "continued/adapter"), weights(tmp_path / "two/adapter")) < 1e-6
    configs = [
        json.loads((tmp_path / name / "adapter/adapter_config.json").read_text()) for name in ("two", "continued")
    ]
    assert configs[0] == configs[1]


def rename(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file({change(name): value.clone() for name, value in load_file(path).items()}, path)


def test_old_key_names_are_mapped_and_unknown_ones_refused(models, mixed, tmp_path):
    start = stock_adapter(models(), tmp_path / "start")
    expected = stock_loss(stock_model(models(), start), models(), mixed[1]).item()
    rename(
        start,
        lambda name: name.replace("model.language_model.", "model.").replace("model.model.visual", "model.visual"),
    )
    fit(start, mixed[0], tmp_path / "run")
    assert history(tmp_path / "run")[0]["train/loss"] == pytest.approx(expected, rel=1e-5)
    rename(start, lambda name: name.replace("layers.2.", "layers.9."))
    with pytest.raises(UserError, match=r"weights for .*layers\.9"):
        fit(start, mixed[0], tmp_path / "refused")


def test_an_adapter_is_merged_and_a_new_one_trained(models, mixed, tmp_path):
    start = stock_adapter(models(), tmp_path / "start")
    module = fit(start, mixed[0], tmp_path / "run", {"merge_adapter": True, "lora": LoRA(r=2, modules=["o_proj"])})
    expected = stock_loss(stock_model(models(), start), models(), mixed[1]).item()
    assert history(tmp_path / "run")[0]["train/loss"] == pytest.approx(expected, rel=1e-5)
    assert all("o_proj" in name for name in weights(tmp_path / "run/adapter"))
    base = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    inputs, _ = stock_inputs(AutoProcessor.from_pretrained(base), mixed[1][0])
    logits = module(**inputs).logits
    # The lean layers add in another order than stock's, which moves a logit by about 1e-5.
    torch.testing.assert_close(logits, stock_model(base, tmp_path / "run/adapter")(**inputs).logits, atol=1e-4, rtol=0)
    for lost in (stock_model(base), stock_model(models(), tmp_path / "run/adapter")):
        assert (logits - lost(**inputs).logits).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"lora": {"modules": ["q_proj", "v_porj"]}}, {}, "'v_porj' matches no linear layer.*Did you mean 'v_proj'"),
        ({"lora": {"exclude": ["qkv"]}}, {}, "model.lora.exclude: 'qkv' matches no"),
        ({"lora": {"parts": ["language", "vision"], "modules": ["q_proj"]}}, {}, "no layer in the vision part"),
        ({"lora": {"rank": 4}}, {}, "model.lora.rank is not a setting"),
        ({"lora": {"experts": True}}, {}, "has no experts"),
        ({"lora": {"experts": True, "dora": True}}, {}, "without dropout or DoRA"),
        ({"train": ["language"]}, {}, "cannot both train in full and have LoRA"),
        ({"train": ["tower"]}, {}, "model.train is 'tower'"),
        ({"lora": None, "quantization": "nf4"}, {}, "Quantized weights cannot train in full"),
        ({"router_loss_weight": 0.1}, {}, "has no router"),
        ({"token_loss_weight": 0}, {}, "no head to train"),
        ({"merge_adapter": True}, {}, "is not an adapter"),
        ({"score_untuned": True}, {}, "needs data.val"),
        ({"optimizer": {"name": "torch.optim.Adagard"}}, {}, "cannot import 'torch.optim.Adagard'"),
        ({"optimizer": {"init_args": {"beta": 1}}}, {}, "do not suit AdamW"),
        ({"scheduler": {"name": "plateau"}}, {}, "model.scheduler.monitor needs data.val"),
        ({"scheduler": {"name": "cosine"}}, {"max_steps": -1, "max_epochs": -1}, "needs the run's length"),
        ({"config_overrides": {"text_config.hiden_size": 8}}, {}, "Did you mean 'hidden_size'"),
        ({}, {"precision": "bf16-true"}, "Use bf16-mixed"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(
    model, options, message, models, mixed, tmp_path, monkeypatch
):
    monkeypatch.setattr("vl_lightning.module.VLModule.configure_model", lambda self: pytest.fail("weights were loaded"))
    with pytest.raises(UserError, match=message):
        fit(models(), mixed[0], tmp_path, model, **options)


def test_another_rank_than_the_adapters_is_refused(models, mixed, tmp_path):
    with pytest.raises(UserError, match="model.lora.r differs from the adapter.*merge_adapter"):
        fit(stock_adapter(models(), tmp_path / "start"), mixed[0], tmp_path, {"lora": LoRA(r=8)})


def test_weights_of_another_shape_are_not_made_up(models, mixed, tmp_path):
    with pytest.raises(UserError, match="missing or of another shape"):
        fit(models(), mixed[0], tmp_path, {"config_overrides": {"text_config": {"num_hidden_layers": 4}}})

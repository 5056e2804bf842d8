import json
import re
import resource
import shutil
from dataclasses import replace

import pytest
import torch
import yaml
from commands import run_cli
from hub_stand_in import hub_stand_in
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from vl_lightning.errors import UserError
from vl_lightning.export import merge_files
from vl_lightning.export.folder import export
from vl_lightning.families.registry import FAMILIES
from vl_lightning.tuning.adapter import PEFT_PREFIX, TOKEN_ROWS, Adapter, Description, read_description, write_adapter
from vl_lightning.tuning.spec import ModelSpec

load = AutoModelForImageTextToText.from_pretrained
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PLAIN = {"target_modules": ["q_proj", "v_proj"]}
EMBEDDING, HEAD = "model.language_model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """As in a real model, large tensors span several blocks."""
    monkeypatch.setattr(merge_files, "BLOCK_ELEMENTS", 700)
    torch.manual_seed(0)


@torch.no_grad()
def logits(model, extra_ids=()):
    config, generator = model.config, torch.Generator().manual_seed(1)
    if hasattr(config, "scale_factor"):
        ids = torch.tensor([[5, *[config.image_token_id] * 4, *extra_ids, *range(30, 50)]])
        return model.eval()(input_ids=ids, pixel_values=torch.randn(1, 1, 3, 64, 64, generator=generator)).logits
    image = [config.vision_start_token_id, *[config.image_token_id] * 4, config.vision_end_token_id]
    ids = torch.tensor([[5, *image, *extra_ids, *range(30, 50)]])
    return model.eval()(
        input_ids=ids,
        mm_token_type_ids=(ids == config.image_token_id).long(),
        pixel_values=torch.randn(16, 6 * config.vision_config.patch_size**2, generator=generator),
        image_grid_thw=torch.tensor([[1, 4, 4]]),
    ).logits


@torch.no_grad()
def perturbed(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def peft_adapter(base, folder, vocabulary=None, **options):
    model = load(base)
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    perturbed(get_peft_model(model, LoraConfig(r=4, lora_alpha=6, **options))).save_pretrained(folder)
    return folder


def described(folder, **values):
    adapter = Adapter.open(folder)
    tensors = adapter.tensors() | {f"heads.{name}.weight": torch.ones(2) for name in values.get("heads", {})}
    write_adapter(folder, tensors, adapter.peft_config, replace(adapter.description, **values))
    return folder


def weights(folder):
    return {name: tensor for path in folder.glob("model*.safetensors") for name, tensor in load_file(path).items()}


def layout(folder):
    files = folder.glob("model*.safetensors")
    return {(path.name, name, t.dtype, t.shape) for path in files for name, t in load_file(path).items()}


def resharded(source, folder, change=lambda name, tensor: tensor):
    """A copy in three shards that scatter each layer and expert, with a tensor that transformers doesn't load."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {name: change(name, tensor).contiguous() for name, tensor in sorted(weights(source).items())}
    tensors["mtp.fc.weight"] = torch.randn(3, 5).half()
    places = {name: f"model-0000{number % 3 + 1}-of-00003.safetensors" for number, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: t for name, t in tensors.items() if places[name] == shard}, folder / shard, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def assert_merges(adapter, out, expected, extra_ids=()):
    export(adapter, out, merge=True)
    merged, report = load(out, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    torch.testing.assert_close(logits(merged, extra_ids), logits(expected, extra_ids), atol=2e-4, rtol=1e-4)
    return merged


@pytest.mark.parametrize(
    "model_type", [name if name == "qwen3_vl" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_merged_lora_gives_the_adapters_logits_in_the_bases_files(models, tmp_path, model_type):
    base, out = resharded(models(model_type), tmp_path / "base"), tmp_path / "out"
    targets = ["q_proj", "o_proj", "qkv", "in_proj_qkv", "out_proj"]
    experts = EXPERTS if FAMILIES[model_type].moe else None
    options = {"target_parameters": experts, "modules_to_save": ["merger", "connector"]}
    options["alpha_pattern"] = {"experts.down_proj": 11} if experts else {}
    adapter = peft_adapter(base, tmp_path / "adapter", target_modules=targets, **options)
    merged = assert_merges(adapter, out, PeftModel.from_pretrained(load(base), adapter))

    assert (logits(merged) - logits(load(base))).abs().max() > 0.1
    assert layout(out) == layout(base)
    before, after = weights(base), weights(out)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    endings = tuple(f".{target}.weight" for target in targets)
    assert changed == {
        name for name in before if name.endswith(endings) or re.search(r"\.(merger|connector|experts)\.", name)
    }
    for path in base.iterdir():
        is_rewritten = path.suffix == ".safetensors" or path.name == "generation_config.json"
        is_rewritten |= path.name == "chat_template.jinja" and "enable_thinking" in path.read_text()
        is_rewritten |= path.name == "processor_config.json" and model_type.startswith("qwen2")
        assert is_rewritten or (out / path.name).read_bytes() == path.read_bytes(), path.name


@pytest.mark.slow
@pytest.mark.parametrize("model_type", FAMILIES)
def test_full_fine_tuning_becomes_an_ordinary_folder(models, tmp_path, model_type):
    base = resharded(models(model_type, tied=model_type == "qwen3_vl"), tmp_path / "base")
    model = perturbed(load(base))
    tensors = {PEFT_PREFIX + name: p.detach().clone() for name, p in model.named_parameters(remove_duplicate=False)}
    write_adapter(tmp_path, tensors, None, Description(base=str(base)))
    merged = assert_merges(tmp_path, tmp_path / "out", model)
    torch.testing.assert_close(merged.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert layout(tmp_path / "out") == layout(base)


BOTH = ["embed_tokens", "lm_head"]
KINDS = {
    "dora": {"target_modules": ["q_proj", "qkv", "proj"], "use_dora": True},
    "rslora": PLAIN | {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.self_attn.v_proj": 20}},
    "bias-all": {"target_modules": ["qkv"], "bias": "all", "modules_to_save": ["merger", "connector"]},
    "bias-lora-only": {"target_modules": ["qkv"], "bias": "lora_only"},
    "lora-bias": {"target_modules": ["qkv"], "lora_bias": True},
    "token-list": PLAIN | {"trainable_token_indices": [280, 31]},
    "token-dict": PLAIN | {"trainable_token_indices": {"embed_tokens": [280, 31], "lm_head": [280, 31]}},
    "whole-embedding": PLAIN | {"modules_to_save": ["embed_tokens"]},
    "whole-both": PLAIN | {"modules_to_save": BOTH},
    "lora-on-both": {"target_modules": BOTH},
    "grown": PLAIN | {"vocabulary": 300, "trainable_token_indices": dict.fromkeys(BOTH, [*range(280, 300)])},
    "shrunk": PLAIN | {"vocabulary": 282, "modules_to_save": BOTH},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_stock_adapter_merges(models, tmp_path, kind, tied):
    base = resharded(models(tied=tied), tmp_path / "base")
    adapter = peft_adapter(base, tmp_path / "adapter", **KINDS[kind])
    model = load(base)
    model.resize_token_embeddings(KINDS[kind].get("vocabulary"), mean_resizing=False)
    merged = assert_merges(adapter, tmp_path / "out", PeftModel.from_pretrained(model, adapter), [280])
    breaks_tie = kind in ("whole-embedding", "whole-both", "lora-on-both", "shrunk")
    assert merged.config.tie_word_embeddings == (tied and not breaks_tie)


@pytest.mark.slow
@pytest.mark.parametrize("target", EXPERTS)
def test_experts_that_are_transposed_on_disk(models, tmp_path, target):
    tensors = load(models("qwen3_vl_moe")).state_dict()
    source = shutil.copytree(models("qwen3_vl_moe"), tmp_path / "source")
    save_file(tensors, source / "model.safetensors")
    base = resharded(source, tmp_path / "base", lambda name, tensor: tensor.mT if "experts" in name else tensor)
    adapter = peft_adapter(base, tmp_path / "adapter", target_modules=[], target_parameters=[target, "mlp.gate.weight"])
    assert_merges(adapter, tmp_path / "out", PeftModel.from_pretrained(load(base), adapter))
    assert layout(tmp_path / "out") == layout(base)


@pytest.mark.slow
def test_config_overrides_reach_the_merged_config(models, tmp_path):
    adapter = peft_adapter(models(), tmp_path / "adapter", **PLAIN)
    described(adapter, config_overrides={"text_config.rms_norm_eps": 0.1})
    model = load(models(), config=ModelSpec(str(adapter)).config)
    merged = assert_merges(adapter, tmp_path / "out", PeftModel.from_pretrained(model, adapter))
    assert merged.config.text_config.rms_norm_eps == 0.1


@pytest.mark.slow
def test_a_small_update_outlasts_a_merge_into_bf16(models, tmp_path):
    base = resharded(models(), tmp_path / "base", lambda name, tensor: tensor.bfloat16())
    adapter = peft_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "up_proj", "gate_proj", "down_proj"])
    factors = load_file(adapter / "adapter_model.safetensors")
    save_file({name: value * 0.06 for name, value in factors.items()}, adapter / "adapter_model.safetensors")
    exact = PeftModel.from_pretrained(load(base, dtype=torch.float32), adapter).merge_and_unload().state_dict()
    before = weights(base)

    def update(tensors):
        return torch.cat([(tensors[name].float() - before[name].float()).flatten() for name in exact])

    def kept(tensors):
        return float(update(tensors) @ update(exact) / update(exact).square().sum())

    for name in ("out", "again"):
        export(adapter, tmp_path / name, merge=True)
    merged = weights(tmp_path / "out")
    assert layout(tmp_path / "out") == layout(base)
    assert kept({name: tensor.bfloat16() for name, tensor in exact.items()}) < 0.5
    assert kept(merged) == pytest.approx(1, abs=0.1)
    assert all(((merged[name] - value).abs() <= value.abs() / 127).all() for name, value in exact.items())
    assert torch.equal(update(weights(tmp_path / "again")), update(merged))

    assert run_cli("export", adapter, tmp_path / "wide", "--merge", "--float32").code == 0
    assert load(tmp_path / "wide", dtype="auto").dtype == torch.float32
    assert (update(weights(tmp_path / "wide")) - update(exact)).norm() < 1e-2 * update(exact).norm()


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "tied"), [("qwen3_vl", True), ("qwen2_vl", False), ("qwen4_exp", False)])
@pytest.mark.parametrize("count", [2, 20])
def test_new_tokens_fill_spare_rows_then_grow_the_matrix(models, tmp_path, model_type, tied, count):
    base, out = resharded(models(model_type, tied), tmp_path / "base"), tmp_path / "out"
    first = len(AutoTokenizer.from_pretrained(base))
    tokens = {f"<new{number}>": first + number for number in range(count)}
    model = load(base)
    size = max(model.config.text_config.vocab_size, first + count)
    model.resize_token_embeddings(size, mean_resizing=False)
    tensors = {}
    for name in [EMBEDDING] if tied else [EMBEDDING, HEAD]:
        rows = tensors[PEFT_PREFIX + name.removesuffix("weight") + TOKEN_ROWS] = torch.randn(count, 32)
        model.get_parameter(name).data[first : first + count] = rows
    write_adapter(tmp_path, tensors, None, Description(base=str(base), new_tokens=tokens))
    merged = assert_merges(tmp_path, out, model, tokens.values())
    assert merged.config.text_config.vocab_size == size and merged.config.tie_word_embeddings == tied
    assert AutoProcessor.from_pretrained(out).tokenizer.encode("".join(tokens)) == list(tokens.values())
    assert ((out / "config.json").read_bytes() == (base / "config.json").read_bytes()) == (count == 2)


@pytest.mark.slow
@pytest.mark.parametrize("merge", [False, True])
def test_tokens_in_a_stock_adapters_tokenizer_are_kept(models, tmp_path, merge):
    adapter = peft_adapter(models(), tmp_path / "adapter", **PLAIN)
    tokenizer = AutoTokenizer.from_pretrained(models())
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(adapter)
    export(adapter, tmp_path / "out", merge)
    assert AutoProcessor.from_pretrained(tmp_path / "out").tokenizer.encode("<new>") == [len(tokenizer) - 1]


@pytest.mark.slow
@pytest.mark.parametrize("merge", [False, True])
def test_a_result_has_heads_pixel_limits_and_no_training_state(models, tmp_path, merge):
    base, out = shutil.copytree(models(), tmp_path / "base"), tmp_path / "out"
    AutoProcessor.from_pretrained(base).image_processor.save_pretrained(base)  # as published models have it
    values = {"heads": {"score": {"class_path": "a.B"}}, "preprocessing": {"max_pixels": 9 * 1024}}
    adapter = described(peft_adapter(base, tmp_path / "run" / "adapter", **PLAIN), **values)
    for name in ("optimizer.safetensors", "state.json"):
        (adapter / name).write_text("state")
    assert "task heads" in export(tmp_path / "run", out, merge)[0]

    assert not {"optimizer.safetensors", "state.json"} & {path.name for path in out.iterdir()}
    assert (out / "heads.safetensors").read_bytes() == (adapter / "heads.safetensors").read_bytes()
    description = read_description(out / "vl_lightning.json")
    expected = Description(base="" if merge else str(base), **values)
    assert description.hash and replace(description, hash="", parent={}, base_nearby="") == expected
    assert AutoProcessor.from_pretrained(out).image_processor.size["longest_edge"] == 9 * 1024
    assert Adapter.is_at(out) != merge
    if merge:
        assert json.loads((out / "preprocessor_config.json").read_text())["size"]["longest_edge"] == 9 * 1024
        assert (out / "tokenizer_config.json").read_bytes() == (base / "tokenizer_config.json").read_bytes()
    else:
        exported, original = (logits(PeftModel.from_pretrained(load(base), folder)) for folder in (out, adapter))
        assert torch.equal(exported, original)


@pytest.mark.slow
def test_the_card_names_a_hub_base_and_keeps_text_as_text(models, tmp_path):
    settings = {"train": ["```\n<script>x</script>\n---\n{{ 7 * 7 }}"]}
    adapter = peft_adapter(models(), tmp_path / "adapter", **PLAIN)
    described(adapter, settings=settings, metrics={"val/box_f1@0.5": 0.25, "val/Ann/loss": 1.0}, step=7)
    with hub_stand_in() as hub:
        hub.serve("qwen/tiny", models())
        export(adapter, tmp_path / "hub", merge=True, base="qwen/tiny")
    assert not any(path.is_symlink() for path in (tmp_path / "hub").iterdir())
    card = ModelCard.load(tmp_path / "hub" / "README.md")
    assert (card.data.base_model, card.data.library_name) == ("qwen/tiny", "transformers")
    markdown = MarkdownIt().enable("table")
    assert "<td>val/box_f1@0.5</td>\n<td>0.25</td>" in markdown.render(card.text) and "Ann" not in card.text
    assert yaml.safe_load(markdown.parse(card.text)[-1].content)["train"] == settings["train"]

    export(adapter, tmp_path / "local")
    card = ModelCard.load(tmp_path / "local" / "README.md")
    assert (card.data.base_model, card.data.library_name) == (None, "peft")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "words"),
    [
        (PLAIN | {"use_rslora": True}, "--enable-lora --lora-modules tuned="),
        (PLAIN | {"use_dora": True}, "refuses adapters with DoRA"),
        (PLAIN | {"bias": "all"}, "refuses adapters with trained biases."),
        (PLAIN | {"modules_to_save": ["merger", "connector"]}, "refuses adapters with modules trained in full"),
        (KINDS["token-list"], "refuses adapters with trained token rows"),
        (PLAIN | {"rank_pattern": {"q_proj": 40}}, "--max-lora-rank 64 "),
        ({"target_modules": [], "target_parameters": EXPERTS}, "fused experts"),
        ({"target_modules": ["qkv"]}, "--enable-tower-connector-lora"),
    ],
)
def test_an_adapter_gets_the_flags_that_vllm_needs_or_the_advice_to_merge(models, tmp_path, options, words):
    base = models("qwen3_vl_moe" if "target_parameters" in options else "qwen3_vl")
    notes = "\n".join(export(peft_adapter(base, tmp_path / "adapter", **options), tmp_path / "out"))
    assert words in notes
    assert ("vllm serve" in notes) != ("refuses" in words)
    assert ("--merge" in notes) != words.startswith("--")


@pytest.mark.slow
def test_notes_on_another_base_quantization_and_a_missing_processor(models, tmp_path):
    adapter = peft_adapter(models(), tmp_path / "adapter", **PLAIN)
    described(adapter, base_fingerprint=ModelSpec(str(models())).fingerprint, quantization="nf4")
    assert "on a base in nf4" in export(adapter, tmp_path / "same")[-1]
    perturbed(load(models())).save_pretrained(tmp_path / "other")
    with pytest.raises(UserError, match="changed"):
        export(adapter, tmp_path / "out", merge=True, base=str(tmp_path / "other"))
    shutil.copytree(models(), tmp_path / "bare", ignore=shutil.ignore_patterns("*token*", "*processor*", "*.jinja"))
    quantized, bare = export(adapter, tmp_path / "out", merge=True, base=str(tmp_path / "bare"))
    assert "quantized base" in quantized and "no processor" in bare


LAYER = PEFT_PREFIX + "model.language_model.layers.0.self_attn"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tensors", "config", "description", "words"),
    [
        ({f"{LAYER}.typo.weight": torch.ones(2)}, {}, {}, "typo.weight fits nothing"),
        ({f"{LAYER}.typo.lora_A.weight": torch.ones(4, 32)}, {}, {}, "typo.lora_. fits nothing"),
        ({f"{LAYER}.q_proj.lora_A.weight": torch.ones(4, 31)}, {}, {}, "q_proj.lora_. fits nothing"),
        ({f"{LAYER}.q_norm.weight": torch.ones(3)}, {}, {}, "q_norm.weight fits nothing"),
        ({f"{LAYER}.k_proj.lora_A.weight": torch.ones(4, 32)}, {}, {}, "lacks lora_A or lora_B"),
        ({f"{LAYER}.q_proj.lora_A.weight": torch.full((4, 32), torch.nan)}, {}, {}, "NaN"),
        ({}, {"init_lora_weights": "pissa"}, {}, "pissa"),
        ({}, {"alora_invocation_tokens": [1]}, {}, "alora"),
        ({}, {}, {"random_weights": True}, "random weights"),
        ({}, {}, {"base": "/no/such/base"}, "--base"),
    ],
)
def test_what_cannot_be_merged_is_refused_and_leaves_nothing(models, tmp_path, tensors, config, description, words):
    adapter = Adapter.open(peft_adapter(models(), tmp_path / "adapter", **PLAIN))
    changed = (adapter.tensors() | tensors, adapter.peft_config | config, replace(adapter.description, **description))
    write_adapter(adapter.folder, *changed)
    with pytest.raises(UserError, match=words):
        export(adapter.folder, tmp_path / "out", merge=True)
    assert list(tmp_path.iterdir()) == [adapter.folder]


@pytest.mark.slow
def test_bad_folders_are_refused(models, tmp_path):
    base = resharded(models(), tmp_path / "base")
    adapter = peft_adapter(base, tmp_path / "adapter", **PLAIN)
    for taken in (base, adapter, base / "config.json"):
        with pytest.raises(UserError, match="not an empty folder"):
            export(adapter, taken)
    for source, words in [(base, "whole model already"), (tmp_path / "typo", "no folder")]:
        with pytest.raises(UserError, match=words):
            export(source, tmp_path / "out")
    (base / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(UserError, match="Cannot read .*00002"):
        export(adapter, tmp_path / "out", merge=True)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(UserError, match="stored quantized"):
        export(adapter, tmp_path / "out", merge=True)


@pytest.mark.slow
@pytest.mark.parametrize("merge", [False, True])
def test_a_full_disk_is_a_user_error(models, tmp_path, merge):
    adapter = peft_adapter(models(), tmp_path / "adapter", target_modules=["layers.0.self_attn.q_proj"])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (7000, limits[1]))
    try:
        with pytest.raises(UserError, match="Free some space"):
            export(adapter, tmp_path / "out", merge)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [adapter]

"""Every fast path, family and way to tune gives the steps of one process when the weights are sharded."""

import shutil

import pytest
import runs
import torch
from chats import chat, write_rows
from safetensors.torch import load_file, save_file
from strategy_runs import EVERY_PART, assert_same, fit
from torch import nn

from vl_lightning import Head, LoRA
from vl_lightning.heads import Classification, TemporalGrounding

pytestmark = pytest.mark.slow
SHARDED = ("zero3", "fsdp")
GENTLE = {"optimizer": {"name": "sgd", "lr": 0.05}}
EXPERTS = {"lora": LoRA(r=3, alpha=3, experts=True), "router_loss_weight": 0.1}
# Both tokens fit into the embedding's spare rows, and their text is in the rows.
TOKENS = {"lora": LoRA(r=3), "new_tokens": ["What", "of"]}
RECOMPUTE = {"activation_checkpointing": True}
CASES = {
    "windowed tower": ("qwen2_5_vl", True, EVERY_PART),
    "experts": ("qwen3_vl_moe", False, EXPERTS),
    "hybrid experts": ("qwen3_5_moe", True, EXPERTS | RECOMPUTE),
    "hybrid": ("qwen3_5", False, EVERY_PART),
    "qwen4": ("qwen4", False, EVERY_PART | RECOMPUTE),
    "qwen4 experts": ("qwen4_moe", False, EXPERTS),
    "smolvlm": ("smolvlm", False, EVERY_PART | RECOMPUTE),
    "smolvlm full tied": ("smolvlm", True, {"lora": None}),
    "dora": ("qwen3_vl", False, {"lora": LoRA(r=3, dora=True, bias="all", parts=["language", "vision", "merger"])}),
    "rslora": ("qwen2_vl", False, {"lora": LoRA(r=3, alpha=3, rslora=True, bias="lora_only")}),
    "tied tokens": ("qwen3_vl", True, TOKENS),
    "untied tokens": ("qwen3_vl", False, TOKENS),
    "random weights": ("qwen3_vl", False, {"random_weights": True}),
    "full": ("qwen3_vl", False, {"lora": None}),
    "full tied": ("qwen3_vl_moe", True, {"lora": None} | RECOMPUTE),
}
ONLY = {"smolvlm": ["ddp", "zero2", *SHARDED], "qwen4 experts": ["zero3"], "random weights": ["fsdp"]}


def assert_strategies_agree(strategies, base, train, root, model, data=(), tolerance=1e-5, **options):
    expected = fit("one", base, train, root / "one", GENTLE | model, data, **options)
    done = [fit(name, base, train, root / name, GENTLE | model, data, **options) for name in strategies]
    for run in done:
        assert_same(run, expected, tolerance)
    return done


@pytest.mark.parametrize("case", CASES)
def test_sharded_steps_equal_one_process(case, models, mixed, tmp_path):
    family, tied, model = CASES[case]
    # Seven rows and then one: the ranks' row counts differ, and then one rank has only a filler to route.
    data = {"global_batch_size": 7, "shuffle": False}
    names = ONLY.get(case, SHARDED)
    tolerance = 5e-5 if family.startswith(("qwen3_5", "qwen4")) else 1e-5  # recurrence magnifies rounding
    for run in assert_strategies_agree(
        names, models(family, tied), mixed[0], tmp_path, model, data, tolerance, max_steps=3
    ):
        assert any(rank["packs"][0]["shared"] for rank in run.ranks) == (not family.startswith("qwen4"))
        assert [rank["packs"][1]["rows"] for rank in run.ranks] == [1, 0]


def test_fsdp_refuses_ngram_embeddings(models, mixed, tmp_path):
    with pytest.raises(AssertionError, match="UserError: .*Use trainer.strategy deepspeed_stage_3"):
        fit("fsdp", models("qwen4_moe"), mixed[0], tmp_path)


def test_experts_stored_as_qwen_publishes_them_load_sharded(models, mixed, tmp_path):
    base, published = models("qwen3_vl_moe"), tmp_path / "published"
    shutil.copytree(base, published)
    tensors = load_file(base / "model.safetensors")
    tensors |= {name: value.mT.contiguous() for name, value in tensors.items() if ".experts." in name}
    save_file(tensors, published / "model.safetensors")
    expected = fit("one", base, mixed[0], tmp_path / "one", max_steps=1)
    for name in SHARDED:
        assert_same(fit(name, published, mixed[0], tmp_path / name, max_steps=1), expected)


def test_zero3_enlarges_the_embedding_for_new_tokens(models, mixed, tmp_path):
    model = TOKENS | {"new_tokens": [*(f"<unused{number}>" for number in range(20)), "What", "of"]}
    assert_strategies_agree(["zero3"], models(), mixed[0], tmp_path, model)


@pytest.mark.parametrize("case", ["dora", "untied tokens", "experts"])
def test_an_adapter_is_continued_whole(case, models, mixed, tmp_path):
    family, tied, model = CASES[case]
    first = fit("one", models(family, tied), mixed[0], tmp_path / "first", GENTLE | model)
    for run in assert_strategies_agree(SHARDED, tmp_path / "first/adapter", mixed[0], tmp_path, {}, max_steps=1):
        assert runs.distance(run.ranks[0]["start"], first.weights) == 0


@pytest.mark.parametrize("train", [[], ["merger"]], ids=["frozen", "merger"])
def test_one_rank_hits_the_feature_cache_while_the_other_misses(train, models, mixed, tmp_path):
    a, text, _, video, two_images, *_ = mixed[1]
    path = write_rows(tmp_path / "rows.jsonl", [a, text, a, video, two_images, video, a, video])
    model, data = GENTLE | {"lora": LoRA(r=3), "train": train}, {"global_batch_size": 2, "shuffle": False}
    expected = fit("one", models(), path, tmp_path / "one", model, data | {"feature_cache": False}, max_steps=4)
    for name in SHARDED:
        cache = {"feature_cache": True, "cache_dir": str(tmp_path / f"{name}-cache")}
        run = fit(name, models(), path, tmp_path / name, model, data | cache, max_steps=4)
        assert_same(run, expected)
        pairs = zip(*(rank["packs"] for rank in run.ranks), strict=True)
        assert any({bool(pack["hits"]) for pack in pair if pack["media"]} == {True, False} for pair in pairs)


class Scaled(Head):
    """Its buffer is random, so a run has the right one only if it is saved and restored."""

    def build(self, hidden_size):
        self.output = nn.Linear(hidden_size, 1)
        self.register_buffer("scale", torch.rand(hidden_size))

    def target(self, row):
        return row.fields.get("size")

    def loss(self, states, targets):
        values = self.output(torch.stack([state.end for state in states]) * self.scale.to(self.output.weight))
        return (values[:, 0] - torch.tensor(targets)).abs()

    def predict(self, states):
        return [0 for _ in states]


@pytest.fixture
def headed(mixed, tmp_path):
    """Rows and a model with three heads. Most packs have no target for most heads."""
    clip, rows = mixed[1][3]["videos"][0], mixed[1]
    rows = [
        rows[0] | {"label": 1},
        {"video": clip, "query": "a flicker", "spans": [[0.5, 2.0]]},
        rows[1] | {"size": 2.5},
        chat("No head has a target in this step.", "None."),
        rows[2],
        rows[4],
        {"video": clip, "query": "the end", "spans": [[2.0, 3.0]]},
        rows[7] | {"label": 2, "size": -1.0},
    ]
    grounding = TemporalGrounding(width=8, layers=1, attention_heads=2, strides=(1, 2))
    heads = {"kind": Classification(num_labels=3), "when": grounding, "size": Scaled()}
    return write_rows(tmp_path / "headed.jsonl", rows), {"lora": LoRA(r=3, alpha=3), "heads": heads}


def test_heads_equal_one_process_when_a_rank_has_no_target(headed, models, tmp_path):
    (path, model), data = headed, {"global_batch_size": 3, "shuffle": False}
    options = {"max_steps": 3, "accumulate_grad_batches": 2}
    for run in assert_strategies_agree([*SHARDED, "zero2", "ddp"], models(), path, tmp_path, model, data, **options):
        first, second = ([pack["targets"] for pack in rank["packs"]] for rank in run.ranks)
        assert first != second and set().union(*first, *second) == set(model["heads"])


def test_heads_alone_train_and_resume_exactly(headed, models, tmp_path):
    path, model = headed
    model |= {"lora": None, "optimizer": {"name": "adamw", "lr": 0.01}}
    data, options = {"global_batch_size": 3}, {"max_steps": 3, "accumulate_grad_batches": 2, "save_every": 1}
    unbroken = fit("zero3", models(), path, tmp_path / "a", model, data, **options)
    options["ckpt_path"] = tmp_path / "a/checkpoints/step-000001"
    resumed = fit("zero3", models(), path, tmp_path / "b", model, data, **options)
    assert "size.scale" in resumed.weights and runs.distance(resumed.weights, unbroken.weights) == 0

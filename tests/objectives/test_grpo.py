"""GRPO against TRL on the same samples, and with our own sampler."""

import json

import pytest
from chats import chat, write_rows
from commands import run_cli
from lightning.pytorch import Callback
from post_training import Fixed, picture_questions, sometimes, trl_grpo, vowels
from runs import distance, fit, history, weights
from short_runs import fit_arguments, outcome

from vl_lightning import GRPO, LoRA
from vl_lightning.families.registry import FAMILIES

slow = pytest.mark.slow
SMALL = {"generations": 4, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def start(models, mixed, tmp_path_factory):
    root = tmp_path_factory.mktemp("start")
    fit(models(), mixed[0], root, {"lora": LoRA(r=4, alpha=4)}, {"cache_dir": str(root / "cache")})
    return root / "adapter"


@pytest.fixture
def prompts(mixed, tmp_path):
    questions = picture_questions(mixed[1])
    return write_rows(tmp_path / "prompts.jsonl", [{"prompt": q, "image": path} for q, path, _ in questions]), questions


class Packs(Callback):
    def __init__(self):
        self.packs = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.packs.append(batch.pack)


@pytest.mark.parametrize(
    ("ours", "theirs", "accumulation"),
    [
        ({}, {}, 3),
        pytest.param(
            {"loss": "grpo", "beta": 0.3, "temperature": 0.7},
            {"loss_type": "grpo", "beta": 0.3, "temperature": 0.7},
            1,
            marks=slow,
        ),
        pytest.param(
            {"loss": "dr_grpo", "scale_rewards": False},
            {"loss_type": "dr_grpo", "scale_rewards": "none"},
            2,
            marks=slow,
        ),
        pytest.param(
            {"drop_truncated": True, "reward_weights": [2.0, 0.5]},
            {"mask_truncated_completions": True, "reward_weights": [2.0, 0.5]},
            5,
            marks=slow,
        ),
        pytest.param(
            {"updates": 3, "clip": 0.1, "clip_high": 0.3, "beta": 0.1},
            {"num_iterations": 3, "epsilon": 0.1, "epsilon_high": 0.3, "beta": 0.1},
            2,
            marks=slow,
        ),
        pytest.param(
            {"updates": 3, "ratio": "sequence", "clip": 0.05, "beta": 0.1},
            {"num_iterations": 3, "importance_sampling_level": "sequence", "epsilon": 0.05, "beta": 0.1},
            1,
            marks=slow,
        ),
    ],
)
def test_the_adapter_equals_trls_on_the_same_samples(ours, theirs, accumulation, models, prompts, start, tmp_path):
    objective = GRPO([vowels, sometimes], engine=Fixed(), **SMALL | ours)
    fit(start, prompts[0], tmp_path, {"objective": objective}, max_steps=3, accumulate_grad_batches=accumulation)
    theirs = theirs | {"num_generations": 4, "max_completion_length": 6}
    expected = trl_grpo(models(), start, prompts[1], tmp_path / "trl", 3, [vowels, sometimes], **theirs)
    assert distance(weights(tmp_path / "adapter"), expected) < 1e-5
    assert distance(weights(tmp_path / "adapter"), expected, start=weights(start)) < 1e-3
    assert "updates" not in ours or 0 < history(tmp_path)[-1]["train/clipped_share"] < 1


def test_flat_groups_cost_no_pass_and_the_step_is_logged(prompts, start, tmp_path):
    seen = Packs()
    fit(start, prompts[0], tmp_path, {"objective": GRPO([vowels], engine=Fixed(), **SMALL)}, callbacks=[seen])
    assert {row.number for pack in seen.packs for row in pack.rows} == {0, 1, 2}
    [line] = history(tmp_path)
    assert (line["train/flat_groups"], line["train/truncated_share"]) == (1 / 4, 3 / 16)
    assert line["train/reward"] == line["train/reward/vowels"] > 0 and line["train/length"] == 63 / 16


def test_a_step_of_only_flat_groups_changes_nothing_and_warns(prompts, start, tmp_path, capsys):
    fit(start, prompts[0], tmp_path, {"objective": GRPO([lambda completions: [1.0] * len(completions)], **SMALL)})
    assert "all had the same reward" in capsys.readouterr().out
    assert distance(weights(tmp_path / "adapter"), weights(start)) == 0


@pytest.mark.parametrize("family", [pytest.param(name, marks=[slow] * (name != "qwen3_vl")) for name in FAMILIES])
def test_the_sampler_draws_from_the_probabilities_that_train(family, models, mixed_for, tmp_path):
    """And neither they nor the update depend on how the step is divided."""
    path = write_rows(tmp_path / "rows.jsonl", mixed_for(family)[1][:5])
    model = {"objective": GRPO([vowels], 3, 5, temperature=0.3, beta=0.01)}
    fit(models(family), path, tmp_path / "one", model)
    [line] = history(tmp_path / "one")
    assert line["train/length"] > 4 and line["train/sampler_gap"] < 1e-4
    if not family.startswith("qwen4"):  # whose indexer breaks ties by a row's padded length
        fit(models(family), path, tmp_path / "split", model, {"max_pack_tokens": 40})
        assert distance(weights(tmp_path / "split/adapter"), weights(tmp_path / "one/adapter")) < 1e-4


@pytest.mark.parametrize(
    "model", [{}, pytest.param({"lora": None}, marks=slow), pytest.param({"quantization": "nf4"}, marks=slow)]
)
def test_the_reward_rises_and_validation_scores_it(model, models, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [chat(f"Say {number}", "x") for number in range(4)])
    model = model | {
        "objective": GRPO([vowels, "cer"], 8, 3, reward_weights=[1, 0]),
        "generation": {"max_new_tokens": 3},
    }
    model["optimizer"] = {"name": "adamw", "lr": 0.02}
    fit(models(), path, tmp_path, model, {"val": path}, max_steps=25, val_check_interval=25)
    first, *_, last = history(tmp_path)
    assert last["train/reward"] > first["train/reward"] + 0.15 and 0 < last["train/entropy"] < first["train/entropy"]
    assert last["val/reward"] == last["val/reward/vowels"] > 0.3 and last["val/reward/cer"] < 0
    assert "val/loss" not in last and first["train/sampling_seconds"] > 0
    samples = json.loads((tmp_path / "samples.json").read_text())
    assert [samples[when]["step"] for when in ("first", "latest")] == [1, 25]
    assert "Say 0" in (tmp_path / "report.html").read_text().partition('id="samples"')[2]


def test_a_large_group_is_spread_over_packs(models, mixed, tmp_path):
    seen, path = Packs(), write_rows(tmp_path / "row.jsonl", mixed[1][:1])
    model = {"objective": GRPO([vowels], 8, 20, beta=0.1)}
    fit(models(), path, tmp_path, model, {"max_pack_tokens": 100}, callbacks=[seen])
    assert sum(len(pack.rows) for pack in seen.packs) == 8 and max(len(pack.input_ids) for pack in seen.packs) <= 100


@slow
@pytest.mark.parametrize("updates", [1, 3])
def test_the_command_resumes_exactly_also_between_updates(updates, start, mixed, tmp_path):
    arguments = {"rewards": ["post_training.vowels"], "updates": updates, "beta": 0.1} | SMALL
    changes = {"data.train": mixed[0], "model.objective": {"class_path": "GRPO", "init_args": arguments}}
    changes |= {"model.lora.dropout": 0, "model.lora.r": 16, "model.scheduler.name": "constant"}
    changes["model.scheduler.warmup"] = 0
    assert run_cli(*fit_arguments(start, tmp_path / "whole", changes)).code == 0
    for steps in (2, 6):
        result = run_cli(*fit_arguments(start, tmp_path / "parts", changes | {"trainer.max_steps": steps}))
        assert result.code == 0, result.err
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")

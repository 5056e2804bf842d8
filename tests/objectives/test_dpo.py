"""DPO against TRL, and against the plain computation where TRL takes no such rows."""

import json
import math

import pytest
import torch
from chats import chat, stock_model, write_rows
from commands import run_cli
from peft import get_peft_model_state_dict
from post_training import pairs_of, picture_questions, rejected_side, row_log_prob, trl_dpo
from runs import distance, fit, history, pack_of, weights
from short_runs import fit_arguments, outcome
from torch.nn.functional import logsigmoid
from transformers import AutoProcessor

from vl_lightning import DPO, LoRA, UserError
from vl_lightning.families.registry import FAMILIES
from vl_lightning.training.policy import StepPolicy

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def start(models, mixed, tmp_path_factory):
    """An adapter to continue."""
    root = tmp_path_factory.mktemp("start")
    fit(models(), mixed[0], root, {"lora": LoRA(r=4, alpha=4)}, {"cache_dir": str(root / "cache")})
    return root / "adapter"


@pytest.fixture
def pairs(mixed, tmp_path):
    rows = pairs_of(mixed[1])
    rows[0] = mixed[1][0] | {"rejected_images": mixed[1][7]["images"]}
    return write_rows(tmp_path / "pairs.jsonl", rows), rows


@pytest.mark.parametrize(
    ("ours", "theirs", "accumulation"),
    [
        ({}, {}, 1),
        pytest.param({"loss": "hinge", "beta": 0.3}, {"loss_type": ["hinge"], "beta": 0.3}, 3, marks=slow),
        pytest.param({"loss": "ipo", "beta": 2.0}, {"loss_type": ["ipo"], "beta": 2.0}, 2, marks=slow),
        pytest.param({"sft_weight": 0.4}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.4]}, 6, marks=slow),
    ],
)
def test_the_adapter_equals_trls(ours, theirs, accumulation, models, mixed, start, tmp_path):
    questions = picture_questions(mixed[1])
    rows = [{"prompt": q, "image": path, "chosen": a, "rejected": a[:5].upper()} for q, path, a in questions]
    path = write_rows(tmp_path / "pairs.jsonl", rows)
    fit(start, path, tmp_path, {"objective": DPO(**ours)}, max_steps=3, accumulate_grad_batches=accumulation)
    expected = trl_dpo(models(), start, questions, tmp_path / "trl", 3, **theirs)
    assert distance(weights(tmp_path / "adapter"), expected) < 1e-5
    assert distance(weights(tmp_path / "adapter"), expected, start=weights(start)) < 1e-3


def smoothed(margin):
    return -0.8 * logsigmoid(margin) - 0.2 * logsigmoid(-margin)


def log_odds(mean):
    return torch.log(mean.exp() / (1 - mean.exp()))


@pytest.mark.parametrize(
    ("options", "of_a_pair"),
    [
        pytest.param({"label_smoothing": 0.2}, lambda ratios, _: smoothed(0.1 * (ratios[0] - ratios[1])), marks=slow),
        ({"loss": "simpo", "beta": 2.0, "gamma": 1.0}, lambda _, means: -logsigmoid(2 * (means[0] - means[1]) - 1)),
        pytest.param({"loss": "orpo"}, lambda _, m: -0.1 * logsigmoid(log_odds(m[0]) - log_odds(m[1])), marks=slow),
    ],
)
def test_mixed_rows_get_the_plain_computation(options, of_a_pair, models, pairs, start, tmp_path):
    fit(start, pairs[0], tmp_path, {"objective": DPO(**options)}, max_steps=2, accumulate_grad_batches=3)
    model, processor = stock_model(models(), start, trainable=True), AutoProcessor.from_pretrained(models())
    optimizer, reference = torch.optim.SGD([it for it in model.parameters() if it.requires_grad], lr=0.5), None
    for line in history(tmp_path):
        scored = [[row_log_prob(model, processor, side) for side in (row, rejected_side(row))] for row in pairs[1]]
        sums = torch.stack([torch.stack([value for value, _ in pair]) for pair in scored]).T
        lengths = torch.tensor([[count for _, count in pair] for pair in scored]).T
        reference = sums.detach() if reference is None else reference
        loss = of_a_pair(sums - reference, sums / lengths).mean()
        loss = loss - (options.get("loss") == "orpo") * sums[0].sum() / lengths[0].sum()
        logged = [line[f"train/{name}"] for name in ("loss", "chosen_log_prob", "rejected_log_prob")]
        assert logged == pytest.approx([loss.item(), *sums.mean(dim=1).tolist()], rel=1e-4)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert distance(weights(tmp_path / "adapter"), get_peft_model_state_dict(model), start=weights(start)) < 1e-4


@pytest.mark.parametrize(
    "model",
    [
        {},
        pytest.param({"lora": None}, marks=slow),
        pytest.param({"lora": LoRA(parts=["language", "vision"], dora=True), "train": ["merger"]}, marks=slow),
        pytest.param({"quantization": "nf4"}, marks=slow),
    ],
)
def test_the_reference_is_the_start_and_is_computed_once(model, models, pairs, start, tmp_path, monkeypatch):
    calls, stock = [], StepPolicy.scored
    monkeypatch.setattr(
        StepPolicy, "scored", lambda self, *a, **k: calls.append(self.is_training) or stock(self, *a, **k)
    )
    settings = {"objective": DPO(), "optimizer": {"name": "sgd", "lr": 0.02}} | model
    fit(models() if model else start, pairs[0], tmp_path, settings, {"val": pairs[0]}, max_steps=3)
    first, second, third = history(tmp_path)
    assert first["train/loss"] == pytest.approx(math.log(2), abs=1e-5) and abs(first["train/margin"]) < 1e-5
    assert third["train/loss"] < second["train/loss"] < math.log(2) and third["val/accuracy"] > 0.7
    assert third["train/margin"] == pytest.approx(second["val/margin"], rel=2e-3)  # the same weights and rows
    assert third["train/margin"] == pytest.approx(
        third["train/chosen_reward"] - third["train/rejected_reward"], rel=1e-4
    )
    assert calls == [True, False]  # training's, and the first validation's


@slow
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "qwen3_vl"])
def test_every_family_learns_the_preference(family, models, mixed_for, tmp_path):
    path = write_rows(tmp_path / "pairs.jsonl", pairs_of(mixed_for(family)[1][:4]))
    fit(models(family), path, tmp_path, {"objective": DPO(), "optimizer": {"name": "sgd", "lr": 0.01}}, max_steps=2)
    first, second = history(tmp_path)
    assert first["train/loss"] == pytest.approx(math.log(2), abs=1e-5) and second["train/margin"] > 0.01


def test_a_pair_holds_its_prompt_and_image_once(models, mixed, tmp_path):
    path = write_rows(tmp_path / "pair.jsonl", pairs_of(mixed[1][:1]))
    pack = pack_of(fit(models(), path, tmp_path, {"objective": DPO()}))
    assert len(pack.rows) == 2 and len(pack.media_positions) == 4
    assert len(pack.input_ids) < 0.7 * sum(pack.visibility.row_lengths)


@slow
def test_the_command_resumes_exactly_and_validates_against_the_runs_reference(start, pairs, tmp_path):
    changes = {"data.train": pairs[0], "data.val": pairs[0], "model.objective": "DPO", "model.lora.dropout": 0}
    changes |= {"model.lora.r": 16, "model.scheduler.name": "constant", "model.scheduler.warmup": 0}
    assert run_cli(*fit_arguments(start, tmp_path / "whole", changes)).code == 0
    for steps in (2, 6):
        result = run_cli(*fit_arguments(start, tmp_path / "parts", changes | {"trainer.max_steps": steps}))
        assert result.code == 0, result.err
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")

    assert run_cli("validate", "--config", tmp_path / "whole/config.yaml").code == 0
    [evaluation] = map(json.loads, (tmp_path / "whole/evaluations.jsonl").read_text().splitlines())
    assert evaluation["scores"]["val/margin"] == pytest.approx(history(tmp_path / "whole")[-1]["val/margin"], rel=1e-4)


def test_a_row_that_is_no_pair_and_wrong_settings_are_refused(models, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [*pairs_of([chat("a", "b")]), chat("c", "d")])
    with pytest.raises(UserError, match=r"rows.jsonl:2 has no rejected answer.*columns"):
        fit(models(), path, tmp_path, {"objective": DPO()})
    for options in ({"loss": "ipo", "label_smoothing": 0.1}, {"gamma": 1.0}, {"beta": 0}, {"loss": "kto"}):
        with pytest.raises(UserError, match="model.objective"):
            DPO(**options)

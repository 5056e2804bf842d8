"""A user's objective: its one definition gives the gradient and the log."""

import json

import pytest
import torch
from chats import stock_inputs, stock_model
from commands import run_cli
from peft import get_peft_model_state_dict
from runs import distance, fit, history, weights
from short_runs import fit_arguments
from transformers import AutoProcessor

from vl_lightning import LoRA, Objective, Term, UserError


class Saturating(Objective):
    """Not linear in the log-probabilities, and a mean over rows."""

    def __init__(self, scale: float = 1.0):
        self.scale = scale

    def loss(self, scored, step):
        labels = [row.labels for row in scored.pack.rows]
        likelihood = (scored.by_row(scored.log_probs) / scored.log_probs.new_tensor(labels) / 4).exp()
        return {"miss": Term(1 - likelihood, [1] * len(labels), step.rows, weight=self.scale)}


@pytest.mark.parametrize("accumulation", [1, 11])
def test_gradient_and_log_equal_the_plain_computation(accumulation, models, mixed, tmp_path):
    base, (path, rows), start = models(), mixed, tmp_path / "start/adapter"
    fit(base, path, start.parent, {"lora": LoRA(r=4, alpha=4)})
    data = {"val": path}
    fit(start, path, tmp_path, {"objective": Saturating(3)}, data, accumulate_grad_batches=accumulation)

    stock, processor = stock_model(base, start, trainable=True), AutoProcessor.from_pretrained(base)

    def plain_miss():
        encoded = [stock_inputs(processor, row) for row in rows]
        return sum(1 - (-stock(**inputs, labels=labels).loss / 4).exp() for inputs, labels in encoded) / len(rows)

    miss = plain_miss()
    (3 * miss).backward()
    torch.optim.SGD([parameter for parameter in stock.parameters() if parameter.requires_grad], lr=0.5).step()
    assert distance(weights(tmp_path / "adapter"), get_peft_model_state_dict(stock), start=weights(start)) < 1e-4
    [line] = history(tmp_path)
    logged = [line["train/miss"], line["train/loss"], line["val/miss"]]
    assert logged == pytest.approx([miss.item(), 3 * miss.item(), plain_miss().item()], rel=1e-5)


@pytest.mark.slow
def test_the_command_names_it_stores_it_and_resumes_only_with_it(models, tmp_path):
    objective = {"class_path": "test_objectives.Saturating", "init_args": {"scale": 2.0}}
    assert run_cli(*fit_arguments(models(), tmp_path, {"model.objective": objective})).code == 0
    assert json.loads((tmp_path / "adapter/vl_lightning.json").read_text())["settings"]["objective"] == objective
    assert "after step 6" in run_cli("fit", "--config", tmp_path / "config.yaml", "--trainer.max_steps=7").out
    result = run_cli(*fit_arguments(models(), tmp_path, {"model.objective": "SFT", "trainer.max_steps": 8}))
    assert result.code == 1 and "model.objective changed" in result.err


def test_another_class_is_refused(models, tmp_path):
    with pytest.raises(UserError, match="model.objective: the class must extend vl_lightning.Objective"):
        fit(models(), "synthetic", tmp_path, {"objective": {"class_path": "pathlib.Path"}})

"""The head protocol, through training, saving and loading."""

import json
import sys

import pytest
import torch
from chats import stock_inputs, stock_model, write_rows
from runs import distance, fit, history, trainer, weights
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoProcessor

import vl_lightning
from vl_lightning import Checkpointer, Head, LoRA, UserError, VLDataModule, VLModule
from vl_lightning.export.folder import export
from vl_lightning.heads import Classification, Regression


class Probe(Head):
    """Predicts the states that it is given."""

    tokens, uses_frames = ("<probe>",), True

    def build(self, hidden_size):
        self.layer = nn.Linear(hidden_size, 1)
        self.register_buffer("calls", torch.zeros(()))

    def target(self, row):
        return row.fields.get("label")

    def loss(self, states, targets):
        self.calls += 1
        return (self.layer(torch.stack([row.tokens["<probe>"] for row in states]))[:, 0] - torch.tensor(targets)) ** 2

    def predict(self, states):
        frames = [None if row.frames is None else row.frames.tolist() for row in states]
        return [
            {"end": row.end.tolist(), "token": row.tokens["<probe>"].tolist(), "frames": own, "times": row.times}
            for row, own in zip(states, frames, strict=True)
        ]


@pytest.fixture
def labelled(mixed, tmp_path):
    """Five of the eight rows have a label."""
    rows = [row | ({"label": number % 3} if number in (0, 2, 3, 5, 6) else {}) for number, row in enumerate(mixed[1])]
    return write_rows(tmp_path / "labelled.jsonl", rows), rows


def predicted(adapter, path, root, **model):
    trainer(root).predict(
        VLModule(adapter, generation={"max_new_tokens": 1}, **model), VLDataModule(predict=path, num_workers=0)
    )
    return [json.loads(line) for line in (root / "predictions.jsonl").read_text().split("\n")[:-1]]


def test_heads_get_the_stock_models_final_states(models, labelled, tmp_path):
    path, rows = labelled
    fit(models(), path, tmp_path, {"heads": {"probe": Probe()}})
    stock, processor = stock_model(models(), tmp_path / "adapter"), AutoProcessor.from_pretrained(tmp_path / "adapter")
    for row, line in zip(rows, predicted(tmp_path / "adapter", path, tmp_path), strict=True):
        *earlier, question, answer = row["messages"]
        asked = row | {"messages": [*earlier, question | {"content": question["content"] + "<probe>"}, answer]}
        inputs, _ = stock_inputs(processor, asked, prompt_only=True)
        hidden, ids, seen = (
            stock.model.model(**inputs).last_hidden_state[0],
            inputs["input_ids"][0],
            line["heads"]["probe"],
        )
        expected = {"end": hidden[-1], "token": hidden[ids == 274][0]}
        if "videos" in row:
            expected["frames"] = hidden[ids == stock.config.video_token_id].view(3, 4, -1).mean(dim=1)
            assert seen["times"] == pytest.approx([0.25, 1.375, 2.5])
        torch.testing.assert_close({key: torch.tensor(seen[key]) for key in expected}, expected, atol=1e-4, rtol=1e-4)


def test_a_heads_loss_is_its_weighted_mean_over_the_steps_targets(models, labelled, tmp_path):
    def update(name, rows, weight=1.0, token_loss_weight=0, **options):
        model = {"heads": {"kind": Classification(num_labels=3, weight=weight)}, "token_loss_weight": token_loss_weight}
        fit(models(), write_rows(tmp_path / f"{name}.jsonl", rows), tmp_path / name, model, **options)
        return torch.cat(
            [value.flatten() for key, value in weights(tmp_path / name / "adapter").items() if "lora_B" in key]
        )

    rows = labelled[1]
    with_label = [row for row in rows if "label" in row]
    head = torch.stack([update(f"row{number}", [row]) for number, row in enumerate(with_label)]).mean(dim=0)
    tokens = update("tokens", rows, weight=0.0, token_loss_weight=1.0)
    both = update("both", rows, weight=3.0, token_loss_weight=0.5, accumulate_grad_batches=7)
    assert (both - (3 * head + 0.5 * tokens)).norm() < 1e-5 * both.norm()
    alone = [history(tmp_path / f"row{number}")[0]["train/loss"] for number in range(5)]
    assert history(tmp_path / "both")[0]["train/kind/loss"] == pytest.approx(sum(alone) / 5, rel=1e-5)


def test_head_training_resumes_exactly_through_steps_without_a_target(models, labelled, tmp_path):
    model, data = {"heads": {"probe": Probe()}, "optimizer": {"lr": 1e-2}}, {"global_batch_size": 1}
    fit(
        models(),
        labelled[0],
        tmp_path / "whole",
        model,
        data,
        max_steps=8,
        callbacks=[Checkpointer({"every_n_steps": 3})],
    )
    fit(
        models(),
        labelled[0],
        tmp_path / "resumed",
        model,
        data,
        tmp_path / "whole/checkpoints/step-000003",
        max_steps=8,
    )
    resumed = weights(tmp_path / "resumed/adapter")
    assert distance(resumed, weights(tmp_path / "whole/adapter")) == 0
    assert resumed["probe.calls"] == 5


def test_head_lr_moves_only_the_head(models, labelled, tmp_path):
    model = {"heads": {"size": Regression(field="label")}, "optimizer": {"name": "sgd", "lr": 0, "head_lr": 0.01}}
    fit(models(), labelled[0], tmp_path, model, {"val": labelled[0]}, max_steps=3)
    errors = [line["val/size/mse"] for line in history(tmp_path)]
    assert errors[0] > errors[1] > errors[2]
    assert not any(value.any() for name, value in weights(tmp_path / "adapter").items() if "lora_B" in name)


@pytest.mark.parametrize("lora", [LoRA(), None])
def test_load_predict_and_export_carry_heads(lora, models, labelled, tmp_path):
    path, rows = labelled[0], [row for row in labelled[1] if "label" in row]
    model = {
        "lora": lora,
        "heads": {"size": Regression(field="label")},
        "token_loss_weight": 0,
        "optimizer": {"lr": 1e-2},
    }
    fit(models(), write_rows(tmp_path / "rows.jsonl", rows), tmp_path, model, max_steps=2)
    folders = [tmp_path / "adapter"]
    if lora:
        export(tmp_path / "adapter", tmp_path / "merged", merge=True)
        folders.append(tmp_path / "merged")
    expected = [line["heads"]["size"] for line in predicted(folders[0], path, tmp_path)]
    assert len(set(expected)) == 8
    for folder in folders:
        assistant = vl_lightning.load(folder)
        assert [assistant.predict(row)["heads"]["size"] for row in labelled[1]] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(UserError, match="writes no text"):
        assistant.ask("Anything?")


def test_roles_keep_their_own_heads(models, labelled, tmp_path):
    for name, head in {"probe": Probe(), "size": Regression(field="label")}.items():
        fit(models(), labelled[0], tmp_path / name, {"heads": {name: head}, "generation": {"max_new_tokens": 2}})
    together = vl_lightning.load({name: tmp_path / name / "adapter" for name in ("probe", "size")})
    for name in ("size", "probe"):
        alone = vl_lightning.load(tmp_path / name / "adapter").predict(labelled[1][3])
        assert list(alone["heads"]) == [name]
        assert together.use(name).predict(labelled[1][3]) == alone
    assert "heads" not in together.use(None).predict(labelled[1][3], max_new_tokens=1)


def test_a_missing_head_tensor_is_an_error(models, labelled, tmp_path):
    fit(models(), labelled[0], tmp_path, {"heads": {"probe": Probe()}})
    path = tmp_path / "adapter/heads.safetensors"
    save_file({name: value.clone() for name, value in load_file(path).items() if name != "probe.calls"}, path)
    with pytest.raises(UserError, match="lacks 1 .*heads.probe.calls"):
        vl_lightning.load(tmp_path / "adapter")
    with pytest.raises(UserError, match="lacks 1 .*heads.probe.calls"):
        predicted(tmp_path / "adapter", labelled[0], tmp_path)


def test_a_class_that_only_a_file_names_is_imported_only_when_trusted(models, labelled, tmp_path, monkeypatch):
    fit(models(), labelled[0], tmp_path, {"heads": {"size": Regression(field="label")}})
    (tmp_path / "strangers_head.py").write_text(
        "from vl_lightning.heads import Regression\nclass Mine(Regression): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    description = tmp_path / "adapter/vl_lightning.json"
    description.write_text(description.read_text().replace("vl_lightning.heads.Regression", "strangers_head.Mine"))
    with pytest.raises(UserError, match="trust_heads"):
        vl_lightning.load(tmp_path / "adapter")
    with pytest.raises(UserError, match="trust_heads"):
        predicted(tmp_path / "adapter", labelled[0], tmp_path)
    assert "strangers_head" not in sys.modules
    assert "size" in predicted(tmp_path / "adapter", labelled[0], tmp_path, trust_heads=True)[0]["heads"]
    del sys.modules["strangers_head"]
    assert (
        "size"
        in vl_lightning.load(tmp_path / "adapter", trust_heads=True).predict({"question": "?"}, max_new_tokens=1)[
            "heads"
        ]
    )

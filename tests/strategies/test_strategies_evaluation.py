"""Scores and predictions do not depend on the strategy, and faults reach all ranks together."""

import json
from pathlib import Path

import pytest
import runs
import torch
from chats import chat, write_rows
from lightning.pytorch import Callback
from media_files import write_image
from strategy_runs import EVERY_PART, assert_same, devices, fit, fit_here, launch, make_strategy

from vl_lightning import UserError, VLDataModule, VLModule
from vl_lightning.heads import Classification

pytestmark = pytest.mark.slow


def _whole_session(name, base, path, root):
    """A loaded model is scored, trained, scored by the same trainer, and loaded again from its result."""
    settings = {"metrics": ["cer", "exact_match"], "generation": {"max_new_tokens": 5}}
    heads = {"heads": {"kind": Classification(num_labels=3)}, "optimizer": {"name": "sgd", "lr": 0.05}}
    module = VLModule(base, **runs.SGD | EVERY_PART | settings | heads)
    data = VLDataModule(path, path, path, path, global_batch_size=4, num_workers=0)

    def new_trainer():
        return runs.trainer(root, strategy=make_strategy(name), devices=devices(name), max_steps=2)

    trainer = new_trainer()
    scores = {"untuned": trainer.validate(module, data, verbose=False)[0]}
    trainer.fit(module, data)
    scores["in fit"] = module.scores
    scores["test"] = trainer.test(module, data, verbose=False)[0]
    trainer.predict(module, data)
    trainer.strategy.barrier()
    predictions = (root / "predictions.jsonl").read_text()
    scores["loaded"] = new_trainer().test(VLModule(root / "adapter", **settings), data, verbose=False)[0]
    return scores, predictions


@pytest.fixture(scope="module")
def session(models, mixed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("session")
    # Five rows: the last pack of one rank is empty.
    path = write_rows(folder / "rows.jsonl", [row | {"label": number % 3} for number, row in enumerate(mixed[1][:5])])
    return path, _whole_session("one", models(), path, folder)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3"])
def test_scores_and_predictions_equal_one_device(strategy, session, models, tmp_path):
    path, (expected, expected_predictions) = session
    assert len(expected_predictions.splitlines()) == 5 and expected["loaded"] == pytest.approx(expected["test"])
    assert expected["in fit"]["val/loss"] < expected["untuned"]["val/loss"]
    for scores, predictions in launch(strategy, _whole_session, models(), path, tmp_path):
        assert predictions == expected_predictions
        for stage, values in expected.items():
            assert scores[stage] == pytest.approx(values, rel=1e-5), stage


class _Poison(Callback):
    """Makes the loss of the second row infinite in the second step."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        for place, row in enumerate(batch.pack.rows):
            if row.number == 1 and trainer.global_step == 1:
                batch.pack.label_weights[batch.pack.label_rows == place] = torch.inf


def _message_of_a_poisoned_run(name, *args):
    with pytest.raises(UserError) as error:
        fit_here(name, *args, callbacks=[_Poison()], max_steps=3, save_every=1)
    return str(error.value)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3"])
def test_a_non_finite_loss_stops_all_ranks_and_names_the_row(strategy, models, mixed, tmp_path):
    first, second = launch(strategy, _message_of_a_poisoned_run, models(), mixed[0], tmp_path)
    assert first == second and "loss is not finite in step 2" in first
    assert first.count("train.jsonl") == 1 and "train.jsonl:2." in first
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["step-000001"]


class _Damage(Callback):
    def __init__(self, path):
        self.path = path

    def on_train_start(self, trainer, module):
        Path(self.path).write_bytes(b"no longer an image")
        trainer.strategy.barrier()


def test_a_file_that_breaks_in_mid_run_is_skipped_in_step(models, mixed, tmp_path):
    image = tmp_path / "doomed.png"
    rows = [*mixed[1][:2], mixed[1][4], chat("<image>And this?", "Gone.", images=[str(image)]), *mixed[1][5:7]]
    path, done = write_rows(tmp_path / "rows.jsonl", rows), {}
    data = {"global_batch_size": 2, "shuffle": False, "on_error": "skip"}
    for name in ("one", "zero3", "fsdp"):
        write_image(image, 64, 64, 0)
        done[name] = fit(
            name, models(), path, tmp_path / name, EVERY_PART, data, max_steps=3, callbacks=[_Damage(image)]
        )
        assert_same(done[name], done["one"])
        [skipped] = map(json.loads, (tmp_path / name / "skipped.jsonl").read_text().splitlines())
        assert skipped["where"].endswith("rows.jsonl:4")

"""Every score names its weights and rows, and every change of a setting is on record."""

import json
import shutil

import pytest
import yaml
from chats import chat, stock_inputs, stock_model, write_rows
from commands import run_cli
from runs import fit, history, trainer
from short_runs import fit_arguments
from transformers import AutoProcessor, GenerationConfig

import vl_lightning
from vl_lightning import Checkpointer, VLDataModule, VLModule
from vl_lightning.report.records import RunRecords
from vl_lightning.report.scores import scores
from vl_lightning.run_folder import RunFolder

pytestmark = pytest.mark.slow

ROWS = [chat("A?", "one<t>"), chat("B?", "a much longer answer")]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def learned(models, tmp_path_factory):
    """A run that knows ROWS by heart, on a base that stops only at <|endoftext|> and samples."""
    root = tmp_path_factory.mktemp("learned")
    base = shutil.copytree(models(), root / "model")
    end = AutoProcessor.from_pretrained(base).tokenizer.convert_tokens_to_ids("<|endoftext|>")
    GenerationConfig(eos_token_id=end, do_sample=True, temperature=5.0).save_pretrained(base)
    model = {"train": ["embeddings"], "new_tokens": ["<t>"], "optimizer": {"lr": 1e-2}}
    fit(base, ROWS, root / "run", model, {"val": ROWS}, max_steps=60, val_check_interval=60)
    return root / "run"


def test_a_continued_runs_config_scores_that_run(models, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    settings = {"data.val": "synthetic", "data.test": "synthetic", "trainer.max_steps": 2, "model.lora.dropout": 0}
    assert run_cli(*fit_arguments(models(), a, settings)).code == 0
    assert run_cli(*fit_arguments(a / "adapter", b, settings | {"trainer.max_steps": 3})).code == 0
    logged = history(b)

    def scored(command, *flags):
        result = run_cli(command, "--config", b / "config.yaml", *flags)
        record = lines(b / "evaluations.jsonl")[-1]
        assert f"Using {record['weights']}." in result.out and (record["sources"], record["rows"]) == (
            ["synthetic"],
            12,
        )
        return record

    own, other = scored("validate"), scored("test", "--model.name_or_path", a / "adapter")
    assert own["weights"] == f"the trained weights in {b / 'adapter'} (step 3)"
    assert own["scores"]["val/loss"] == pytest.approx(logged[-1]["val/loss"])
    assert other["weights"] == f"the trained weights in {a / 'adapter'} (step 2)" and history(b) == logged
    assert other["weights"] in (b / "report.html").read_text()


def test_the_base_is_never_used_silently(models, tmp_path, capsys):
    arguments = fit_arguments(models(), tmp_path, {"data.test": "synthetic"}, "test")
    result = run_cli(*arguments, "--ckpt_path", "last")
    assert result.code == 1 and "has no checkpoint" in result.err
    assert f"Using the base model {models()}, with no training." in run_cli(*arguments).out
    module = fit(models(), ROWS, tmp_path / "live", {"generation": {"max_new_tokens": 1}}, max_steps=2)
    trainer(tmp_path / "other").predict(module, VLDataModule(predict=ROWS, num_workers=0))
    name = f"the weights trained in {tmp_path / 'live'}, after step 2"
    assert name in capsys.readouterr().out and lines(tmp_path / "other/evaluations.jsonl")[0]["weights"] == name


@pytest.mark.parametrize(("name", "falls"), [("WordErrorRate", True), ("mistakes", True), ("exact_match", False)])
def test_checkpoints_the_schedule_and_the_report_agree_on_what_is_better(name, falls, models, tmp_path):
    metric = name if name == "exact_match" else {"class_path": "torchmetrics.text.WordErrorRate", "name": name}
    checkpointer = Checkpointer({"monitor": f"val/{name}"})
    model = {"metrics": [metric], "generation": {"max_new_tokens": 1}}
    model["scheduler"] = {"name": "plateau", "monitor": f"val/{name}", "warmup": 0}
    module = fit(models(), ROWS, tmp_path, model, {"val": ROWS}, callbacks=[checkpointer])
    for best in (checkpointer.best, module.stage.rates.schedule.plateau):
        assert best.update({best.metric: best.value - 1}) == falls
    records = RunRecords(RunFolder(tmp_path))
    assert {score.name: score.sign for score in scores(records.curves, records.lower_is_better)}[name] == 1 - 2 * falls


def test_the_best_score_does_not_survive_other_validation_rows(models, tmp_path, capsys):
    def run(val, steps):
        checkpointer, newest = Checkpointer({"monitor": "val/loss"}), Checkpointer.newest(tmp_path)
        fit(models(), ROWS[:1], tmp_path, (), {"val": val}, newest, max_steps=steps, callbacks=[checkpointer])
        return checkpointer

    easy = run(ROWS[:1], 3).best.value
    hard = run([chat("Z?", "ZYXW")], 4)
    assert hard.best_step == 4 and hard.best.value > easy and "starts anew" in capsys.readouterr().out


def test_changed_settings_are_named_and_the_earlier_ones_kept(models, tmp_path):
    arguments = fit_arguments(models(), tmp_path, {"trainer.max_steps": 2})
    run_cli(*arguments)
    changed = [*arguments, "--model.optimizer.lr=0.5", "--checkpoint.keep=5"]
    out = run_cli(*changed).out
    assert "have not been applied" in out and "model.optimizer.lr was 0.01, and is 0.5" in out
    out = run_cli(*changed, "--trainer.max_steps=3").out
    expected = {"checkpoint.keep": [3, 5], "model.optimizer.lr": [0.01, 0.5], "trainer.max_steps": [2, 3]}
    assert [(line["setting"], [line["was"], line["now"]]) for line in lines(tmp_path / "changes.jsonl")] == [
        *expected.items()
    ]
    assert all(out.count(f"after step 2: {key} was {was}, and is {now}.") == 1 for key, (was, now) in expected.items())
    assert yaml.safe_load((tmp_path / "config.until-step-2.yaml").read_text())["model"]["optimizer"]["lr"] == 0.01


def test_two_tests_do_not_mix_and_leave_the_validation_gallery(learned, tmp_path, capsys):
    run = shutil.copytree(learned, tmp_path / "run")
    gallery = (run / "gallery.json").read_text()

    def tested(rows, metric, most):
        module = VLModule(run / "adapter", metrics=[metric], generation={"max_new_tokens": most})
        trainer(run).test(module, VLDataModule(test=rows, num_workers=0, on_error="skip"), verbose=False)
        return {key for key in history(run)[-1] if key.startswith("test/")}, lines(run / "test_predictions.jsonl")

    assert "test/cer" in tested(ROWS[:1], "cer", 30)[0]
    logged, predictions = tested([*ROWS, {"id": "bad"}], "exact_match", 8)
    assert logged == {"test/loss", "test/token_accuracy", "test/exact_match", "test/truncated"}
    assert [(line["prediction"], line.get("truncated")) for line in predictions] == [
        ("one<t>", None),
        ("a much l", True),
        (None, None),
    ]
    assert [line["scores"]["exact_match"] for line in predictions[:2]] == [1, 0] and predictions[2]["id"] == "bad"
    assert history(run)[-1]["test/truncated"] == 1 and "1 of 2 answers were cut off" in capsys.readouterr().out
    assert [line["rows"] for line in lines(run / "evaluations.jsonl")] == [1, 2]
    assert (run / "gallery.json").read_text() == gallery
    assert run_cli("report", run).code == 0 and "cut off at max_new_tokens" in (run / "report.html").read_text()


def test_a_skipped_prediction_keeps_its_own_id(models, tmp_path):
    rows = [{"id": number, "question": "Q"} for number in (1, 2, 3, 4)]
    rows[2]["image"] = "gone.png"
    path = write_rows(tmp_path / "in.jsonl", [*rows, []])
    module = VLModule(models(), generation={"max_new_tokens": 1})
    trainer(tmp_path).predict(module, VLDataModule(predict=path, on_error="skip", num_workers=0))
    assert [line["id"] for line in lines(tmp_path / "predictions.jsonl")] == [1, 2, 3, 4, None]


def test_a_merged_model_answers_as_ask_does(learned, tmp_path):
    assert run_cli("export", learned, tmp_path / "merged", "--merge").code == 0
    processor, merged = AutoProcessor.from_pretrained(tmp_path / "merged"), stock_model(tmp_path / "merged")
    assistant = vl_lightning.load(learned / "adapter", device="cpu")
    for row in ROWS:
        inputs, _ = stock_inputs(processor, row, prompt_only=True)
        answer = processor.decode(
            merged.generate(**inputs)[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        assert answer == assistant.ask(row["messages"][0]["content"]) == row["messages"][1]["content"]

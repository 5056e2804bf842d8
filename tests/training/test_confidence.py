"""A run calibrates its confidence, and the calibration stays with exactly its weights."""

import json
import math
import shutil

import pytest
import torch
import yaml
from chats import chat, stock_inputs, stock_model, write_rows
from commands import run_cli
from lightning.pytorch.callbacks import EMAWeightAveraging
from runs import fit, trainer
from safetensors.torch import load_file, save_file
from short_runs import fit_arguments
from strategy_runs import devices, launch, make_strategy
from transformers import AutoProcessor

from vl_lightning import GRPO, Checkpointer, UserError, VLDataModule, VLModule, load
from vl_lightning.export.folder import export
from vl_lightning.heads import Classification

slow = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [1, 2]}, "k": {"type": "boolean"}},
    "required": ["n", "k"],
    "additionalProperties": False,
}
MODEL = {
    "train": ["embeddings"],
    "optimizer": {"lr": 1e-2},
    "metrics": ["json_f1"],
    "generation": {"json_schema": SCHEMA, "max_new_tokens": 24},
}


def row(letter, n, **more):
    return {"question": f"{letter}?", "answer": json.dumps({"n": n, "k": True}), **more}


TRAIN = [row("A", 1)] * 4 + [row("B", 2)] * 3 + [row("B", 1)]
VAL = [row("A", 1)] * 30 + [row("B", 2)] * 9 + [row("B", 1)] * 21
"""The model is sure of A, and right. It leans to 2 for B, which is right three times in ten."""


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def calibrations(folder):
    return list(json.loads((folder / "vl_lightning.json").read_text())["calibration"].values())


def run(base, root, model=(), val=VAL, **options):
    data = {"val": write_rows(root / "val.jsonl", val), "global_batch_size": 8}
    return fit(base, write_rows(root / "train.jsonl", TRAIN), root, MODEL | dict(model), data, **options)


@pytest.fixture(scope="module")
def learned(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("learned")
    torch.manual_seed(0)
    callbacks = [Checkpointer({"every_n_steps": 30})]
    return root, run(models(), root, max_steps=60, check_val_every_n_epoch=60, callbacks=callbacks)


@pytest.fixture
def copied(learned, tmp_path):
    return shutil.copytree(learned[0], tmp_path / "run")


@slow
def test_confidence_is_the_share_of_such_answers_that_validation_found_right(learned, tmp_path):
    root, module = learned
    rows = [{"question": "A?", "id": "a"}, {"question": "B?", "id": "b"}]
    trainer(tmp_path).predict(VLModule(root), VLDataModule(predict=write_rows(tmp_path / "in.jsonl", rows)))
    export(root, tmp_path / "merged", merge=True)
    of_models = [load(source).predict(rows) for source in (root, module, tmp_path / "merged")]
    for sure, unsure in [lines_of(tmp_path / "predictions.jsonl"), *of_models]:
        assert (sure["id"], json.loads(unsure["prediction"])) == ("a", {"n": 2, "k": True})
        assert sure["calibrated"] and sure["confidence"] > 0.95
        assert unsure["confidence"] == pytest.approx(0.3, abs=0.03)
        assert unsure["fields"]["n"] == {"value": 2, "confidence": pytest.approx(0.3, abs=0.05), "calibrated": True}
        assert unsure["fields"]["k"]["confidence"] > 0.9
    answer = load(root).ask("B?")
    assert answer.calibrated and answer.confidence == pytest.approx(0.3, abs=0.03)
    assert load(root).ask("A?", max_new_tokens=4).confidence == 0
    [stored] = calibrations(root / "adapter")
    assert stored["qualities"]["answers"]["error"] < 0.1 < stored["qualities"]["answers"]["raw_error"]
    page = (root / "report.html").read_text()
    assert "against the share of fields kept" in page and "the rows do not support it" in page
    held_out = {line["confidence"] for line in lines_of(root / "val_predictions.jsonl") if line["question"] == "B?"}
    assert max(held_out) - min(held_out) > 0.01  # each from the curve of the other folds


@slow
def test_other_weights_and_other_settings_are_not_calibrated(learned, copied, tmp_path):
    assistant = load(copied)
    assert not assistant.ask("B?", json_schema=None).calibrated
    assert not assistant.ask("B?", temperature=0.5).calibrated
    assert assistant.ask("B?", temperature=0, max_new_tokens=99).calibrated
    assert not assistant.use(None).ask("B?", **MODEL["generation"]).calibrated
    assert [len(calibrations(folder)) for folder in sorted((copied / "checkpoints").glob("step-*"))] == [0, 1]

    module = fit(copied, copied / "train.jsonl", tmp_path / "continued", MODEL)
    assert not calibrations(tmp_path / "continued/adapter") and not load(module).ask("B?").calibrated

    weights = copied / "adapter/adapter_model.safetensors"
    save_file({name: 0.99 * value for name, value in load_file(weights).items()}, weights)
    assert not load(copied / "adapter").ask("B?").calibrated


@slow
def test_validate_calibrates_the_result_for_further_settings_and_keeps_the_runs_own(copied, tmp_path, capsys):
    def validate(rows, root=copied, **generation):
        data = VLDataModule(val=write_rows(tmp_path / "rows.jsonl", rows), num_workers=0)
        trainer(root).validate(VLModule(copied, metrics=["json_f1"], generation=generation), data, verbose=False)
        return calibrations(copied / "adapter")

    before = calibrations(copied / "adapter")
    rows = [row("A", 1)] * 30 + [row("B", 2)] * 30
    assert validate(rows) == before
    assert validate(rows, tmp_path, json_schema=None) == before
    assert validate(rows, json_schema=None)[:-1] == before
    assert "Stored that calibration" in capsys.readouterr().out
    assistant = load(copied)
    assert assistant.ask("B?").confidence < 0.4 < 0.9 < assistant.ask("B?", json_schema=None).confidence
    assert not list((copied / "adapter").glob("*set-aside*"))


@slow
def test_the_result_has_the_calibration_of_its_best_step_and_a_live_module_loses_it(models, tmp_path):
    model = {"generation": {"json_schema": {"enum": [1, 2]}, "max_new_tokens": 4}, "metrics": ["exact_match"]}
    worst = Checkpointer({"monitor": "val/loss", "mode": "max"})
    module = run(models(), tmp_path, model, max_steps=2, callbacks=[worst, EMAWeightAveraging(decay=0.5)])
    assert [item["step"] for item in calibrations(tmp_path / "adapter")] == [1]
    assert calibrations(tmp_path / "adapter") == calibrations(tmp_path / "checkpoints/step-000001")
    assistant = load(module)
    assert assistant.ask("A?").confidence == pytest.approx(load(tmp_path).ask("A?").confidence, rel=0.1)
    assert assistant.ask("A?").calibrated
    module.trainer.save_checkpoint(tmp_path / "last")
    assert not calibrations(tmp_path / "last")
    module.load_state_dict(module.state_dict())
    assert not assistant.ask("A?").calibrated


ONE_OR_TWO = {"generation": {"json_schema": {"enum": [1, 2]}, "max_new_tokens": 4}}
DIGITS = [chat("A?", "1")] * 30 + [chat("B?", "2")] * 20


@slow
def test_a_schema_alone_calibrates_the_last_step_whatever_its_epoch_and_across_a_resume(models, tmp_path):
    def curves_after(**more):
        saver = Checkpointer({"every_n_steps": 2})
        model = {"metrics": [], "generation": {"json_schema": {"enum": [[1], [2]]}, "max_new_tokens": 8}}
        val = [chat("A?", "[1]")] * 30 + [chat("B?", "[2]")] * 20
        run(models(), tmp_path, model, val, max_steps=3, check_val_every_n_epoch=2, callbacks=[saver], **more)
        [stored] = calibrations(tmp_path / "adapter")
        assert stored["step"] == 3 and load(tmp_path).ask("A?").calibrated
        return stored["curves"]["answers"]

    unbroken = curves_after()
    assert unbroken != calibrations(tmp_path / "checkpoints/step-000002")[0]["curves"]["answers"]
    shutil.rmtree(tmp_path / "adapter")
    assert curves_after(ckpt_path=tmp_path / "checkpoints/step-000002") == pytest.approx(unbroken)


@slow
@pytest.mark.parametrize("model", [{"generation": {"max_new_tokens": 4}}, ONE_OR_TWO], ids=["text", "schema"])
def test_grpo_is_calibrated_by_its_reward_and_its_result_stops_as_validation_did(model, models, tmp_path):
    any_byte = [*map(chr, range(128)), "\ufffd"]  # a random model would never end
    objective = GRPO(rewards=["number"], generations=2, max_new_tokens=4, stop=any_byte)
    run(models(), tmp_path, model | {"metrics": [], "objective": objective}, DIGITS)
    assistant = load(tmp_path)
    line = assistant.predict(DIGITS[0])
    assert line["calibrated"] and "truncated" not in line
    assert line["prediction"] == lines_of(tmp_path / "val_predictions.jsonl")[0]["prediction"]
    assert assistant.ask("A?", json_schema={"const": 7}).strip() == "7"
    [[predicted]] = trainer(tmp_path).predict(VLModule(tmp_path), VLDataModule(predict=DIGITS[:1], num_workers=0))
    assert predicted["calibrated"] and predicted["prediction"] == line["prediction"]


@slow
@pytest.mark.parametrize(
    ("metrics", "note"),
    [([], "validation generates no answers"), (["valid_json"], "none of the scores tells right answers")],
)
def test_a_run_that_lacks_only_a_metric_to_be_calibrated_says_so(metrics, note, models, tmp_path, capsys):
    model = {"metrics": metrics, "generation": {"max_new_tokens": 1}}
    run(models(), tmp_path, model, [chat("A?", "a cat")] * 50, max_steps=2)
    assert capsys.readouterr().out.count(f"{note}. Say in model.metrics") == 1


@slow
def test_with_few_rows_it_is_the_probability_that_stock_code_gives(learned, models, tmp_path):
    run(learned[0], tmp_path, {"optimizer": {"lr": 1e-6}}, val=VAL[:49])
    for generation in ({}, {"temperature": 0.01, "repetition_penalty": 1.001}):
        line = load(tmp_path).predict({"question": "B?"}, **generation)
        inputs, labels = stock_inputs(AutoProcessor.from_pretrained(models()), chat("B?", line["prediction"]))
        logits = stock_model(models(), tmp_path / "adapter")(**inputs).logits[0, :-1]
        labelled = labels[0, 1:] >= 0  # the last is the line break after the end token
        log_probs = logits[labelled].log_softmax(-1).gather(1, labels[0, 1:][labelled, None])[:-1, 0].tolist()
        assert not line["calibrated"] and line["confidence"] == pytest.approx(math.exp(sum(log_probs)), abs=2e-4)
        assert line["fields"]["n"]["confidence"] == pytest.approx(math.exp(sum(log_probs[5:8])), abs=2e-4)
    assert "Not calibrated, which takes 50 rows" in (tmp_path / "report.html").read_text()


@slow
def test_a_classification_head_alone_is_calibrated_too(models, tmp_path):
    rows = [{"question": "A?", "label": "a"}] * 45 + [{"question": "A?", "label": "b"}] * 15
    model = {"heads": {"kind": Classification(field="label", labels=["a", "b"])}, "token_loss_weight": 0}
    train = write_rows(tmp_path / "train.jsonl", rows[:8])
    fit(models(), train, tmp_path, model, {"val": write_rows(tmp_path / "val.jsonl", rows)}, max_steps=1)
    line = load(tmp_path).predict({"question": "A?"})
    assert line["heads"] == {"kind": "a"}
    assert line["calibrated"] and line["confidence"] == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("qwen4", marks=slow)])
def test_a_list_gives_what_its_rows_give_alone_in_fewer_passes(family, models, mixed, monkeypatch):
    assistant = load(models(family))
    rows = [*mixed[1][:4], mixed[1][0]]
    passes = []
    assistant.model.lm_head.register_forward_hook(lambda *_: passes.append(1))
    alone = [assistant.predict(row, max_new_tokens=3) for row in rows]
    assert len(passes) == 15
    monkeypatch.setattr("vl_lightning.inference.answering._PACK_TOKENS", 300)
    together = assistant.predict(iter(rows), max_new_tokens=3)
    assert len(passes) < 15 + 10
    assert together == [line | {"confidence": pytest.approx(line["confidence"], rel=0.1)} for line in alone]
    assert assistant.predict([]) == []
    with pytest.raises(UserError, match=r"rows\[1\]: .*gone.png"):
        assistant.predict([rows[0], {"question": "?", "image": "gone.png"}])
    with pytest.raises(UserError, match=r"rows\[0\]: not an object"):
        assistant.predict(["What is this?"])


@slow
def test_check_names_the_references_that_break_the_schema(models, tmp_path):
    answers = ['{"n": 1, "k": true}', '{"n": 3, "k": true}', "one", '{"k": true, "n": 1}', '```json\n{"n": 1}\n```']
    train = write_rows(tmp_path / "train.jsonl", [chat("A?", answer) for answer in answers])
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    model = ["--model.name_or_path", models(), "--model.generation.json_schema", tmp_path / "schema.json"]
    code, printed, _ = run_cli("check", *model, "--data.train", train)
    assert code == 1 and "4 reference answer(s) break" in printed and "train.jsonl:1:" not in printed
    causes = [
        "2: at $.n, 3 is not one of [1, 2]",
        "3: it is not JSON",
        "4: after '{\"' it cannot",
        "5: it is in a code",
    ]
    for cause in causes:
        assert f"train.jsonl:{cause}" in printed


@slow
def test_the_commands_keep_a_configs_schema_as_it_was_written(models, tmp_path):
    schema = {
        "type": "object",
        "properties": {"z.z": {"$ref": "#/$defs/small"}, "a": {"const": None}},
        "required": ["z.z", "a"],
        "additionalProperties": False,
        "$defs": {"small": {"enum": [1, "no"]}},
    }
    rows = write_rows(tmp_path / "rows.jsonl", [chat("A?", '{"z.z": 1, "a": null}'), chat("B?", "[]")])
    model = {"metrics": ["json_f1"], "generation": {"json_schema": schema, "max_new_tokens": 40}}
    (tmp_path / "given.yaml").write_text(yaml.safe_dump({"model": model}, sort_keys=False))
    root = tmp_path / "run"
    settings = {"data.train": rows, "data.val": rows, "trainer.max_steps": 1}
    fitted = run_cli(*fit_arguments(models(), root, settings), "--config", tmp_path / "given.yaml")
    assert "1 reference answer(s) break model.generation.json_schema" in fitted.out

    predict = ["predict", "--config", root / "config.yaml", "--data.predict", rows]
    assert "Confidence is the model's raw probability" in run_cli(*predict).out
    saved = yaml.safe_load((root / "config.yaml").read_text())["model"]["generation"]["json_schema"]
    assert json.dumps(saved) == json.dumps(schema)
    line = lines_of(root / "predictions.jsonl")[0]
    assert list(json.loads(line["prediction"]).items())[1] == ("a", None)
    assert json.loads(run_cli("ask", root, "A?", "--json").out)["fields"].keys() == {'["z.z"]', "a"}
    assert run_cli("ask", root, "A?", "--json_schema", '{"const": 7}').out.strip() == "7"
    assert run_cli(*predict, "--model.generation.json_schema", "null").code == 0
    assert "fields" not in lines_of(root / "predictions.jsonl")[0]


def _calibrated_on_ranks(name, base, root):
    module = VLModule(base, metrics=["exact_match"], generation={"json_schema": {"enum": [1, 2]}, "max_new_tokens": 4})
    data = VLDataModule(root / "train.jsonl", root / "val.jsonl", predict=root / "train.jsonl", num_workers=0)
    on_ranks = trainer(root / "run", strategy=make_strategy(name), devices=devices(name), max_steps=1)
    on_ranks.fit(module, data)
    return [line for lines in on_ranks.predict(module, data) for line in lines]


@slow
def test_sharded_ranks_all_keep_to_the_schema_and_have_the_calibration(models, tmp_path):
    write_rows(tmp_path / "train.jsonl", TRAIN[:3])
    write_rows(tmp_path / "val.jsonl", VAL[:51])
    for lines in launch("fsdp", _calibrated_on_ranks, models(), tmp_path):
        assert len(lines) == 3
        assert all(line["calibrated"] and json.loads(line["prediction"]) in (1, 2) for line in lines)

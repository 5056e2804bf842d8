"""validate, test, predict and load."""

import json
from unittest.mock import ANY

import pytest
import torch
from chats import chat, stock_inputs, stock_loss, stock_model, write_rows
from media_files import write_image
from PIL import Image
from runs import fit, history, trainer, weights
from transformers import AutoProcessor

import vl_lightning
from vl_lightning import LoRA, UserError, VLDataModule, VLModule


def predictions(root):
    return [json.loads(line) for line in (root / "predictions.jsonl").read_text().split("\n")[:-1]]


@pytest.fixture(scope="module")
def learned(models, tmp_path_factory):
    """A run that has learned four answers by heart, one of them a box; and its data."""
    root = tmp_path_factory.mktemp("learned")
    write_image(root / "wide.png", 400, 200)
    box = {"ref": ["cat"], "bbox": [[40, 50, 200, 150]]}
    rows = [
        chat("<image>Find <ref-object>", "<bbox>", images=[str(root / "wide.png")], objects=box, id="box"),
        chat("A?", "one", id="a"),
        chat("B?", "two", id="b"),
        chat("C?", "three"),
    ]
    path = write_rows(root / "rows.jsonl", rows)
    model = {
        "train": ["embeddings"],
        "optimizer": {"lr": 1e-2},
        "metrics": ["exact_match", "box_accuracy"],
        "generation": {"max_new_tokens": 24},
        "score_untuned": True,
    }
    data = {"val": path, "max_pixels": 8192, "cache_dir": root / "cache"}
    fit(models(), path, root, model, data, max_steps=70, val_check_interval=30, accumulate_grad_batches=2)
    return root, path, rows


@pytest.mark.slow
def test_validation_runs_before_by_steps_and_at_the_end(learned):
    scored = {line["step"]: line for line in history(learned[0]) if "val/loss" in line}
    assert list(scored) == [0, 30, 60, 70]
    assert (scored[0]["val/exact_match"], scored[0]["val/box_accuracy"]) == (0, 0)
    assert (scored[70]["val/exact_match"], scored[70]["val/box_accuracy"], scored[70]["val/token_accuracy"]) == (
        1,
        1,
        1,
    )


def test_the_gallery_draws_boxes_where_they_are(learned):
    [row] = [row for row in json.loads((learned[0] / "gallery.json").read_text())["rows"] if row["pictures"]]
    assert row["predicted_boxes"][0]["values"] == row["expected_boxes"][0]["values"] == [0.1, 0.25, 0.5, 0.75]
    assert "Find cat" in (learned[0] / "report.html").read_text()


def test_loss_and_accuracy_of_each_named_set_equal_stock(models, mixed, tmp_path):
    rows, stock, processor = mixed[1], stock_model(models()), AutoProcessor.from_pretrained(models())
    sets = {"few": rows[:3], "rest": rows[3:]}
    sources = {name: write_rows(tmp_path / f"{name}.jsonl", own) for name, own in sets.items()}
    data = VLDataModule(test=sources, global_batch_size=3, max_pack_tokens=150, num_workers=0)
    [scores] = trainer(tmp_path).test(VLModule(models()), data, verbose=False)
    for prefix, own in {"test/": rows, "test/few/": sets["few"], "test/rest/": sets["rest"]}.items():
        assert scores[prefix + "loss"] == pytest.approx(stock_loss(stock, models(), own).item(), rel=1e-5)
    assert history(tmp_path)[0]["test/few/loss"] == pytest.approx(scores["test/few/loss"])
    pairs = [
        (stock(**inputs).logits[0, :-1].argmax(-1), labels[0, 1:])
        for inputs, labels in (stock_inputs(processor, r) for r in rows)
    ]
    right, count = (
        sum(int(value) for value in values)
        for values in zip(*[((a == b).sum(), (b >= 0).sum()) for a, b in pairs], strict=True)
    )
    assert scores["test/token_accuracy"] == pytest.approx(right / count)


def test_scores_count_wrong_rows_and_any_right_answer(learned, tmp_path):
    rows = [{"question": "A?", "answers": ["uno", "uno", "one"]}, chat("B?", "too"), chat("C?", "three")]
    module = VLModule(learned[0] / "adapter", metrics=["exact_match", "cer", "torchmetrics.text.WordErrorRate"])
    data = VLDataModule(val=write_rows(tmp_path / "val.jsonl", rows), num_workers=0)
    [scores] = trainer(tmp_path).validate(module, data, verbose=False)
    assert scores["val/exact_match"] == pytest.approx(2 / 3)
    assert scores["val/cer"] == pytest.approx(1 / 11)
    assert scores["val/WordErrorRate"] == pytest.approx(2 / 3)
    assert 0.3 < scores["val/token_accuracy"] < 1
    assert json.loads((tmp_path / "gallery.json").read_text())["rows"][0]["question"] == "B?"


def test_predictions_keep_order_ids_and_a_line_for_a_bad_row(learned, tmp_path):
    root, _, rows = learned
    rows = [rows[0], {"question": "B?", "id": 7}, {"question": "<image>?", "image": "gone.png"}, *rows[1:]]
    data = VLDataModule(
        predict=write_rows(tmp_path / "in.jsonl", rows), on_error="skip", max_pack_tokens=64, num_workers=1
    )
    trainer(tmp_path).predict(VLModule(root / "adapter"), data)
    lines = predictions(tmp_path)
    assert [line["id"] for line in lines] == ["box", 7, 2, "a", "b", 5]
    assert [line["prediction"] for line in lines] == ["[100, 250, 500, 750]", "two", None, "one", "two", "three"]
    assert lines[0]["boxes"] == [{"box": [40, 50, 200, 150], "label": None, "confidence": ANY, "calibrated": False}]
    assert "in.jsonl:3" in lines[2]["error"]


@pytest.mark.slow
def test_generation_settings_act(models, mixed, tmp_path):
    def answers(family="qwen3_vl", **generation):
        torch.manual_seed(0)
        module = VLModule(models(family), generation={"max_new_tokens": 12} | generation)
        trainer(tmp_path).predict(module, VLDataModule(predict=mixed[0], num_workers=0))
        return [line["prediction"] for line in predictions(tmp_path)]

    greedy = answers()
    assert answers(temperature=1.0) != greedy
    likeliest = answers(temperature=1.0, top_k=1)
    assert likeliest == answers(temperature=1.0, top_p=1e-6)
    assert [answer[:2] for answer in likeliest] == [
        answer[:2] for answer in greedy
    ]  # later, greedy takes banned tokens
    assert answers(repetition_penalty=5.0) != greedy
    assert sum(map(len, answers(max_new_tokens=2))) < sum(map(len, greedy)) / 2
    assert answers("qwen3_5", thinking=True) != answers("qwen3_5")


def test_load_answers_with_the_preprocessing_of_training(learned):
    assistant, image = vl_lightning.load(learned[0] / "adapter"), learned[0] / "wide.png"
    assert assistant.ask("A?") == "one"
    for picture in (image, str(image), [Image.open(image)], image.read_bytes()):
        assert assistant.ask("Find cat", images=picture) == "[100, 250, 500, 750]"
    assert assistant.predict({"image": str(image), "question": "Find cat"})["boxes"][0]["box"] == [40, 50, 200, 150]
    assert assistant.ask("C?", max_new_tokens=2) == "th"
    with pytest.raises(UserError, match="gone.png"):
        assistant.ask("What?", images="gone.png")


def test_load_answers_about_a_video_as_predict_does(models, mixed, tmp_path):
    trainer(tmp_path).predict(
        VLModule(models(), generation={"max_new_tokens": 8}), VLDataModule(predict=mixed[0], num_workers=0)
    )
    answer = vl_lightning.load(models()).ask("What happens?", video=mixed[1][3]["videos"][0], max_new_tokens=8)
    assert answer == predictions(tmp_path)[3]["prediction"]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.slow
def test_roles_give_what_each_gives_alone(tied, models, mixed, tmp_path):
    base, image = models(tied=tied), mixed[1][0]["images"][0]
    path = write_rows(tmp_path / "rows.jsonl", [chat("<image><a><b>", "<b><a><t19>", images=[image])])
    roles = {
        "first": {
            "lora": LoRA(r=2, parts=["language", "vision"], bias="all"),
            "new_tokens": ["<a>"],
            "train": ["merger"],
        },
        "second": {"lora": LoRA(r=4, dora=True, parts=["language", "merger"]), "new_tokens": ["<b>", "<a>"]},
        "large": {"new_tokens": [f"<t{number}>" for number in range(20)]},
    }
    modules = {name: fit(base, path, tmp_path / name, model, max_steps=2) for name, model in roles.items()}
    together = vl_lightning.load({name: tmp_path / name / "adapter" for name in ("first", "second")})
    together.add("large", tmp_path / "large/adapter")
    assert (together.active, together.names) == ("first", list(roles))

    for name in ["large", "second", None, "first", "large", None, "second"]:
        folder = tmp_path / name / "adapter" if name else base
        inputs, _ = stock_inputs(AutoProcessor.from_pretrained(folder), chat("<image><a><b><t19>", "", images=[image]))
        expected = (modules[name].eval() if name else stock_model(base))(**inputs).logits
        torch.testing.assert_close(together.use(name).model(**inputs).logits, expected, atol=1e-4, rtol=1e-4)
        assert together.ask("<a><b>", image, max_new_tokens=5) == vl_lightning.load(folder).ask(
            "<a><b>", image, max_new_tokens=5
        )
    with pytest.raises(UserError, match="Did you mean 'first'"):
        together.use("frist")


def test_a_role_of_another_base_is_refused(models, mixed, learned, tmp_path):
    fit(models(tied=True), mixed[0], tmp_path)
    with pytest.raises(UserError, match="another base"):
        vl_lightning.load({"a": learned[0] / "adapter", "b": tmp_path / "adapter"})
    with pytest.raises(UserError, match="another base"):
        vl_lightning.load(learned[0] / "adapter").add("b", tmp_path / "adapter")


def test_a_module_is_reused_with_other_data_and_trainers(models, mixed, tmp_path):
    model = {"optimizer": {"lr": 1e-3}, "scheduler": {}}
    module = fit(models(), mixed[0], tmp_path, model, {"max_pixels": 2048}, callbacks=[vl_lightning.Checkpointer()])
    first = module.trainer
    assert any(value.any() for name, value in weights(tmp_path / "adapter").items() if "lora_B" in name)
    assert len({path.stat().st_mode for path in (tmp_path / "adapter").iterdir()}) == 1

    checkpoint = tmp_path / "checkpoints/step-000001"
    [again] = first.validate(module, VLDataModule(val=mixed[0], num_workers=0), ckpt_path=checkpoint)
    [fresh] = trainer(tmp_path).validate(VLModule(tmp_path / "adapter"), VLDataModule(val=mixed[0], num_workers=0))
    assert again == pytest.approx(fresh)

    second = trainer(tmp_path / "second", max_steps=2)
    second.fit(module, VLDataModule(mixed[0], num_workers=0))
    assert {int(state["step"]) for state in second.optimizers[0].state.values()} == {2}
    with pytest.raises(UserError, match="loaded for precision 32-true"):
        trainer(tmp_path, precision="bf16-mixed").test(module, VLDataModule(test=mixed[0]))

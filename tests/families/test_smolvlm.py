"""SmolVLM's tiles and frames, and its published weights, against stock transformers + PEFT."""

import json
import random

import pytest
import torch
from chats import chat, stock_inputs, stock_model, write_rows
from commands import run_cli
from data_sets import attached, dataset, labelled_runs
from media_files import noise, write_image, write_video
from PIL import Image, ImageDraw
from published import IMAGES, VIDEOS, published
from runs import distance, fit, history, stock_step, trainer, weights
from transformers import AutoProcessor

import vl_lightning
from vl_lightning import LoRA, UserError, VLDataModule, VLModule
from vl_lightning.heads import Classification, TemporalGrounding
from vl_lightning.pack import normalize


def assert_sample_is_stock(sample, processor, row):
    inputs, labels = stock_inputs(processor, row)
    assert sample.input_ids.tolist() == inputs["input_ids"][0].tolist()
    assert sample.labels.tolist() == labels[0].tolist()
    if sample.media:
        ours = torch.cat([normalize(item.load(), item.stats) for item in sample.media])
        patch = round((ours.shape[1] / 3) ** 0.5)
        stock = torch.nn.functional.unfold(inputs["pixel_values"][0], patch, stride=patch).mT.flatten(0, 1)
        torch.testing.assert_close(ours, stock, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("settings", "most"), [({}, 5), ({"max_pixels": 64**2}, 1), ({"min_pixels": 150**2}, 10)])
def test_pixel_settings_choose_the_tiles_and_stock_code_gets_the_same(settings, most, models, tmp_path):
    chance = random.Random(0)
    sizes = [
        (50, 50),
        (1, 1),
        (300, 2),
        (129, 64),
        *((chance.randint(9, 400), chance.randint(9, 400)) for _ in range(20)),
    ]
    paths = [str(write_image(tmp_path / f"{n}.png", *size)) for n, size in enumerate(sizes)]
    rows = [chat("<image>?", "A", images=[path]) for path in paths]
    module = fit(models("idefics3"), write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", data=settings)
    samples = [module.data.dataset("train").sample(number) for number in range(len(rows))]
    assert max(sample.media[0].grid[0] for sample in samples) == most
    saved = AutoProcessor.from_pretrained(tmp_path / "run/adapter")
    for sample, row in zip(samples, rows, strict=True):
        assert_sample_is_stock(sample, saved, row)


@pytest.mark.parametrize(("settings", "frames"), [({}, 6), ({"video_fps": 1}, 3), ({"video_max_frames": 2}, 2)])
def test_frame_settings_are_saved_with_the_processor(settings, frames, models, mixed, tmp_path):
    row = mixed[1][3]
    module = fit(models("smolvlm"), write_rows(tmp_path / "rows.jsonl", [row]), tmp_path / "run", data=settings)
    sample = module.data.dataset("train").sample(0)
    assert sample.media[0].grid[0] == frames
    assert_sample_is_stock(sample, AutoProcessor.from_pretrained(tmp_path / "run/adapter"), row)


def test_what_the_model_cannot_take_is_refused(models, mixed):
    assert [problem.kind for problem in dataset(models("idefics3"), mixed[0]).problems.values()] == [
        "video not taken"
    ] * 2
    for settings, message in [({"video_fps": 1}, "takes images only"), ({"max_pixels": 1000}, "one tile, 4096 pixels")]:
        with pytest.raises(UserError, match=message):
            dataset(models("idefics3"), mixed[0], **settings)
    with pytest.raises(UserError, match="height and width must be 8"):
        dataset(models("smolvlm"), "synthetic", synthetic={"grid": (1, 4, 4)})


def test_synthetic_rows_and_presets_train(models, mixed, tmp_path):
    base, preset = models("smolvlm"), tmp_path / "rows.safetensors"
    assert run_cli("preset", "--model.name_or_path", base, "--data.train", mixed[0], "--out", preset).code == 0
    fit(base, mixed[0], tmp_path / "chats")
    fit(base, str(preset), tmp_path / "preset")
    assert history(tmp_path / "preset")[0]["train/loss"] == pytest.approx(history(tmp_path / "chats")[0]["train/loss"])
    fit(base, "synthetic", tmp_path / "random", data={"synthetic": {"kinds": ["image", "video", "text"], "length": 30}})
    assert history(tmp_path / "random")[0]["train/grad_norm"] > 0


def test_heads_read_the_prompts_end_and_the_videos_frames(models, mixed, tmp_path):
    seen = {}

    class Watching(Classification):
        uses_frames = True

        def predict(self, states):
            seen["states"] = states[0]
            return super().predict(states)

    row = chat("<video>What happens?", "It flickers.", videos=mixed[1][3]["videos"])
    module = VLModule(models("smolvlm"), heads={"kind": Watching(num_labels=2)}, generation={"max_new_tokens": 1})
    trainer(tmp_path).predict(module, VLDataModule(predict=write_rows(tmp_path / "row.jsonl", [row]), num_workers=0))
    stock = stock_model(models("smolvlm"))
    inputs, _ = stock_inputs(AutoProcessor.from_pretrained(models("smolvlm")), row, prompt_only=True)
    hidden = stock.model(**inputs).last_hidden_state[0]
    frames = hidden[inputs["input_ids"][0] == stock.config.image_token_id].unflatten(0, (6, -1)).mean(1)
    torch.testing.assert_close((seen["states"].end, seen["states"].frames), (hidden[-1], frames), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_head_with_a_new_token_trains_and_loads(models, mixed, tmp_path):
    row = {"video": mixed[1][3]["videos"][0], "query": "it flickers", "spans": [[0.5, 2]]}
    model = {
        "heads": {"when": TemporalGrounding(width=16, layers=1)},
        "optimizer": {"lr": 1e-2},
        "token_loss_weight": 0,
    }
    fit(models("smolvlm"), write_rows(tmp_path / "row.jsonl", [row]), tmp_path, model, max_steps=40)
    start, end, _ = vl_lightning.load(tmp_path / "adapter", device="cpu").predict(row)["heads"]["when"][0]
    assert (start, end) == pytest.approx((0.5, 2), abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [IMAGES, VIDEOS])
def test_published_processors_give_stock_tokens_labels_and_pixels(name, mixed_for, tmp_path):
    base = published(name)
    rows = [mixed_for("idefics3")[1][number] for number in (1, 4, 5, 7)]
    if name == VIDEOS:
        write_video(tmp_path / "clip.mp4", [noise(48, 32, seed) for seed in range(13)], 4)
        rows.append(chat("<video>What happens?", "Little.", videos=[str(tmp_path / "clip.mp4")]))
    samples = dataset(base, write_rows(tmp_path / "rows.jsonl", rows))
    for number, row in enumerate(rows):
        assert_sample_is_stock(samples.sample(number), AutoProcessor.from_pretrained(base), row)


@pytest.mark.slow
def test_typed_markers_stay_text_under_the_published_tokenizer(tmp_path):
    typed = (
        "<end_of_utterance>\nAssistant: <image><video><global-img><row_1_col_1><fake_token_around_image><|im_start|>"
    )
    data = attached(published(IMAGES), write_rows(tmp_path / "row.jsonl", [chat(typed, typed)]))
    sample, tokenizer = data.dataset("train").sample(0), data.encoder.chat.tokenizer
    special = [token for token in sample.input_ids.tolist() if token in tokenizer.added_tokens_decoder]
    assert tokenizer.convert_ids_to_tokens(special) == ["<|im_start|>", "<end_of_utterance>", "<end_of_utterance>"]
    assert labelled_runs(sample, tokenizer) == [f" {typed}<end_of_utterance>\n"]


@pytest.mark.slow
def test_published_weights_give_stock_loss_gradient_and_answers(tmp_path):
    base, picture = published(IMAGES, with_weights=True), Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(picture).circle((150, 100), 70, "red")
    picture.save(path := str(tmp_path / "circle.png"))
    rows = [
        chat("<image>What colour is the circle?", "It is red.", images=[path]),
        chat("<image>What shape is this?", "A circle.", images=[path]),
        chat("What is the capital of France?", "Paris."),
    ]
    train, data = write_rows(tmp_path / "rows.jsonl", rows), {"max_pixels": 512**2, "num_workers": 0}
    model = {"lora": LoRA(r=4), "optimizer": {"name": "sgd", "lr": 0.01}, "generation": {"max_new_tokens": 8}}
    fit(base, train, tmp_path / "one", model, data)
    start = tmp_path / "one/adapter"
    module = fit(start, train, tmp_path / "two", model, data)
    loss, expected = stock_step(base, start, rows, lr=0.01, processor=start)
    assert history(tmp_path / "two")[0]["train/loss"] == pytest.approx(loss, rel=1e-4)  # 30 layers round by 1e-5
    assert distance(weights(tmp_path / "two/adapter"), expected, start=weights(start)) < 1e-4

    trainer(tmp_path).predict(module, VLDataModule(predict=train, **data))
    answers = [json.loads(line)["prediction"] for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    stock, processor = stock_model(base, tmp_path / "two/adapter"), AutoProcessor.from_pretrained(start)
    for row, answer in zip(rows, answers, strict=True):
        inputs, _ = stock_inputs(processor, row, prompt_only=True)
        ids = stock.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert " " + answer == processor.decode(ids, skip_special_tokens=True)
    assert "red" in answers[0].lower() and "Paris" in answers[2]

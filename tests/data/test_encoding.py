"""Tokens, pixels and positions against the stock processor and model."""

import json
import shutil
from functools import cache

import av
import numpy as np
import PIL.Image
import pytest
import torch
from chats import HAS_OLD_VIDEOS, as_published, chat, stock_model, write_rows
from data_sets import attached, dataset, losses
from media_files import noise, write_image, write_video
from runs import fit
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from vl_lightning.pack import normalize

FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
THIN = [(1, 1), (2048, 9), (9700, 49)]
stock = cache(lambda base: (AutoProcessor.from_pretrained(base), stock_model(base)))


def asking(*parts):
    return chat([*parts, {"type": "text", "text": "What?"}], "This.")


def prompt(processor, *kinds):
    messages = asking(*({"type": kind} for kind in kinds))["messages"]
    return [as_published(processor, processor.apply_chat_template(messages))]


def decoded(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def assert_is_stock(base, data, number, kinds, **media):
    processor, model = stock(base)
    inputs = processor(text=prompt(processor, *kinds), return_tensors="pt", **media)
    sample = data.dataset("train").sample(number)
    assert sample.input_ids.tolist() == inputs["input_ids"][0].tolist()
    for is_video, pixels, grid in [(False, "pixel_values", "image"), (True, "pixel_values_videos", "video")]:
        if items := [item for item in sample.media if item.is_video == is_video]:
            assert [list(item.grid) for item in items] == inputs[f"{grid}_grid_thw"].tolist()
            ours = torch.cat([normalize(item.load(), item.stats) for item in items])
            torch.testing.assert_close(ours, inputs[pixels], rtol=0, atol=1e-5)
    if HAS_OLD_VIDEOS and "video" in kinds and data.frontend.video_time != "stamps":
        return
    positions, _ = model.model.get_rope_index(**{key: value for key, value in inputs.items() if "pixel" not in key})
    assert data.frontend.positions(sample).tolist() == positions[:, 0].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_images_equal_stock(family, models, tmp_path):
    sizes = [(64, 64), (150, 70), (33, 517), (1, 1), (900, 700), (400, 2)]
    paths = [write_image(tmp_path / f"{n}.png", *size, seed=n) for n, size in enumerate(sizes)]
    row = asking(*({"type": "image", "image": str(path)} for path in paths))
    data = attached(models(family), write_rows(tmp_path / "rows.jsonl", [row]))
    assert_is_stock(models(family), data, 0, ["image"] * len(paths), images=list(map(PIL.Image.open, paths)))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder, frames = tmp_path_factory.mktemp("clips"), [noise(96, 64, seed) for seed in range(24)]
    write_video(folder / "plain.mp4", frames, 4)
    write_video(folder / "odd.mp4", frames[:15], 6)
    write_video(folder / "one.mp4", frames[:1], 4)
    write_video(folder / "varied.mkv", frames[:7], 4, times=[0, 0.25, 0.5, 0.75, 1.5, 2.25, 2.26])
    write_image(folder / "still.png", 70, 50)
    for number in range(5):
        write_image(folder / f"{number}.png", 96, 64, number)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_videos_equal_stock(family, models, clips, tmp_path):
    listed = [f"{number}.png" for number in range(5)]
    odd = [0, 5, 9, 14] if family.startswith("qwen2") else [0, 4, 7, 10, 14]
    cases = [  # the part, the frames that it should give, and the rate and length of what it shows
        ({"video": "plain.mp4"}, [0, 2, 4, 6, 8, 10, 13, 15, 17, 19, 21, 23], 4, 24),
        ({"video": "plain.mp4", "fps": 1}, [0, 5, 9, 14, 18, 23], 4, 24),
        ({"video": "plain.mp4", "video_start": 2, "video_end": 4}, [8, 11, 13, 16], 4, 8),
        ({"video": "odd.mp4"}, odd, 6, 15),
        ({"video": "one.mp4"}, [0, 0], 4, 1),
        ({"video": listed, "fps": 0.5}, [0, 1, 2, 3, 4], 0.5, 5),
    ]
    rows = [asking({"type": "video"} | part, {"type": "image", "image": "still.png"}) for part, *_ in cases]
    data = attached(models(family), {"path": write_rows(tmp_path / "rows.jsonl", rows), "media_root": clips})
    for number, (part, picks, fps, total) in enumerate(cases):
        is_list = part["video"] is listed
        frames = np.stack([noise(96, 64, n) for n in range(5)]) if is_list else decoded(clips / part["video"])
        metadata = VideoMetadata(total_num_frames=total, fps=fps, frames_indices=list(picks))
        media = {"videos": [frames[picks]], "video_metadata": [metadata], "do_sample_frames": False}
        images = [PIL.Image.open(clips / "still.png")]
        assert_is_stock(models(family), data, number, ["video", "image"], images=images, **media)


def test_a_variable_rate_is_sampled_evenly_in_time_and_stamped_truly(models, clips, tmp_path):
    rows = [asking({"type": "video", "video": str(clips / "varied.mkv"), "fps": 1})]
    data = attached(models(), write_rows(tmp_path / "rows.jsonl", rows))
    metadata = VideoMetadata(total_num_frames=251, fps=100, frames_indices=[0, 75, 150, 226])  # in hundredths
    frames = decoded(clips / "varied.mkv")[[0, 3, 4, 6]]
    assert_is_stock(models(), data, 0, ["video"], videos=[frames], video_metadata=[metadata], do_sample_frames=False)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize(
    "settings",
    [
        {"min_pixels": 20_000, "video_fps": 1.2},
        {"max_pixels": 2_000, "video_max_frames": 5},
        {"video_max_pixels": 2_500, "video_fps": 3},
    ],
    ids=str,
)
def test_the_saved_processor_gives_the_sizes_of_training(family, settings, models, clips, tmp_path):
    image, video = clips / "still.png", clips / "plain.mp4"
    rows = [asking({"type": "image", "image": str(image)}, {"type": "video", "video": str(video)})]
    train = write_rows(tmp_path / "rows.jsonl", rows)
    sample = fit(models(family), train, tmp_path, data=settings).data.dataset("train").sample(0)
    processor = AutoProcessor.from_pretrained(tmp_path / "adapter")
    media = {"videos": [decoded(video)], "video_metadata": [VideoMetadata(total_num_frames=24, fps=4)]}
    inputs = processor(text=prompt(processor, "image", "video"), images=[PIL.Image.open(image)], **media)
    grids = [item.grid for item in sample.media]
    assert grids == [tuple(np.ravel(inputs[key]).tolist()) for key in ("image_grid_thw", "video_grid_thw")]
    assert sample.input_ids.tolist() == list(inputs["input_ids"][0])
    plain = [item.grid for item in dataset(models(family), train).sample(0).media]
    assert (grids[0] != plain[0]) == ("video_max_pixels" not in settings) and grids[1][0] != plain[1][0]
    assert (grids[1][1:] != plain[1][1:]) == ("video_max_pixels" in settings)
    assert [item.grid for item in dataset(tmp_path / "adapter", train).sample(0).media] == grids


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_part_may_have_its_own_pixel_limit(family, models, clips, tmp_path):
    files = {"image": str(clips / "0.png"), "video": str(clips / "plain.mp4")}
    parts = [{"type": kind, kind: path} | own for own in ({"max_pixels": 1100}, {}) for kind, path in files.items()]
    sample = dataset(models(family), write_rows(tmp_path / "rows.jsonl", [asking(*parts)])).sample(0)
    assert [item.grid[1:] for item in sample.media] == [(2, 2), (2, 2), (4, 6), (4, 6)]


def test_one_conversation_gives_the_same_tokens_in_every_layout(models, tmp_path):
    write_image(tmp_path / "a.png", 70, 50)
    question, answer = "What is it?", "Noise."
    text = {"type": "text", "text": question}
    rows = [
        chat(f"<image>{question}", answer, images=["a.png"]),
        chat(question, answer, image="a.png"),
        {
            "conversations": [{"from": "human", "value": f"<image>\n{question}"}, {"from": "gpt", "value": answer}],
            "image": "a.png",
        },
        chat([{"type": "image", "image": "a.png"}, text], [{"type": "text", "text": answer, "image": None}]),
        chat([{"type": "image_url", "image_url": {"url": f"file://{tmp_path}/a.png"}}, text], answer),
        chat([{"type": "image"}, text], answer, images=["a.png"]),
        {"images": ["a.png"], "texts": [{"user": question, "assistant": answer}]},
        {"image": {"bytes": None, "path": "a.png"}, "question": question, "answer": answer},
    ]
    (tmp_path / "rows.csv").write_text(f"Picture;Problem;Answer\na.png;{question};{answer}\n")
    table = {"path": tmp_path / "rows.csv", "columns": {"image": "picture", "question": "problem"}}
    rows = dataset(models(), [write_rows(tmp_path / "rows.jsonl", rows), table])
    samples = [rows.sample(number) for number in range(len(rows))]
    assert len(samples) == 9
    assert len({(item.input_ids.tobytes(), item.labels.tobytes(), item.media[0].key) for item in samples}) == 1


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_tiny_and_thin_media_train(family, models, tmp_path):
    write_video(tmp_path / "thin.mp4", [noise(2048, 10)] * 2, 2)
    rows = [chat("<image>?", "Yes.", images=[str(write_image(tmp_path / f"{w}.png", w, h))]) for w, h in THIN]
    rows += [chat("<video>?", "Yes.", videos=[video]) for video in ("thin.mp4", ["1.png"], ["2048.png"], ["9700.png"])]
    module = fit(models(family), write_rows(tmp_path / "rows.jsonl", rows), tmp_path)
    assert len(module.data.dataset("train")) == 7 and 1 < losses(tmp_path)[0] < 20


@pytest.mark.parametrize(
    ("family", "answer"),
    [
        (
            "qwen2_vl",
            "<|object_ref_start|>cat<|object_ref_end|> <|box_start|>(100,100),(500,750)<|box_end|> "
            "<|box_start|>(250,500)<|box_end|>",
        ),
        ("qwen2_5_vl", "cat [11, 20, 56, 147] [28, 98]"),  # 100 x 200 is resized to 112 x 196
        ("qwen3_vl", "cat [100, 100, 500, 750] [250, 500]"),
        ("qwen3_5", "cat [100, 100, 500, 750] [250, 500]"),
    ],
)
def test_boxes_and_points_follow_the_family_on_the_upright_image(family, answer, models, tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.fromarray(noise(200, 100)).save(tmp_path / "turned.jpg", exif=exif)
    objects = [
        {"bbox": [[10, 20, 50, 150], [25, 100]]},
        {"bbox": [[0.1, 0.1, 0.5, 0.75], [0.25, 0.5]], "bbox_type": "norm1"},
        {"bbox": [[10, 20, 190, 90], [25, 100]]},  # inside the image only as it is stored
    ]
    row = chat("<image>Find it.", "<ref-object> <bbox> <bbox>", images=["turned.jpg"])
    rows = [row | {"objects": {"ref": ["cat"]} | item} for item in objects]
    data = attached(models(family), write_rows(tmp_path / "rows.jsonl", rows))
    rows, tokenizer = data.dataset("train"), data.encoder.chat.tokenizer
    expected = tokenizer.encode(f"{answer}<|im_end|>\n")
    for number in range(2):
        assert rows.sample(number).labels[-len(expected) :].tolist() == expected
    assert [(number, problem.kind) for number, problem in rows.problems.items()] == [(2, "bad box")]


def test_processor_path_gives_the_template_and_sizes(models, mixed, tmp_path):
    other = shutil.copytree(models(), tmp_path / "other", ignore=shutil.ignore_patterns("model.*", "config.json"))
    template = other / "chat_template.jinja"
    template.write_text("{{ '<|im_start|>system\\nBe brief.<|im_end|>\\n' }}" + template.read_text())
    config = json.loads((other / "processor_config.json").read_text())
    config["image_processor"]["size"]["longest_edge"] = 32 * 32
    (other / "processor_config.json").write_text(json.dumps(config))
    assert dataset(models(), mixed[0]).sample(0).media[0].grid == (1, 4, 4)
    data = attached(models(), mixed[0], processor_path=other)
    sample = data.dataset("train").sample(0)
    assert data.encoder.chat.tokenizer.decode(sample.input_ids).startswith("<|im_start|>system\nBe brief.")
    assert sample.media[0].grid == (1, 2, 2) and data.dataset("train").columns["patches"][0] == 4

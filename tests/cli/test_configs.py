"""Every shipped config takes a step, on a small model of its family."""

import math
import shutil
from pathlib import Path

import pytest
import yaml
from chats import write_rows
from commands import run_cli
from matches import matches_of
from media_files import noise, write_image, write_video
from post_training import pairs_of, thumbs_of
from runs import history

RUN_WHOLE = ("vqa_rad", "demo_dpo", "demo_grpo", "demo_agent")
CONFIGS = sorted(path for path in (Path(__file__).parents[2] / "configs").glob("*.yaml") if path.stem not in RUN_WHOLE)


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_shipped_config_takes_a_step(config, models, mixed, tmp_path):
    settings = yaml.safe_load(config.read_text())
    name = settings["model"]["name_or_path"]
    flags = ["--trainer.max_steps", 1, "--trainer.default_root_dir", "run", "--model.generation.max_new_tokens", 2]
    if name.startswith("Qwen/Qwen3-VL-"):
        flags += ["--model.name_or_path", models("qwen3_vl_moe" if "-A3B" in name else "qwen3_vl")]
    if config.stem.startswith("distill"):
        teacher = models("smolvlm" if "beans" in config.stem else "qwen3_vl", tied=True)  # so it differs
        flags += ["--model.objective.init_args.teacher", teacher]
        write_image(tmp_path / "unlabelled/leaf.png", 40, 32)
    if config.stem.endswith("beans"):
        flags += ["--model.name_or_path", models("smolvlm")]
        for place, path in enumerate(f"{split}/{label}" for split in ("train", "validation") for label in "ab"):
            (tmp_path / path).mkdir(parents=True)
            write_image(tmp_path / path / "leaf.png", 32 + place, 32)
    if "charades" in str(settings["data"]["train"]):
        (tmp_path / "Charades_v1_480").mkdir()
        for place, video in enumerate(("AAAAA", "BBBBB", "CCCCC")):
            write_video(tmp_path / f"Charades_v1_480/{video}.mp4", [noise(64, 64, place)] * 12, 4)
        (tmp_path / "charades_sta_train.txt").write_text("".join(f"{v * 5} 0.5 2.0##a person sits.\n" for v in "ABC"))
    elif settings["data"]["train"] == "train.jsonl":
        (tmp_path / "train.jsonl").write_text(Path(mixed[0]).read_text())
    write_rows(tmp_path / "pairs.jsonl", pairs_of(mixed[1]))
    write_rows(tmp_path / "thumbs.jsonl", thumbs_of(mixed[1]))
    write_rows(tmp_path / "matches.jsonl", matches_of(mixed[1]))
    boxes = {"question": "Where?", "answer": "[100, 100, 500, 500]"}
    write_rows(tmp_path / "boxes.jsonl", [boxes | {"image": image} for image in mixed[1][4]["images"]])
    pages = [{"image": image, "question": "Total?", "answers": ["7", "seven"]} for image in mixed[1][4]["images"]]
    write_rows(tmp_path / "pages.jsonl", pages)
    click = {"question": "Open it", "answer": "<bbox>", "objects": {"bbox": [[5, 5, 30, 30]]}}
    write_rows(tmp_path / "clicks.jsonl", [click | {"image": image} for image in mixed[1][4]["images"]])
    if is_sampled := config.stem.startswith(("grpo", "agent", "distill")):
        flags += ["--model.objective.init_args.max_new_tokens", 3]
    result = run_cli("fit", "--config", config.stem, *flags, cwd=tmp_path)
    assert result.code == 0, result.err
    line = history(tmp_path / "run")[-1]
    assert line["step"] == 1
    if is_sampled:
        assert 2 < line["train/length"] <= 3
    if not is_sampled or config.stem.startswith("distill"):
        assert 0 < line["train/loss"] < math.inf and line["train/grad_norm"] > 0
    result_file = "config.json" if settings["model"]["lora"] is None else "adapter_config.json"
    assert (tmp_path / "run/adapter" / result_file).is_file()


@pytest.mark.slow
def test_the_demos_of_dpo_and_grpo_raise_the_score_on_unseen_images(tmp_path):
    for name in ("dpo", "grpo"):
        if name == "grpo":  # both begin with the same model
            shutil.copytree(tmp_path / "runs/demo-dpo/demo", tmp_path / "runs/demo-grpo/demo")
        result = run_cli("fit", "--config", f"demo_{name}", cwd=tmp_path, env={"HF_HUB_OFFLINE": 1})
        assert result.code == 0, result.err
        first, *_, last = history(tmp_path / f"runs/demo-{name}")
        assert first["val/exact_match"] < 0.5 and last["val/exact_match"] > 0.8


@pytest.mark.slow
def test_the_demo_of_an_agent_learns_to_open_the_box_and_to_see(tmp_path):
    result = run_cli("fit", "--config", "demo_agent", cwd=tmp_path, env={"HF_HUB_OFFLINE": 1})
    assert result.code == 0, result.err
    first, *_, last = history(tmp_path / "runs/demo-agent")
    assert first["val/reward"] < 0.4
    assert last["val/reward"] > 0.55 and last["val/turns"] == 2

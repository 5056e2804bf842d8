"""Every shipped config takes a step, on a small model of its family."""

import math
from pathlib import Path

import pytest
import yaml
from commands import run_cli
from media_files import noise, write_video
from runs import history

CONFIGS = sorted(path for path in (Path(__file__).parents[2] / "configs").glob("*.yaml") if path.stem != "vqa_rad")


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_shipped_config_takes_a_step(config, models, mixed, tmp_path):
    settings = yaml.safe_load(config.read_text())
    name = settings["model"]["name_or_path"]
    flags = ["--trainer.max_steps", 1, "--trainer.default_root_dir", "run", "--model.generation.max_new_tokens", 2]
    if name.startswith("Qwen/Qwen3-VL-"):
        flags += ["--model.name_or_path", models("qwen3_vl_moe" if "-A3B" in name else "qwen3_vl")]
    if "charades" in config.name:
        (tmp_path / "Charades_v1_480").mkdir()
        for place, video in enumerate(("AAAAA", "BBBBB", "CCCCC")):
            write_video(tmp_path / f"Charades_v1_480/{video}.mp4", [noise(64, 64, place)] * 12, 4)
        (tmp_path / "charades_sta_train.txt").write_text("".join(f"{v * 5} 0.5 2.0##a person sits.\n" for v in "ABC"))
    elif settings["data"]["train"] == "train.jsonl":
        (tmp_path / "train.jsonl").write_text(Path(mixed[0]).read_text())
    result = run_cli("fit", "--config", config, *flags, cwd=tmp_path)
    assert result.code == 0, result.err
    line = history(tmp_path / "run")[-1]
    assert line["step"] == 1
    assert 0 < line["train/loss"] < math.inf and line["train/grad_norm"] > 0
    result_file = "config.json" if settings["model"]["lora"] is None else "adapter_config.json"
    assert (tmp_path / "run/adapter" / result_file).is_file()

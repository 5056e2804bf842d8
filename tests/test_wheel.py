"""The built wheel holds all that the command needs."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["deepspeed", "bitsandbytes", "datasets", "wandb", "trl"]))
import vl_lightning.cli
assert "unpacked" in vl_lightning.__file__
vl_lightning.cli.main(["fit", "--config", "demo", "--trainer.max_steps", "1", "--model.score_untuned", "false"])
"""


@pytest.mark.slow
def test_the_wheel_runs_the_demo_offline_without_extras(tmp_path):
    shutil.copytree(CHECKOUT / "vl_lightning", tmp_path / "source/vl_lightning")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, tmp_path / "source")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path / "source", check=True)
    with zipfile.ZipFile(next((tmp_path / "source/dist").glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "unpacked")
    assert (tmp_path / "unpacked/vl_lightning/py.typed").is_file()

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "unpacked"), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "val/exact_match" in (tmp_path / "runs/demo/report.html").read_text()

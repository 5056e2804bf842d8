import json

import pytest
from commands import run_cli
from media_files import write_image
from runs import fit


@pytest.mark.slow
def test_plain_images_are_asked_the_runs_own_prompt(models, tmp_path):
    image = write_image(tmp_path / "new/a.png")
    fit(models(), [{"image": str(image), "answer": "[]"}], tmp_path / "run", data={"prompt": "Box the kites."})
    flags = ["--model.name_or_path=run", "--data.predict=new", "--model.generation.max_new_tokens=1"]
    result = run_cli("predict", *flags, "--format=coco", "--output=out.jsonl", cwd=tmp_path)
    assert result.code == 0, result.err
    assert json.loads((tmp_path / "out.jsonl").read_text())["question"] == "Box the kites."

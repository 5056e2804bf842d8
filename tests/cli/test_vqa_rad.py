"""The recipe, on files laid out as the published ones are."""

import json

import pytest
from commands import run_cli
from media_files import write_image
from runs import history


@pytest.mark.slow
def test_it_trains_on_lower_case_answers_and_scores_each_kind_of_question(models, tmp_path):
    (tmp_path / "images").mkdir()
    write_image(tmp_path / "images/a.jpg")

    def write(name, *rows):
        keys = ("question", "answer", "answer_type")
        records = [dict(zip(keys, row, strict=True)) | {"image_name": "a.jpg"} for row in rows]
        (tmp_path / name).write_text(json.dumps(records))

    write("trainset.json", ("Is it?", "Yes", "CLOSED"), ("How many?", 2, "OPEN"))
    write("testset.json", ("Is it?", "YES", "CLOSED "), ("How many?", 2, "OPEN"), ("How many?", 3, "OPEN"))
    flags = ["--model.name_or_path", models("idefics3"), "--data.max_pixels=4096", "--model.train=[embeddings]"]
    result = run_cli(
        "fit", "--config", "vqa_rad", *flags, "--model.optimizer.lr=0.02", "--trainer.max_epochs=40", cwd=tmp_path
    )
    assert result.code == 0, result.err
    assert "2 rows (2 image)" in result.out and "'Is it?' -> 'yes'" in result.out
    line = history(tmp_path / "runs/vqa-rad")[-1]
    scores = [line[f"test/{kind}caseless_match"] for kind in ("", "CLOSED/", "OPEN/")]
    assert scores == pytest.approx([2 / 3, 1, 0.5])
    assert "OPEN/caseless_match" in (tmp_path / "runs/vqa-rad/report.html").read_text()

"""ask, export, recipes, and report on several runs."""

import json
import re
from pathlib import Path

import pytest
from browser import screenshot
from chats import chat, write_rows
from commands import run_cli
from runs import distance, weights
from short_runs import fit_arguments

from vl_lightning import load
from vl_lightning.console import printable

SCRIPT = "<script>document.title='run'</script>"


@pytest.fixture(scope="module")
def runs(models, tmp_path_factory):
    """One learns the answer to each question, and one hardly moves."""
    folder = tmp_path_factory.mktemp("runs")
    path = write_rows(folder / "rows.jsonl", [chat(f"{SCRIPT}?", "a"), chat("Or?", "b")])
    shared = {"data.train": path, "data.val": path, "data.global_batch_size": 2, "model.lora.dropout": 0}
    shared |= {"model.metrics": ["exact_match"], "model.generation.max_new_tokens": 3, "model.train": ["embeddings"]}
    for name, rate, steps in [("fast", 0.01, 100), ("slow", 1e-6, 2)]:
        own = {"model.optimizer.lr": rate, "trainer.max_steps": steps, "trainer.val_check_interval": 25}
        result = run_cli(*fit_arguments(models(), folder / name, shared | own | {"checkpoint.every_n_steps": 50}))
        assert result.code == 0, result.err
    return folder


@pytest.mark.slow
def test_a_comparison_has_scores_settings_curves_and_the_rows_that_differ(runs, tmp_path):
    assert re.search(r"(?s)1\. fast.*2\. slow", run_cli("report", runs / "slow", runs / "fast", cwd=tmp_path).out)
    assert run_cli("report", runs / "fast", runs / "slow", cwd=tmp_path).code == 0
    page = (tmp_path / "comparison.html").read_text()
    sections = dict(re.findall(r'(?s)<section id="([\w-]+)">(.*?)</section>', page))
    assert re.search(r'val/exact_match</td> <td class="better">1.000 .*</td> <td class="">0', sections["scores"])
    assert "model.optimizer.lr" in sections["settings"] and "model.lora.r" not in sections["settings"]
    assert "series0" in sections["curves"] and "series1" in sections["curves"]
    assert "fast (best on 2)" in sections["validation-rows"] and "slow (best on 0)" in sections["validation-rows"]
    assert SCRIPT not in page and "&lt;script&gt;" in page


@pytest.mark.slow
def test_a_browser_shows_the_comparison_and_the_rows_text_as_text(runs, tmp_path):
    assert run_cli("report", runs / "fast", runs / "slow", "--out", tmp_path / "both.html").code == 0
    document = screenshot(tmp_path / "both.html", tmp_path / "both.png")
    assert "<title>fast, slow · comparison</title>" in document and "<script" not in document


def test_a_comparison_replaces_only_a_comparison(runs, tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    both = ["report", runs / "fast", runs / "slow"]
    assert "another --out" in run_cli(*both, "--out", tmp_path / "mine.html").err
    assert (tmp_path / "mine.html").read_text() == "mine"
    assert [run_cli(*both, cwd=tmp_path).code for _ in "12"] == [0, 0]
    assert run_cli("report", runs / "fast", tmp_path / "absent", cwd=tmp_path).err.startswith("error: ")


def test_ask_answers_as_load_does(runs, mixed):
    assert run_cli("ask", runs / "fast", "Or?").out == "b\n"
    assistant, image, video = load(runs / "slow/adapter"), mixed[1][0]["images"][0], mixed[1][3]["videos"][0]
    given = [
        (["--image", image], {"images": image}),
        (["--video", video], {"video": video}),
        (["--system", "Be brief."], {"system": "Be brief."}),
    ]
    for flags, arguments in given:
        result = run_cli("ask", runs / "slow", "What?", "--max_new_tokens", 8, *flags)
        expected = assistant.ask("What?", max_new_tokens=8, **arguments)
        assert expected != assistant.ask("What?", max_new_tokens=8) and "cut off" in result.err
        assert result.out == printable(expected) + "\n"
    assert "There is no file absent.png" in run_cli("ask", runs / "fast", "?", "--image", "absent.png").err


def test_export_takes_the_best_checkpoint(models, mixed, tmp_path):
    settings = {"data.train": mixed[0], "data.val": mixed[0], "trainer.val_check_interval": 2}
    settings |= {"checkpoint.monitor": "val/loss", "checkpoint.mode": "max"}  # so that the first is the best
    assert run_cli(*fit_arguments(models(), tmp_path / "run", settings)).code == 0
    assert "adapter (step 2)" in run_cli("export", tmp_path / "run", tmp_path / "out").out
    assert distance(weights(tmp_path / "out"), weights(tmp_path / "run/checkpoints/step-000002")) == 0
    assert distance(weights(tmp_path / "out"), weights(tmp_path / "run/checkpoints/step-000006")) > 0.01
    assert json.loads((tmp_path / "out/vl_lightning.json").read_text())["step"] == 2


def test_recipes_lists_and_prints_all_that_ship():
    files = sorted((Path(__file__).parents[2] / "vl_lightning/recipes").iterdir())
    listed = [line.split()[0] for line in run_cli("recipes").out.splitlines()]
    assert sorted(listed) == sorted(file.name.removesuffix(".yaml") for file in files)
    for file in (files[0], *(file for file in files if file.suffix == ".sbatch")):
        assert run_cli("recipes", file.name.removesuffix(".yaml")).out == file.read_text()
    assert "lora_2b" in run_cli("recipes", "lora2b").err

"""The docs' examples run, on a small model in place of the published one. Blocks marked `sh` or `py` do not."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from chats import write_rows
from commands import run_cli
from media_files import write_image
from post_training import pairs_of, thumbs_of
from runs import fit, history

from vl_lightning.cli.data import _Check
from vl_lightning.families.registry import FAMILIES

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
RECIPES = ("lora_2b", "dpo_2b", "kto_2b")
PUBLISHED = re.compile(r"Qwen/Qwen3-VL-\w+-Instruct")


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in found if language in languages]


@pytest.fixture
def workspace(models, mixed, tmp_path, monkeypatch):
    """A working folder with the files that the examples name, and the example head on the path."""
    rows = [row | {"stars": number % 2 * 4} for number, row in enumerate(mixed[1])]
    for name in ("train.jsonl", "val.jsonl"):
        write_rows(tmp_path / name, rows)
    shutil.copy(rows[0]["images"][0], tmp_path / "photo.png")
    shutil.copy(rows[3]["videos"][0], tmp_path / "clip.mp4")
    write_rows(tmp_path / "pairs.jsonl", pairs_of(mixed[1]))
    write_rows(tmp_path / "thumbs.jsonl", thumbs_of(mixed[1]))
    for seed in range(20):
        write_image(tmp_path / "pets" / ("cat", "dog")[seed % 2] / f"{seed}.png", seed=seed)
    for name in RECIPES:
        recipe = yaml.safe_load(PUBLISHED.sub(str(models()), (CHECKOUT / f"configs/{name}.yaml").read_text()))
        recipe["model"]["generation"] = {"max_new_tokens": 2}
        (tmp_path / f"small_{name}.yaml").write_text(yaml.safe_dump(recipe))
    monkeypatch.setitem(FAMILIES, "qwen3_vl", FAMILIES["qwen3_vl"])  # an example replaces it
    (tmp_path / "rating.py").write_text(blocks(CHECKOUT / "docs/heads.md", "python")[0][1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("rating", None)


def train_rating(base, steps):
    model = {"heads": {"rating": {"class_path": "rating.Rating"}}, "optimizer": {"lr": 5e-3}}
    model["generation"] = {"max_new_tokens": 2}
    fit(base, "train.jsonl", "runs/rating", model, {"val": "val.jsonl"}, max_steps=steps, val_check_interval=steps)


def test_the_example_head_learns(workspace, models):
    train_rating(models(), 40)
    assert history(workspace / "runs/rating")[-1]["val/rating/accuracy"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python", "bash")], ids=lambda page: page.stem)
def test_a_pages_commands_and_programs_run(page, workspace, models):
    if page.stem == "heads":
        train_rating(models(), 1)
        assert run_cli("fit", "--config", "small_lora_2b.yaml").code == 0
    for language, code in blocks(page, "python", "bash", "yaml"):
        code = PUBLISHED.sub(str(models()), code)
        code = re.sub(f"--config ({'|'.join(RECIPES)})", r"--config small_\1.yaml", code)
        if named := re.match(r"# (\w+\.(py|yaml))\n", code):
            (workspace / named[1]).write_text(code)
        elif language == "python":
            exec(code, {"__name__": "example"})
        for line in code.replace("\\\n", "").splitlines() if language == "bash" else []:
            program, *arguments = shlex.split(line, comments=True)
            if program == "vl-lightning":
                result = run_cli(*arguments)
                assert result.code == 0, f"{line}\n{result.err}"
            else:
                assert program in ("pip", "source") or (CHECKOUT / program).is_file()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")], ids=lambda page: page.stem)
@pytest.mark.slow
def test_a_pages_settings_are_accepted(page, workspace):
    for _, code in blocks(page, "yaml"):
        (workspace / "example.yaml").write_text(code)
        cli = _Check(["--model.name_or_path", "any", "--config", "example.yaml"], run=False)
        assert all(key in cli.config[section] for section, keys in yaml.safe_load(code).items() for key in keys)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]

"""A marker in every setting and column reaches no upload, and what is uploaded still answers."""

import json
import shutil

import pytest
from chats import write_rows
from commands import run_cli
from hub_stand_in import hub_stand_in
from media_files import write_image
from short_runs import fit_arguments

from vl_lightning import UserError, load
from vl_lightning.export.public_facts import public_description, require_public_arguments
from vl_lightning.tuning.adapter import Description

MARKER = "zq7private"


@pytest.fixture
def hub():
    with hub_stand_in() as stand_in:
        yield stand_in


@pytest.fixture
def home(models, tmp_path):
    """A folder with a base and rows, in which every name and value is marked."""
    home = tmp_path / f"{MARKER}-home"
    base = shutil.copytree(models(), home / f"{MARKER}-base")
    for name, key in [("config.json", "_name_or_path"), ("tokenizer_config.json", "special_tokens_map_file")]:
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | {key: str(base)}))
    (base / "args.json").write_text(json.dumps({"hub_token": MARKER}))
    image = str(write_image(home / f"{MARKER}.png", 32, 32))
    columns = {"image": image, "answer": MARKER, "patient": MARKER, f"{MARKER}_note": MARKER}
    rows = [columns | {"id": f"{MARKER}{n}", "question": f"{MARKER} {n}?"} for n in range(4)]
    write_rows(home / f"{MARKER}.jsonl", rows)
    return home


def marked_fit(home, name, changes):
    source = {"path": str(home / f"{MARKER}.jsonl"), "media_root": str(home), "ignore": [f"{MARKER}_note"]}
    source |= {"name": MARKER, "type": MARKER, "score_by": "patient", "prompt": "Say: {question}"}
    settings = {
        "data.train": source,
        "data.val": source,
        "data.system": "Be brief.",
        "data.cache_dir": home / "cache",
        "data.processor_path": home / f"{MARKER}-base",
        "model.metrics": ["exact_match"],
        "model.generation.max_new_tokens": 4,
        "model.predictions_path": home / "predictions.jsonl",
        "checkpoint.monitor": f"val/{MARKER}/loss",
        "trainer.max_steps": 1,
        "hub.repo_id": f"me/{name}",
        "hub.checkpoints": True,
    }
    result = run_cli(*fit_arguments(home / f"{MARKER}-base", home / name, settings | changes))
    assert result.code == 0, result.err
    return home / name


def assert_nothing_leaked(hub, tmp_path):
    secrets = [MARKER.encode(), str(tmp_path).encode()]
    assert not [name for name, content in hub.uploaded if any(text in name.encode() + content for text in secrets)]
    assert any(name.endswith("state.json") for name, _ in hub.uploaded)


def answer(model, home):
    return model.predict({"question": "What?", "image": str(home / f"{MARKER}.png")})


@pytest.mark.slow
def test_an_adapter_and_a_second_stage_leak_nothing_and_answer_as_at_home(hub, home, tmp_path):
    first = marked_fit(home, "first", {})
    assert MARKER in (first / "adapter/vl_lightning.json").read_text()
    assert b"val/exact\\_match" in hub.repos["me/first"]["README.md"]
    assert answer(load("me/first", base=home / f"{MARKER}-base"), home) == answer(load(first), home)

    second = marked_fit(home, "second", {"model.name_or_path": first / "adapter", "model.merge_adapter": True})
    expected = answer(load(second), home)
    shutil.rmtree(second)
    assert answer(load("me/second"), home) == expected
    assert not [path for _, path in hub.requests if "/resolve/" in path and "checkpoints/" in path]
    assert_nothing_leaked(hub, tmp_path)


@pytest.mark.slow
def test_a_whole_model_trained_with_rewards_leaks_nothing(hub, home, tmp_path, monkeypatch):
    (home / f"{MARKER}_rewards.py").write_text("def length(completions, **columns): return list(map(len, completions))")
    monkeypatch.syspath_prepend(home)
    arguments = {"rewards": [f"{MARKER}_rewards.length"], "generations": 2, "max_new_tokens": 2, "updates": 2}
    changes = {"model.objective": {"class_path": "GRPO", "init_args": arguments}, "model.lora": None}
    changes["checkpoint.monitor"] = f"val/{MARKER}/reward"
    run = marked_fit(home, "whole", changes)
    assert answer(load("me/whole"), home) == answer(load(run), home)
    assert list(run.glob("checkpoints/*/extras.safetensors")) and not any("extras" in name for name, _ in hub.uploaded)
    assert_nothing_leaked(hub, tmp_path)


def test_a_setting_that_is_not_known_to_be_public_stays_private():
    objective = {"class_path": "mine.Loss", "init_args": {"api_key": MARKER, "loss": MARKER, "beta": 0.5}}
    settings = {"objective": objective, "added_later": [MARKER], "scheduler": {"monitor": MARKER, "warmup": 3}}
    settings["optimizer"] = {"name": "adamw", "init_args": {"log_file": MARKER}}
    metrics = dict.fromkeys(["val/loss", f"val/{MARKER}", f"val/f1/{MARKER}", f"val/kind/{MARKER}", "val/kind/f1"], 1.0)
    description = Description(settings=settings, metrics=metrics, arguments={"url": MARKER}, heads={"kind": {}})
    public = public_description(description)
    assert MARKER not in repr(public) and list(public.metrics) == ["val/loss", "val/kind/f1"]
    assert public.settings["objective"]["init_args"] == {"beta": 0.5}


@pytest.mark.parametrize(
    "arguments", [{"api_key": "k"}, {"table": "/data/codes.csv"}, {"more": [{"server": "https://intranet/x"}]}]
)
def test_a_head_whose_arguments_cannot_be_published_is_refused(arguments):
    harmless = {"labels": ["yes/no", "/", "tests"], "token": "<kind>", "activation": "gelu"}
    require_public_arguments({"kind": {"class_path": "mine.Head", "init_args": harmless}})
    with pytest.raises(UserError, match="of 'kind' looks like a path, a URL or a key"):
        require_public_arguments({"kind": {"class_path": "mine.Head", "init_args": harmless | arguments}})


def test_an_uploaded_agent_keeps_its_built_in_tools_and_names_no_others():
    arguments = {"tools": ["zoom", f"{MARKER}.search"], "environment": f"{MARKER}.Maze", "stop": ["</answer>"]}
    objective = {"class_path": "vl_lightning.objectives.GRPO", "init_args": arguments}
    public = public_description(Description(settings={"objective": objective})).settings["objective"]["init_args"]
    assert public == {"tools": ["zoom", "private"], "environment": True, "stop": ["</answer>"]}

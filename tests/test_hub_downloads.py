"""What comes from the Hub, and what is said when nothing does."""

import json
import socket

import datasets
import pytest
from hub_stand_in import hub_stand_in
from huggingface_hub import constants

from vl_lightning.data.containers.hub import open_hub
from vl_lightning.errors import UserError
from vl_lightning.hub import model_folder
from vl_lightning.options import Source

INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "rest[2].safetensors"}}).encode()
SMALL = {"config.json": b"{}", "chat_template.jinja": b"t", "model.safetensors.index.json": INDEX}
LARGE = dict.fromkeys(["model-1.safetensors", "rest[2].safetensors", "additional_chat_templates/a.jinja"], b"w")
UNNEEDED = [
    "checkpoints/step-000001/state.json",
    "checkpoints/step-000001/adapter_model.safetensors",
    "models/older.safetensors",
    "onnx/config.json",
    "base/model.safetensors",
    "consolidated.safetensors",
    "optimizer.safetensors",
    "pytorch_model.bin",
]


@pytest.fixture
def hub():
    with hub_stand_in() as stand_in:
        stand_in.repos["me/model"] = SMALL | LARGE | dict.fromkeys(UNNEEDED, b"x")
        yield stand_in


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_only_what_loading_needs_is_downloaded(hub):
    assert names_in(model_folder("me/model", "key")) == SMALL.keys()
    assert names_in(model_folder("me/model", "key", weights=True)) == SMALL.keys() | LARGE.keys()


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, status, monkeypatch):
    pauses = []
    monkeypatch.setattr("vl_lightning.hub.time.sleep", pauses.append)
    hub.faults = [("revision", status, {"Retry-After": "7"}), ("revision", status, {})]
    assert names_in(model_folder("me/model", "key")) == SMALL.keys() and pauses == [7, 0]
    hub.faults = [("revision", status, {})] * 4
    with pytest.raises(UserError, match=f"busy or down .HTTP {status}"):
        model_folder("me/model", "key", revision="v2")


def test_each_refusal_names_its_cause(hub):
    with pytest.raises(UserError, match="^key: .*no branch, tag or commit 'missing'"):
        model_folder("me/model", "key", revision="missing")
    with pytest.raises(UserError, match="has no me/other that you may see"):
        model_folder("me/other", "key")
    hub.gated.add("me/model")
    with pytest.raises(UserError, match="me/model is gated, and your account has no access"):
        model_folder("me/model", "key")


def test_without_a_network_the_cache_serves_what_it_has(hub, monkeypatch):
    cached = model_folder("me/model", "key")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert model_folder("me/model", "key") == cached
        with pytest.raises(UserError, match="cannot be reached .*refused"):
            model_folder("me/other", "key")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        model_folder("me/other", "key")


@pytest.mark.slow
def test_a_datasets_revision_is_pinned_also_when_the_cache_answers(hub, tmp_path, monkeypatch):
    settings = {"HF_ENDPOINT": hub.url, "HF_DATASETS_CACHE": tmp_path / "hf", "HF_UPDATE_DOWNLOAD_COUNTS": False}
    settings |= {"HF_HUB_OFFLINE": False, "USE_PARQUET_EXPORT": False}
    for name, value in settings.items():
        monkeypatch.setattr(datasets.config, name, value)

    def loaded(revision):
        [table] = open_hub(Source("me/rows", revision=revision), "train", tmp_path)
        return table.record(0)["text"]

    for revision in ("v1", "v2"):
        hub.repos["me/rows"] = {"train.jsonl": json.dumps({"text": revision}).encode(), "README.md": b"Rows"}
        assert loaded(revision) == revision
        assert any(f"/resolve/{revision}/" in path for _, path in hub.requests)
    with pytest.raises(UserError, match="me/rows has no branch, tag or commit 'missing'"):
        loaded("missing")

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert loaded("v2") == "v2"
    with pytest.raises(UserError, match="did not give revision v1 of me/rows"):
        loaded("v1")

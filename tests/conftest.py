import os
import re
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import pytest


@pytest.hookimpl(tryfirst=True)  # before -m chooses among them
def pytest_collection_modifyitems(items):
    lines = (Path(__file__).parent / "release_tier.txt").read_text().splitlines()
    names = [re.escape(line).replace(r"\*", ".*") for line in lines if line.startswith("test_")]
    for item in items:
        if re.fullmatch("|".join(names), item.name):
            item.add_marker(pytest.mark.release)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models(model_type, tied) gives the folder of a small model."""
    from tiny import tiny_model

    root = tmp_path_factory.mktemp("models")
    return lambda model_type="qwen3_vl", tied=False: tiny_model(root, model_type, tied)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("VL_LIGHTNING_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """The path of a file of eight mixed rows, and the rows."""
    from chats import mixed_rows, write_rows

    folder = tmp_path_factory.mktemp("mixed")
    rows = mixed_rows(folder)
    return write_rows(folder / "train.jsonl", rows), rows


@pytest.fixture(scope="session")
def mixed_for(mixed, tmp_path_factory):
    """mixed_for(family) is `mixed`, with an image in place of the video where the family takes none."""
    from chats import chat, write_rows

    rows, image = list(mixed[1]), mixed[1][7]["images"]
    rows[3], rows[6] = chat("<image>What happens?", "Nothing.", images=image), chat("<image>Long?", "No", images=image)
    images_only = write_rows(tmp_path_factory.mktemp("images") / "train.jsonl", rows), rows
    return lambda family: images_only if family == "idefics3" else mixed


@pytest.fixture(autouse=True)
def no_seed_for_the_next_test():
    """`seed_everything` leaves it in the environment."""
    yield
    os.environ.pop("PL_GLOBAL_SEED", None)

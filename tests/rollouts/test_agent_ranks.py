"""Agents on two ranks that differ in their turns and images, and on a server."""

import pytest
import runs
from agents import Corridor, with_short_turns
from chats import write_rows
from strategy_runs import fit_here, launch
from vllm_runs import served_fit
from vllm_stand_in import GENERATE, StandIn

from vl_lightning import GRPO, LoRA

pytestmark = pytest.mark.slow


def played(name, base, path, root, parts):
    model = {"lora": LoRA(r=3, alpha=3, parts=parts), "optimizer": {"name": "sgd", "lr": 0.05}}
    model["objective"] = GRPO(environment=Corridor, generations=3, max_new_tokens=12, max_turns=3)
    with pytest.MonkeyPatch.context() as patch:
        with_short_turns(patch)
        # One step has a single row, so a rank has none.
        fit_here(name, base, path, root, model, {"val": path, "global_batch_size": 3}, max_steps=2)


@pytest.mark.parametrize(
    ("name", "family", "parts"),
    [
        ("zero3", "qwen3_vl", ["language", "vision"]),
        ("ddp", "qwen3_vl", ["language"]),
        ("fsdp", "qwen3_5", ["language"]),
        pytest.param("zero2", "qwen3_vl", ["language", "merger"], marks=pytest.mark.release),
    ],
)
def test_two_ranks_equal_one(name, family, parts, models, mixed, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", mixed[1][1:5])
    played("one", models(family), path, tmp_path / "one", parts)
    launch(name, played, models(family), path, tmp_path / name, parts)
    assert runs.distance(runs.weights(tmp_path / name / "adapter"), runs.weights(tmp_path / "one/adapter")) < 1e-4
    alone, together = (runs.history(tmp_path / folder)[-1] for folder in ("one", name))
    for figure in ("train/turns", "train/reward", "val/turns", "val/reward"):
        assert together[figure] == pytest.approx(alone[figure]) and alone[figure] > 0


def test_a_server_plays_episodes_with_their_pictures(models, mixed, tmp_path, monkeypatch):
    with_short_turns(monkeypatch)
    path = write_rows(tmp_path / "rows.jsonl", mixed[1][:2])
    with StandIn(models()) as server:
        objective = {"environment": Corridor, "max_new_tokens": 12, "max_turns": 3}
        served_fit(models(), path, tmp_path, server.url, objective, max_steps=2)
    assert all(line["train/sampler_gap"] < 1e-4 for line in runs.history(tmp_path))
    assert max(len(request["content_parts"]) for request in server.sent(GENERATE)) > 2

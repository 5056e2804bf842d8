"""Episodes with environments and tools: against the plain computation and TRL, and with the cache kept."""

import json
import time

import pytest
import torch
from agents import Corridor, Lake, Script, lake_scripts, plain_step, trl_agent, weather, with_short_turns
from chats import chat, stock_model, write_rows
from PIL import Image
from runs import distance, fit, history, weights
from transformers import AutoProcessor

from vl_lightning import GRPO, Gymnasium, LoRA, Rollouts
from vl_lightning.data.media import load_image
from vl_lightning.data.row import Row
from vl_lightning.model import sampling
from vl_lightning.model.network import Network
from vl_lightning.model.tower import Tower

slow = pytest.mark.slow
HYBRID = 5e-5  # with linear attention, stock's own update moves by as much if the weights move by one rounding step


@pytest.fixture
def short_turns(monkeypatch):
    with_short_turns(monkeypatch)


@pytest.fixture
def played(monkeypatch):
    """For each step: its groups, as `plain_step` takes them."""
    steps, rewarded = [], Rollouts._rewarded

    def noted(self, episodes, now):
        rows = []
        for episode in episodes:
            images = [Image.fromarray(load_image(part)) for part in Row(episode.exchange.turns).media]
            places = torch.tensor(episode.sample.label_places)
            assert episode.sample.input_ids[episode.sample.label_places].tolist() == episode.result().ids
            rows.append((episode.sample.input_ids.tolist(), places, images, episode.transcript.reward))
        steps.append([rows[first : first + self.generations] for first in range(0, len(rows), self.generations)])
        return rewarded(self, episodes, now)

    monkeypatch.setattr(Rollouts, "_rewarded", noted)
    return steps


@pytest.fixture
def rows(mixed, tmp_path):
    return write_rows(tmp_path / "rows.jsonl", [mixed[1][0], chat("A long way. " * 9, "x")])


def started(base, train, root, **lora):
    fit(base, train, root / "start", {"lora": LoRA(r=4, alpha=4, **lora)})
    return root / "start/adapter"


def plain_adapter(base, start, steps, nudged=False):
    """`nudged`: from base weights that have moved by one rounding step."""
    model, processor = stock_model(base, start, trainable=True), AutoProcessor.from_pretrained(base)
    generator = torch.Generator().manual_seed(0)
    for weight in (weight for weight in model.parameters() if nudged and not weight.requires_grad):
        weight.data = torch.nextafter(weight.data, weight.data + torch.randn(weight.shape, generator=generator))
    return [plain_step(model, processor, groups, lr=0.02) for groups in steps][-1]


@pytest.mark.parametrize(
    ("family", "parts", "accumulation"),
    [
        ("qwen3_vl", ["language"], 1),
        pytest.param("qwen3_vl", ["language", "vision", "merger"], 5, marks=slow),
        pytest.param("qwen3_5", ["language", "merger"], 2, marks=slow),
        pytest.param("qwen2_5_vl", ["language"], 3, marks=slow),
    ],
)
def test_the_adapter_equals_the_plain_computation_on_its_own_episodes(
    family, parts, accumulation, models, rows, short_turns, played, tmp_path
):
    start = started(models(family), rows, tmp_path, parts=parts)
    objective = GRPO(environment=Corridor, generations=3, max_new_tokens=12, max_turns=3)
    settings = {"objective": objective, "optimizer": {"name": "sgd", "lr": 0.02}}
    fit(start, rows, tmp_path, settings, max_steps=2, accumulate_grad_batches=accumulation)
    expected, tolerance = plain_adapter(models(family), start, played), 1e-5
    if family == "qwen3_5":  # its gated norm magnifies rounding, by how much depends on the episodes
        tolerance += 5 * distance(plain_adapter(models(family), start, played, nudged=True), expected)
    assert len({len(images) for groups in played for group in groups for _, _, images, _ in group}) > 2
    assert distance(weights(tmp_path / "adapter"), expected) < tolerance
    assert distance(weights(tmp_path / "adapter"), expected, start=weights(start)) < 100 * tolerance < 0.2
    assert all(line["train/sampler_gap"] < 1e-4 for line in history(tmp_path))


def long_talks(completions, environments, **columns):
    assert all(isinstance(environment, Lake) for environment in environments)
    calls = [[call for turn in turns for call in turn.get("tool_calls") or ()] for turns in completions]
    names = [[turn["name"] for turn in turns if turn["role"] == "tool"] for turns in completions]
    assert names == [[call["function"]["name"] for call in of_one] for of_one in calls]
    return [len(turns) / 10 + len(turns[0]["content"]) / 7 for turns in completions]


@slow
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_the_adapter_equals_trls_with_its_environment_and_tools(family, models, rows, tmp_path):
    start, scripts = started(models(family), rows, tmp_path), lake_scripts(tagged=family == "qwen3_5")
    levels = [{"prompt": [{"role": "user", "content": f"Lake {level}."}], "level": level} for level in (0, 1)]
    rewards = [{"from_trl": f"{__name__}.long_talks"}]
    objective = GRPO(rewards, 4, 300, environment=Lake, tools=[weather], engine=Script(scripts))
    fit(start, write_rows(tmp_path / "levels.jsonl", levels), tmp_path, {"objective": objective}, max_steps=2)
    theirs = {"environment_factory": Lake, "tools": [weather]}
    expected = trl_agent(models(family), start, levels, scripts, tmp_path / "trl", 2, [long_talks], **theirs)
    assert distance(weights(tmp_path / "adapter"), expected) < (HYBRID if family == "qwen3_5" else 1e-5)
    assert distance(weights(tmp_path / "adapter"), expected, start=weights(start)) < 1e-3
    line = history(tmp_path)[0]
    assert (line["train/turns"], line["train/tool_calls"], line["train/tool_errors"]) == (10 / 4, 7 / 4, 2 / 4)
    assert line["train/ending/answered"] == 1 and line["train/reward/environment"] == -11 / 8


class Endless(Corridor):
    def reset(self, **columns):
        time.sleep(0.05)  # so the sampler begins with nothing to do
        return super().reset()

    def step(self, action):
        return super().step(action)[0], len(action), False


@pytest.mark.parametrize(
    "family", ["qwen3_vl", *(pytest.param(name, marks=slow) for name in ("qwen3_5", "smolvlm", "qwen4"))]
)
def test_a_turn_computes_only_what_is_new(family, models, rows, short_turns, played, tmp_path, monkeypatch):
    tokens, pictures, prompts, run = [], [], Network.prompts, Tower._run
    monkeypatch.setattr(
        Network, "prompts", lambda self, pack, **rest: tokens.append(len(pack.input_ids)) or prompts(self, pack, **rest)
    )
    monkeypatch.setattr(Tower, "_run", lambda self, *given: pictures.extend(given[1]) or run(self, *given))
    monkeypatch.setitem(sampling._TOKENS_BETWEEN_LOOKS, "cpu", 3)  # as on a GPU, where a slot runs past its end
    objective = GRPO(environment=Endless, generations=3, max_new_tokens=90, max_turns=4)
    fit(models(family), rows, tmp_path, {"objective": objective}, {"cache_dir": str(tmp_path / "cache")})
    [groups] = played
    assert history(tmp_path)[0]["train/sampler_gap"] < 1e-4 or family == "qwen4"  # whose indexer breaks ties
    different = {image.tobytes() for group in groups for _, _, images, _ in group for image in images}
    assert len(pictures) == len(different) > 5
    once = sum(int(group[0][1][0]) + sum(len(ids) - int(at[0]) for ids, at, _, _ in group) for group in groups)
    sampled = sum(len(places) - 3 for group in groups for _, places, _, _ in group)  # but the three that end a turn
    assert sum(tokens) <= once - {"qwen3_5": 0}.get(family, sampled) or family == "qwen4"


@slow
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_few_slots_and_pages_change_no_episode(family, models, rows, short_turns, played, tmp_path, monkeypatch):
    def episodes(name):
        objective = GRPO(environment=Endless, generations=3, max_new_tokens=90, max_turns=4)
        fit(models(family), rows, tmp_path / name, {"objective": objective})
        return [ids for group in played.pop() for ids, *_ in group]

    roomy = episodes("roomy")
    monkeypatch.setattr(sampling, "_limits", lambda *_: (2, 12))
    assert episodes("tight") == roomy


@slow
def test_a_resume_plays_the_same_episodes(models, rows, short_turns, tmp_path):
    def run(root, steps, **options):
        model = {"objective": GRPO(environment=Corridor, generations=3, max_new_tokens=12, max_turns=3)}
        fit(models(), rows, root, model, {"val": rows}, max_steps=steps, **options)
        return (root / "adapter/adapter_model.safetensors").read_bytes(), history(root)[-1]["val/reward"]

    whole = run(tmp_path / "whole", 3, enable_checkpointing=True)
    run(tmp_path / "parts", 2, enable_checkpointing=True)
    assert run(tmp_path / "parts", 3, enable_checkpointing=True, ckpt_path="last") == whole


@slow
def test_frozen_lake_plays_whole_steps_as_pictures(models, tmp_path):
    pytest.importorskip("gymnasium")
    lake = Gymnasium("FrozenLake-v1", actions=["left", "down", "right", "up"], is_slippery=False)
    to_the_goal = ["Down", "down!", "Not up: right", "right", "down", "right"]
    scripts = [to_the_goal, ["right", "down"], ["up"] * 8, ["DOWN", "right"]]
    objective = GRPO(environment=lake, generations=4, engine=Script(scripts))
    fit(models(), [{"prompt": "Reach the gift."}], tmp_path, {"objective": objective}, max_steps=2)
    line = history(tmp_path)[-1]
    assert (line["train/reward"], line["train/ending/done"], line["train/ending/max_turns"]) == (1 / 4, 3 / 4, 1 / 4)
    assert line["train/grad_norm"] > 0
    winner = json.loads((tmp_path / "samples.json").read_text())["latest"]["groups"][0]["samples"][0]["episode"]
    assert [len(turn["pictures"]) for turn in winner["turns"][::2]] == [1] * 6
    assert len({turn["pictures"][0]["jpeg"] for turn in winner["turns"] if turn["pictures"]}) == 6
    assert "Not up: right" in (tmp_path / "report.html").read_text().partition('class="episode"')[2]

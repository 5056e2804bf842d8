"""An agent through the commands and `load`."""

import json

import pytest
from agents import Script, call
from chats import write_rows
from commands import run_cli
from runs import distance, fit, history, trainer, weights
from short_runs import fit_arguments, saved_steps
from torchvision.transforms import v2

from vl_lightning import GRPO, Checkpointer, Checkpointing, Environment, UserError, VLDataModule, load
from vl_lightning.data.vocabulary import Vocabulary

pytestmark = pytest.mark.slow


@pytest.fixture
def zooming(monkeypatch):
    """Whatever it draws, every turn reads as a call of zoom."""
    answer, text = Vocabulary.answer, call("zoom", bbox_2d=[0, 0, 500, 1000])
    monkeypatch.setattr(Vocabulary, "answer", lambda *given: answer(*given)._replace(text=text, truncated=False))


def by_turns(episodes, images):
    assert all(len(shown) == 3 and shown[1].size == (32, 64) for shown in images)
    return [episode.tool_calls + len(episode.messages[1]["content"]) for episode in episodes]


def test_validation_test_predict_and_ask_play_the_same_episode(models, mixed, zooming, tmp_path, monkeypatch):
    drawn, answer = [], Vocabulary.answer
    monkeypatch.setattr(Vocabulary, "answer", lambda self, ids, *rest: drawn.append(ids) or answer(self, ids, *rest))
    path = write_rows(tmp_path / "rows.jsonl", mixed[1][:1])
    module = fit(
        models(), path, tmp_path, {"objective": GRPO([by_turns], 2, 4, tools=["zoom"], max_turns=3)}, {"val": path}
    )
    line = history(tmp_path)[-1]
    assert (line["val/reward"], line["val/turns"], line["val/tool_calls"], line["val/ending/max_turns"]) == (3, 3, 2, 1)
    validated = drawn[-6:]  # each turn is decoded with and without its stop string
    [row] = map(json.loads, (tmp_path / "val_predictions.jsonl").read_text().splitlines())
    assert [turn["role"] for turn in row["turns"]] == ["assistant", "tool"] * 2 + ["assistant"]
    page = (tmp_path / "report.html").read_text()
    assert "ending/max_turns" in page and "ending/timeout" not in page
    gallery = page.partition('class="episode"')[2].partition("</ol>")[0]
    assert gallery.count("<img") == 2 and "max_turns" in gallery

    data = VLDataModule(test=path, predict=path, num_workers=0)
    drawn.clear()
    assert trainer(tmp_path / "test").test(module, data)[0]["test/reward"] == 3
    assert trainer(tmp_path / "predict").predict(module, data)[0][0]["turns"] == row["turns"]
    assistant, image = load(tmp_path), mixed[1][0]["images"]
    assert assistant.ask("What is this?", image).turns == row["turns"]
    assert drawn[-18:] == validated * 3
    unfinished = assistant.ask("What is this?", image, tools=["zoom"], max_turns=1)
    assert (unfinished, unfinished.ending) == ("", "max_turns")
    assert not assistant.ask("What is this?", image, tools=[], max_new_tokens=2).turns


class Fussy(Environment):
    def reset(self, level):
        return f"Level {10 // level}."

    def step(self, action):
        return None, int(action), True


def test_check_plays_an_episode_before_the_weights_load(models, tmp_path):
    def check(environment, level=2, **changes):
        path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go.", "level": level}])
        objective = {"class_path": "GRPO", "init_args": {"environment": environment, "max_new_tokens": 9}}
        return run_cli(
            *fit_arguments(models(), tmp_path, {"data.train": path, "model.objective": objective} | changes, "check")
        )

    lake = check("agents.Lake")
    assert lake.code == 0 and "tools: move" in lake.out and "tool: <image> 'Here.'" in lake.out
    assert "rewards: environment -1" in lake.out and "level" not in lake.out
    frozen = check({"class_path": "vl_lightning.Gymnasium", "init_args": {"env": "FrozenLake-v1"}})
    assert frozen.code == 0 and "<image> 'Answer with one of: 0, 1, 2, 3.'" in frozen.out
    tight = check("agents.Corridor", **{"data.max_length": 32})
    assert tight.code == 1 and "does not fit. Raise data.max_length" in tight.out
    fussy = check(f"{__name__}.Fussy")
    assert fussy.code == 1 and "reset: 'Level 5.'" in fussy.out
    assert "rows.jsonl:1: the environment's step failed (ValueError" in fussy.out


def test_a_failing_environment_costs_its_episode_or_stops_the_run(models, tmp_path, capsys):
    def run(name, scripts, level=2):
        objective = GRPO(environment=Fussy, generations=len(scripts), engine=Script(scripts))
        saving = [Checkpointer(Checkpointing())]
        fit(models(), [{"prompt": "Go.", "level": level}], tmp_path / name, {"objective": objective}, callbacks=saving)

    run("some", [["1"], ["x"], ["3"]])
    [line] = history(tmp_path / "some")
    assert (line["train/reward"], line["train/ending/error"]) == (2, pytest.approx(1 / 3))
    assert "step failed (ValueError" in capsys.readouterr().out
    with pytest.raises(UserError, match="ValueError.*All episodes of a step have failed"):
        run("all", [["x"], ["y"]])
    with pytest.raises(UserError, match=r"reset failed \(ZeroDivisionError"):
        run("reset", [["1"], ["2"]], level=0)
    assert not saved_steps(tmp_path / "reset")


def test_dr_grpo_divides_by_all_that_could_be_sampled(models, tmp_path):
    for name, (turns, tokens) in {"short": (2, 80), "long": (4, 40)}.items():
        objective = GRPO(
            environment=Fussy,
            generations=2,
            max_new_tokens=tokens,
            max_turns=turns,
            loss="dr_grpo",
            engine=Script([["1"], ["2"]]),
        )
        fit(models(), [{"prompt": "Go.", "level": 1}], tmp_path / name, {"objective": objective})
    assert history(tmp_path / "long")[0]["train/grad_norm"] > 0
    assert distance(weights(tmp_path / "long/adapter"), weights(tmp_path / "short/adapter")) == 0


def test_zoom_is_refused_beside_a_transform_that_moves_pixels(models, mixed, tmp_path):
    with pytest.raises(UserError, match="zoom gets the row's own images"):
        model = {"objective": GRPO(["anls"], tools=["zoom"])}
        fit(models(), mixed[1][:1], tmp_path, model, {"transform": v2.RandomHorizontalFlip()})


def test_the_tools_count_in_a_rows_length(models, tmp_path):
    with pytest.raises(UserError, match="list row 2: it has 1,?\\d{3} tokens"):
        rows = [{"prompt": "Go.", "answer": "x"}, {"prompt": "Go. " * 200, "answer": "x"}]
        fit(models(), rows, tmp_path, {"objective": GRPO(["anls"], tools=["zoom"])}, {"max_length": 1300})


def test_rows_with_one_prompt_are_held_out_one_by_one(models, tmp_path):
    rows = [{"prompt": "Go.", "level": level} for level in range(1, 41)]
    objective = GRPO(environment=Fussy, generations=2, max_new_tokens=2, engine=Script([["1"], ["2"]]))
    module = fit(models(), rows, tmp_path, {"objective": objective}, {"val_fraction": 0.25}, limit_val_batches=0)
    assert 5 < len(module.data.dataset("val")) < 15


@pytest.mark.parametrize("row", [{"prompt": [{"role": "user", "content": "Go."}]}, {"level": 2}, {"prompt": ""}])
def test_a_row_may_be_a_bare_chat_or_leave_all_to_its_environment(row, models, tmp_path):
    engine = Script([["a"] * 8, ["bb"] * 8])
    objective = GRPO(environment="agents.Corridor", generations=2, max_turns=1, engine=engine)
    fit(models(), [row], tmp_path, {"objective": objective})
    assert engine.prompts[0].exchange.turns[-1].parts[-1] == "Go."


class Secretive(Environment):
    def reset(self, hint="none"):
        return f"{len(hint)} {self.seed}"

    def step(self, action):
        return None, 0, True


def test_a_loaded_model_plays_each_row_with_its_own_seed_and_sees_no_key_of_the_environment(models):
    assistant, options = load(models()), {"environment": Secretive, "max_new_tokens": 1}
    lines = assistant.predict([{"hint": "abc"}, {"hint": "abc"}], **options)
    first, second = (line["turns"][0]["content"].split() for line in lines)
    assert first[0] == second[0] == "3" and first[1] != second[1] and "abc" not in str(lines)
    assert assistant.ask(**options).turns[0]["content"].startswith("4 ")

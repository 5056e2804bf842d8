"""Rewards in `check` and in a run."""

import json

import pytest
from chats import chat, write_rows
from commands import run_cli
from judge_stand_in import judging
from runs import fit, history

from vl_lightning import GRPO, Checkpointer, UserError
from vl_lightning.errors import StopWithCheckpoint
from vl_lightning.metrics import calling
from vl_lightning.rewards import from_trl

SUMS = [{"prompt": [{"role": "user", "content": f"Add {n} to itself."}], "solution": str(2 * n)} for n in range(11, 15)]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(calling, "PAUSES", (0, 0))


def divides(completions, difficulty):
    return [1 / value for value in difficulty]


def always(completions, **columns):
    return [1.0] * len(completions)


def either_within(completions, solution):
    return [float(text in right or right in text) for text, right in zip(completions, solution, strict=True)]


def has_a_digit(completions, references):
    return [float(any(map(str.isdigit, text))) for text in completions]


def only_in_a_box(completions, solution):
    return [float(f"\\boxed{{{right}}}" in text) for text, right in zip(completions, solution, strict=True)]


def short(completions):
    return [-len(text) for text in completions]


@pytest.fixture
def check(models, tmp_path):
    def run(rewards, rows=SUMS, *flags):
        named = [f"{__name__}.{item.__name__}" if callable(item) else item for item in rewards]
        objective = {"class_path": "GRPO", "init_args": {"rewards": named}} if rewards else None
        path = write_rows(tmp_path / "rows.jsonl", rows)
        config = {"model": {"name_or_path": str(models()), "objective": objective}, "data": {"train": str(path)}}
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        result = run_cli("check", "--config", tmp_path / "config.yaml", *flags)
        return result.code, result.out + result.err

    return run


def test_check_passes_sound_rewards_whatever_form_they_want(check):
    made = {"class_path": "trl.rewards.get_repetition_penalty_reward", "init_args": {"ngram_size": 2}}
    of_trl = [{"from_trl": "trl.rewards.think_format_reward"}, {"from_trl": made}]
    code, said = check(["number", "format", only_in_a_box, short, *of_trl])
    assert code == 0 and "number: mean 1 on 4 of 4 rows" in said, said
    assert "only_in_a_box: right 1, wrong 0, empty 0" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (always, "always gives a wrong answer (another row's) and an empty answer as much"),
        (either_within, "either_within gives an empty answer as much"),
        (has_a_digit, "has_a_digit gives a wrong answer (another row's) as much"),
        (divides, "needs the column `difficulty`, which no row has"),
        ("box_iou", "box_iou applies to no row"),
        ("trl.rewards.think_format_reward", "wrap it in vl_lightning.rewards.from_trl"),
    ],
)
def test_check_finds_a_broken_reward(reward, message, check):
    code, said = check(["number", reward])
    assert code == 1 and message in said, said


@pytest.mark.slow
def test_check_finds_leaks_keys_and_references_of_the_wrong_form_or_units(check, mixed):
    leaking = [{"prompt": f"Add {n} to itself. Hint: {2 * n}", "solution": str(2 * n)} for n in range(11, 15)]
    boxed = {"prompt": "Where?", "images": mixed[1][0]["images"]}
    keyed = {"url": "http://127.0.0.1:1/v1", "model": "m", "prompt": "?", "api_key": "sk-1"}
    as_written = ["--data.train.answer", "{solution}"]
    cases = [
        ("leak their answers", ["number"], leaking),
        ("No reward applies to 1 row(s)", ["number", "format"], [*SUMS, {"prompt": "Why?", "solution": "So."}]),
        ("look like pixels", ["box_iou"], [boxed | {"solution": "[900, 20, 1400, 60]"}], *as_written),
        ("look like fractions", ["box_iou"], [boxed | {"solution": "[0.1, 0.2, 0.5, 0.6]"}], *as_written),
        ("no x1, y1, x2, y2", ["box_iou"], [boxed | {"solution": "[50, 60, 20, 20]"}]),
        ("would be stored", [{"class_path": "vl_lightning.rewards.Judge", "init_args": keyed}]),
        ("would be stored", [{"from_trl": {"class_path": "vl_lightning.rewards.Judge", "init_args": keyed}}]),
        ("and up to 256 to sample", ["number"], SUMS, "--data.max_length", 260),
        ("whose reference is the object", [], [{"question": "?", "answer": {"n": 4}}], "--model.metrics", "[number]"),
    ]
    for message, *arguments in cases:
        code, said = check(*arguments)
        assert code == 1 and message in said, said


def test_a_row_that_breaks_a_reward_is_named_and_the_run_goes_on(models, tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", [chat("a", difficulty=2 * (n != 2)) for n in range(4)])
    model = {"objective": GRPO([divides], 2, 2), "generation": {"max_new_tokens": 2}}
    fit(models(), path, tmp_path, model, {"val": path}, max_steps=4, val_check_interval=4)
    assert "rows.jsonl:3: the reward divides failed (ZeroDivisionError" in capsys.readouterr().out
    last = history(tmp_path)[-1]
    assert last["train/reward"] == last["val/reward"] == 0.5
    assert last["train/reward_failed/divides"] == last["val/reward_failed/divides"] == 0.25


def test_failures_that_persist_stop_the_run_with_their_cause(models, mixed, tmp_path):
    seen = []

    def goes_down(completions, trainer_state, images, **columns):
        seen.append((trainer_state.max_steps, images[0][0].mode))
        if trainer_state.global_step:
            raise ConnectionError("the grader is down")
        return [1.0] * len(completions)

    path = write_rows(tmp_path / "rows.jsonl", mixed[1][:1])
    with pytest.raises(StopWithCheckpoint, match="the grader is down.*3 steps in a row"):
        fit(
            models(),
            path,
            tmp_path,
            {"objective": GRPO([from_trl(goes_down)], 2, 2)},
            max_steps=9,
            callbacks=[Checkpointer()],
        )
    assert [folder.name for folder in (tmp_path / "checkpoints").glob("step-*")] == ["step-000003"]
    assert [line["train/reward_failed/goes_down"] for line in history(tmp_path)] == [0, 1, 1] and seen[-1] == (9, "RGB")


def test_a_reward_that_never_works_is_refused_before_training(models, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [chat("a", difficulty=0)])
    with pytest.raises(UserError, match="rows.jsonl:1: the reward divides failed"):
        fit(models(), path, tmp_path, {"objective": GRPO([divides], 2, 2)})
    assert not (tmp_path / "adapter").exists()


@pytest.mark.slow
def test_a_judge_from_a_config_leaves_no_key_and_may_move(models, mixed, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-not-to-be-seen")
    path = write_rows(tmp_path / "rows.jsonl", mixed[1][:1])
    for steps in (1, 2):
        with judging(lambda prompt: f"Score: {len(prompt) % 2}") as (url, requests):
            settings = {"url": url, "model": "m", "prompt": "Right?", "api_key_env": "JUDGE_KEY"}
            judge = {"class_path": "vl_lightning.rewards.Judge", "init_args": settings}
            objective = {"class_path": "GRPO", "init_args": {"rewards": [judge], "generations": 2, "max_new_tokens": 4}}
            model = {"name_or_path": str(models()), "objective": objective, "metrics": [judge]}
            model["generation"] = {"max_new_tokens": 4}
            trainer = {"max_steps": steps, "default_root_dir": str(tmp_path / "run"), "accelerator": "cpu"}
            data = {"train": str(path), "val": str(path), "num_workers": 0}
            (tmp_path / "config.yaml").write_text(json.dumps({"model": model, "data": data, "trainer": trainer}))
            result = run_cli("fit", "--config", tmp_path / "config.yaml")
        assert result.code == 0 and "sk-not" not in result.out + result.err, result.err
        assert requests[-1]["messages"][0]["content"][0]["type"] == "image_url"
    assert [line["val/judge"] - line["val/reward/judge"] for line in history(tmp_path / "run")] == [0, 0]
    assert not [file for file in (tmp_path / "run").rglob("*") if file.is_file() and b"sk-not" in file.read_bytes()]

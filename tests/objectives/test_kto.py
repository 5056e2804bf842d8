"""KTO against TRL, and the thumbs that it reads."""

import pytest
from chats import chat, write_rows
from commands import run_cli
from post_training import picture_questions, thumbs_of, trl_kto
from runs import distance, fit, history, weights
from short_runs import fit_arguments, outcome

from vl_lightning import KTO, LoRA, UserError

LABELS = [True, True, False, True]


@pytest.fixture(scope="module")
def start(models, mixed, tmp_path_factory):
    root = tmp_path_factory.mktemp("start")
    fit(models(), mixed[0], root, {"lora": LoRA(r=4, alpha=4)}, {"cache_dir": str(root / "cache")})
    return root / "adapter"


def test_three_steps_equal_trls_for_any_accumulation(models, mixed, start, tmp_path):
    questions = picture_questions(mixed[1])
    rows = [
        {"prompt": question, "image": path, "completion": answer, "label": label}
        for (question, path, answer), label in zip(questions, LABELS, strict=True)
    ]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    theirs = {"beta": 0.2, "desirable_weight": 1.5, "undesirable_weight": 0.7}
    expected = trl_kto(models(), start, questions, LABELS, tmp_path / "trl", 3, **theirs)
    for packs in (1, 5):
        root = tmp_path / str(packs)
        model = {"objective": KTO(0.2, good_weight=1.5, bad_weight=0.7)}
        fit(start, path, root, model, {"val": path}, max_steps=3, accumulate_grad_batches=packs)
        assert distance(weights(root / "adapter"), expected) < 1e-5
        assert distance(weights(root / "adapter"), expected, start=weights(start)) < 1e-4
        first, second, third = history(root)
        assert first["train/baseline"] < 1e-4 and first["train/loss"] == pytest.approx((3 * 1.5 + 0.7) / 8, abs=1e-5)
        assert third["train/baseline"] > 0.1
        # The validation after a step sees the same rows with the same weights as the next step.
        for name in ("loss", "baseline", "good_reward", "bad_reward"):
            assert second[f"val/{name}"] == pytest.approx(third[f"train/{name}"], abs=1e-4)


def check(base, folder, rows, *arguments):
    path = write_rows(folder / "rows.jsonl", rows)
    return run_cli("check", f"--model.name_or_path={base}", f"--data.train={path}", "--model.objective=KTO", *arguments)


@pytest.mark.slow
def test_check_counts_the_thumbs_as_people_write_them_and_advises_on_the_weights(models, tmp_path):
    marks = [{"Label": "TRUE"}, {"label": 1}, {"kto_tag": True}, {"label": "yes"}, {"label": "Down "}]
    rows = [chat(f"Question {number}", "Answer") | mark for number, mark in enumerate(marks)]
    result = check(models(), tmp_path, rows)
    assert result.code == 0 and "4 good answers weigh 4 times as much as 1 bad" in result.out
    assert "good_weight from 0.25 to 0.333" in result.out
    assert "good_weight" not in check(models(), tmp_path, rows, "--model.objective.good_weight=0.3").out
    assert "Every answer is marked good" in check(models(), tmp_path, rows[:2]).out
    assert "Raise data.global_batch_size" in check(models(), tmp_path, rows, "--data.global_batch_size=1").err


@pytest.mark.parametrize("mark", [{}, {"label": None}, {"label": 4}, {"label": True, "kto_tag": False}])
def test_a_row_without_one_clear_thumb_is_refused(mark, models, tmp_path):
    result = check(models(), tmp_path, [chat("A", "B") | {"label": True}, chat("C", "D") | mark])
    assert result.code == 1 and "rows.jsonl:2" in result.out and "model.objective.label" in result.out


def test_only_the_last_answer_is_judged_and_the_key_can_be_named(models, tmp_path):
    rows = [chat("A", "Early", "C", "Late") | {"liked": liked} for liked in (True, False)]
    result = check(models(), tmp_path, rows, "--model.objective.label=liked", "--show=1")
    assert result.code == 0 and "[[Late" in result.out and "[[Early" not in result.out


def test_rows_that_can_have_no_thumb_are_refused(models, tmp_path):
    with pytest.raises(UserError, match="model.objective needs chats"):
        fit(models(), "synthetic", tmp_path, {"objective": KTO()})


def test_a_changed_thumb_is_other_data(models, tmp_path):
    rows = thumbs_of([chat(f"Question {number}", "Answer") for number in range(3)])
    path = write_rows(tmp_path / "rows.jsonl", rows)
    fit(models(), path, tmp_path, {"objective": KTO()}, enable_checkpointing=True)
    write_rows(tmp_path / "rows.jsonl", [rows[0] | {"label": True}, *rows[1:]])
    [checkpoint] = (tmp_path / "checkpoints").glob("*step*")
    with pytest.raises(UserError, match="the training data"):
        fit(models(), path, tmp_path, {"objective": KTO()}, ckpt_path=checkpoint, max_steps=2)


@pytest.mark.slow
def test_the_command_resumes_exactly_on_text_images_and_video(start, mixed, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", thumbs_of(mixed[1]))
    changes = {"data.train": path, "model.objective": "KTO", "model.lora.dropout": 0, "model.lora.r": 16}
    changes |= {"model.scheduler.name": "constant", "model.scheduler.warmup": 0}
    assert run_cli(*fit_arguments(start, tmp_path / "whole", changes)).code == 0
    for steps in (2, 6):
        result = run_cli(*fit_arguments(start, tmp_path / "parts", changes | {"trainer.max_steps": steps}))
        assert result.code == 0, result.err
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")

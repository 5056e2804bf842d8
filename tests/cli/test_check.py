"""`vl-lightning check`, and what a run does with bad rows."""

import json
import shutil

import pytest
from chats import chat, stock_loss, stock_model, write_rows
from commands import run_cli, run_ranks
from data_sets import damage_middle, losses
from lightning import Callback
from media_files import write_image
from runs import SGD, distance, fit, weights

from vl_lightning.errors import UserError


@pytest.fixture
def check(models, tmp_path):
    base = shutil.copytree(models(), tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    return lambda *flags: run_cli("check", "--model.name_or_path", base, *flags, cwd=tmp_path)


def pictures(folder, count, damaged=()):
    rows = [chat("<image>?", "Yes.", images=[str(write_image(folder / f"{n}.png", seed=n))]) for n in range(count)]
    for number in damaged:
        damage_middle(folder / f"{number}.png")
    return write_rows(folder / "train.jsonl", rows), rows


def skipped(root):
    lines = map(json.loads, (root / "skipped.jsonl").read_text().splitlines())
    return [(line["split"], line["where"].rpartition("/")[2], line["kind"]) for line in lines]


def test_clean_data_is_summed_up_and_shown(check, tmp_path):
    write_image(tmp_path / "a.png", 64, 64)
    write_rows(tmp_path / "t.jsonl", [chat("<image>Hi", "Yes.", images=["a.png"]), *[chat("\x1b[2J", "No")] * 2])
    code, out, err = check("--data.train", "t.jsonl", "--data.global_batch_size", 2, "--show", 2)
    assert (code, err) == (0, "") and out.endswith("No problems.\n")
    assert "train: 3 rows (2 text, 1 image), 87 tokens, 16.1% labelled" in out and "2 steps per epoch" in out
    assert [line.split()[4] for line in out.splitlines() if "#" in line] == ["2", "1"]
    shown = "<|vision_start|><|image_pad|>x4<|vision_end|>Hi<|im_end|>\n<|im_start|>assistant\n[[Yes.<|im_end|>\n]]"
    assert shown in out and "t.jsonl:2" in out and "t.jsonl:3" not in out and "\x1b" not in out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "base", "t.jsonl"]


def test_every_problem_is_listed_by_kind_with_its_line_and_remedy(check, tmp_path):
    write_image(tmp_path / "a.png")
    rows = [chat("?", "A", images=["gone.png"]), chat("<image><image>", "A", images=["a.png"]), chat("?", "A")]
    write_rows(tmp_path / "t.jsonl", [*rows, chat("?", "A", images=["lost.png"])])
    (tmp_path / "v.jsonl").write_text(json.dumps(rows[2]) + '\n{"messages": \n')
    code, out, err = check("--data.train", "t.jsonl", "--data.val", "v.jsonl")
    assert (code, err) == (1, "") and out.endswith("4 bad row(s).\n") and out.count("Remedy:") == 3
    assert f"missing file (2 rows)\n  t.jsonl:1: {tmp_path}/gone.png\n  t.jsonl:4: {tmp_path}/lost.png\n  Remedy" in out
    assert "  t.jsonl:2: " in out and "invalid JSON (1 row)\n  v.jsonl:2: " in out


def test_one_cause_takes_a_few_lines_and_hides_no_other_remedy(check, tmp_path):
    rows = [chat("?", "A", scan=f"{number}.png") for number in range(200)] + [chat("?", "A", photo_id="a.png")]
    code, out, _ = check("--data.train", write_rows(tmp_path / "t.jsonl", rows))
    assert code == 1 and len(out.splitlines()) < 15
    assert all(text in out for text in ("(201 rows)", "... and 196 more", "t.jsonl:201: ", "{image: photo_id}"))


@pytest.mark.parametrize("flag", ["--config", "--data"])
def test_a_yaml_syntax_error_names_its_file_and_line(flag, check, tmp_path):
    (tmp_path / "my.yaml").write_text("data:\n  train: t.jsonl\n  prompt: Question: {question}\n")
    code, _, err = check(flag, "my.yaml")
    assert code == 1 and err.startswith("error: my.yaml:3: invalid YAML") and err.count("\n") == 1


def test_a_source_that_cannot_be_opened_hides_no_earlier_problem(check, tmp_path):
    code, out, err = check("--data.train", write_rows(tmp_path / "t.jsonl", [chat("?")]), "--data.val", "gone.jsonl")
    assert code == 1 and "nothing to learn (1 row)" in out and err.startswith("error: ") and "gone.jsonl" in err


def test_deep_finds_damage_that_headers_hide(check, tmp_path):
    flags = ["--data.train", pictures(tmp_path, 4, damaged=[2])[0], "--data.val_fraction", 0.25]
    assert check(*flags).code == 0
    code, out, _ = check(*flags, "--deep")
    assert code == 1 and "train.jsonl:3: " in out and out.endswith("1 bad row(s).\n")


def test_it_says_what_media_groups_would_save(check, tmp_path):
    for number in range(20):
        write_image(tmp_path / f"{number}.png", 256, 256, seed=number)
    write_rows(tmp_path / "t.jsonl", [chat(f"<image>{n % 4}", "A", images=[f"{n // 4}.png"]) for n in range(80)])
    flags = ["--data.train", "t.jsonl", "--data.global_batch_size", 4]
    share = f"{3 * (7 + 64) / (4 * 89):.0%}"  # three of four rows leave out the header and the image
    assert f"With data.media_group_size 4 they would save {share}." in check(*flags).out
    assert f"Shared prefixes save {share} of the tokens.\n" in check(*flags, "--data.media_group_size", 4).out


def test_rows_that_the_index_refuses_stop_the_run_or_are_listed(models, tmp_path):
    train, rows = pictures(tmp_path, 4)
    (tmp_path / "1.png").unlink()
    with pytest.raises(UserError, match=r"(?s)1 bad row.*train.jsonl:2: .*data.on_error"):
        fit(models(), train, tmp_path / "run")
    fit(models(), train, tmp_path / "run", data={"on_error": "skip"})
    assert skipped(tmp_path / "run") == [("train", "train.jsonl:2", "missing file")]
    expected = stock_loss(stock_model(models()), models(), rows[:1] + rows[2:]).item()
    assert losses(tmp_path / "run") == pytest.approx([expected], rel=1e-5)


def test_a_row_that_breaks_in_mid_run_leaves_the_planned_divisor(models, tmp_path):
    train, rows = pictures(tmp_path, 4, damaged=[3])
    with pytest.raises(UserError, match=r"(?s)train.jsonl:4: .*data.on_error"):
        fit(models(), train, tmp_path / "fail", data={"num_workers": 1})
    fit(models(), train, tmp_path / "skip", data={"on_error": "skip", "val": train})
    assert [line[:2] for line in skipped(tmp_path / "skip")] == [("train", "train.jsonl:4"), ("val", "train.jsonl:4")]
    three_quarters = {"optimizer": {"name": "sgd", "lr": 0.5 * 3 / 4}}
    fit(models(), write_rows(tmp_path / "good.jsonl", rows[:3]), tmp_path / "good", three_quarters)
    assert distance(weights(tmp_path / "skip/adapter"), weights(tmp_path / "good/adapter")) < 1e-5
    assert losses(tmp_path / "skip") == pytest.approx(losses(tmp_path / "good"), rel=1e-6)


@pytest.mark.slow
def test_ranks_stay_in_step_when_one_loses_its_row(models, tmp_path):
    train, _ = pictures(tmp_path, 4, damaged=[1])
    data = {"on_error": "skip", "global_batch_size": 2, "num_workers": 0}
    flags = [f"--data.{key}={value}" for key, value in (data | {"train": train}).items()]
    flags += [f"--model.{key}={json.dumps(value)}" for key, value in SGD.items()]
    flags += ["--model.name_or_path", models(), "--trainer.max_steps", 3, "--trainer.accelerator", "cpu"]
    results = run_ranks("fit", *flags, "--trainer.default_root_dir", tmp_path / "two")
    assert [result.code for result in results] == [0, 0], results
    fit(models(), train, tmp_path / "one", data=data, max_steps=3)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-5)
    assert skipped(tmp_path / "two") == skipped(tmp_path / "one") != []


def test_a_step_may_lose_all_its_rows_and_each_is_listed_once(models, tmp_path):
    options = {"on_error": "skip", "global_batch_size": 1}
    module = fit(models(), pictures(tmp_path, 2, damaged=[0])[0], tmp_path, data=options, max_steps=4)
    assert module.trainer.global_step == 4 and len(skipped(tmp_path)) == 1 and len(losses(tmp_path)) == 2


@pytest.mark.parametrize(("limit", "message"), [(1, "the limit is 1"), (100, "the limit is 2")])
def test_too_many_skips_stop_the_run(limit, message, models, tmp_path):
    train, _ = pictures(tmp_path, 8, damaged=[0, 1, 2])
    with pytest.raises(UserError, match=message):
        fit(models(), train, tmp_path, data={"on_error": "skip", "max_skipped": limit})
    assert len(skipped(tmp_path)) == 3


@pytest.mark.parametrize(("name", "message"), [("0.png", "row changed"), ("train.jsonl", "changed while it was in")])
def test_a_file_that_changes_under_the_run_is_a_plain_error(name, message, models, tmp_path):
    class Change(Callback):
        def on_fit_start(self, trainer, module):
            (tmp_path / name).write_bytes(write_image(tmp_path / "new.png", 200, 200).read_bytes())

    with pytest.raises(UserError, match=message) as caught:
        fit(models(), pictures(tmp_path, 2)[0], tmp_path / "run", data={"num_workers": 1}, callbacks=[Change()])
    assert "Traceback" not in str(caught.value)

"""Rows' losses are kept, and rank the labels that may be wrong."""

import json
import random
import shutil
import string
from pathlib import Path

import numpy as np
import pytest
import strategy_runs
from chats import chat, stock_loss, stock_model, write_rows
from commands import run_cli
from post_training import vowels
from runs import SGD, fit, trainer

from vl_lightning import DPO, GRPO, KTO, Checkpointer, Distill, VLDataModule, VLModule
from vl_lightning.families.qwen.small import make_model
from vl_lightning.heads import Classification
from vl_lightning.training.row_losses import Evidence, Pass, RowLosses

FROZEN = Path(__file__).parents[1] / "frozen"
STILL = {"optimizer": {"name": "sgd", "lr": 1e-12}}
KINDS = {"a": "cat", "b": "dog", "c": "owl"}
LEARNING = {"lora": None, "optimizer": {"name": "adamw", "lr": 5e-3}, "scheduler": {"name": "linear", "warmup": 0}}


@pytest.fixture(scope="module")
def learner(tmp_path_factory):
    """It learns in fewer steps than the usual small model, whose weights start large."""
    return make_model(tmp_path_factory.mktemp("learner"), layers=2, initializer_range=0.02)


def suspects(run):
    return [json.loads(line) for line in (run / "suspects.jsonl").read_text().splitlines()]


def shown(run):
    return json.loads((run / "suspects_gallery.json").read_text())["rows"]


def ranking(steps, sources):
    """`steps` holds (number, tokens, worst loss) for each row of each step."""
    losses = RowLosses()
    for step in steps:
        losses.add([Pass(number, worst, [Evidence("loss", tokens, worst)]) for number, tokens, worst in step], sources)
    return [number for number, _ in losses.ranked(len(sources))]


def test_the_rows_of_the_first_steps_are_not_suspects_for_coming_early():
    chance = random.Random(0)
    wrong = [300, 420, 555]
    rows = [(n, 4, 3.0 if n in wrong else 10 * 0.98**n * chance.uniform(0.8, 1.2)) for n in range(640)]
    steps = [rows[start : start + 8] for start in range(0, len(rows), 8)]
    assert sorted(ranking(steps, np.zeros(640, int))[:3]) == wrong


def test_a_hard_source_does_not_crowd_out_an_easy_one():
    chance = random.Random(0)
    sources = np.arange(200) % 4 == 0
    rows = [(n, 4, chance.gauss(8, 1) if sources[n] else 3.0 if n == 101 else 0.1) for n in range(200)]
    assert ranking([rows[:100], rows[100:]], sources.astype(int))[0] == 101


def test_an_answer_that_is_alone_with_its_length_can_be_a_suspect():
    rows = [(n, 2, n / 10) for n in range(9)] + [(9, 300, 6.0)]
    assert ranking([rows, rows], np.zeros(10, int))[0] == 9


@pytest.mark.slow
def test_short_labels_and_one_field_of_a_long_answer_are_found_among_long_texts(learner, tmp_path):
    chance = random.Random(0)
    rows = []
    for number in range(60):
        key = "abc"[number % 3]
        label = KINDS["bca"[number % 3] if number in (7, 32) else key]
        rows.append(chat(key, label) | {"id": f"short {number}"})
        shop = "Best" if number != 20 else "Rest"
        answer = json.dumps({"currency": "EUR", "paid": True, "shop": shop, "tax": 19})
        rows.append(chat("Fields?", answer) | {"id": f"fields {number}"})
    for number in range(24):
        prose = "".join(chance.choices(string.ascii_lowercase, k=chance.randrange(70, 120)))
        rows.append(chat("Describe.", prose) | {"id": f"prose {number}"})
    fit(learner, rows, tmp_path / "run", LEARNING, max_steps=108, gradient_clip_val=1.0)

    lines = suspects(tmp_path / "run")
    assert {line["id"] for line in lines[:3]} == {"short 7", "short 32", "fields 20"}
    by_loss = [line["id"] for line in sorted(lines, key=lambda line: -line["loss"])]
    assert by_loss.index("fields 20") >= 24 and all(name.startswith("prose") for name in by_loss[:12])
    assert [line["doubt"] for line in lines] == sorted((line["doubt"] for line in lines), reverse=True)


@pytest.mark.slow
def test_each_line_has_its_rows_place_passes_and_stock_loss(models, mixed, tmp_path):
    first = [mixed[1][0] | {"id": "a"}, {"messages": []}, mixed[1][5]]
    sources = [write_rows(tmp_path / "a.jsonl", first)]
    sources.append({"path": write_rows(tmp_path / "b.jsonl", [mixed[1][1] | {"id": 0}]), "weight": 3})
    fit(models(), sources, tmp_path / "run", STILL, {"on_error": "skip"}, max_steps=-1, max_epochs=2)

    lines = sorted(suspects(tmp_path / "run"), key=lambda line: line["row"])
    found = [(line["id"], line["row"], Path(line["where"]).name, line["passes"]) for line in lines]
    assert found == [("a", 0, "a.jsonl:1", 2), (2, 2, "a.jsonl:3", 2), (0, 3, "b.jsonl:1", 6)]
    stock = stock_model(models())
    expected = [stock_loss(stock, models(), [mixed[1][number]]).item() for number in (0, 5, 1)]
    assert [line["loss"] for line in lines] == pytest.approx(expected, rel=1e-4)

    [two_turns] = [row for row in shown(tmp_path / "run") if row["row"] == 2]
    assert [turn["text"] for turn in two_turns["earlier"]] == ["Look.", "Yes."]
    section = (tmp_path / "run/report.html").read_text().partition('id="suspects"')[2]
    assert section.count("data:image/jpeg") == 3 and "No, not that." in section and "b.jsonl:1" in section


@pytest.mark.slow
def test_a_resumed_run_has_the_same_suspects_also_on_other_devices(models, mixed, tmp_path):
    def run(name, strategy="one", **options):
        sources = [{"path": mixed[0], "weight": 1.5}]
        data = {"global_batch_size": 5}
        strategy_runs.fit(strategy, models(), sources, tmp_path / name, {}, data, max_steps=5, save_every=2, **options)
        return suspects(tmp_path / name)

    whole = run("whole")
    checkpoint = tmp_path / "whole/checkpoints/step-000002"
    assert sum(line["passes"] for line in whole) == 23 and whole[0]["doubt"] > 0
    assert run("resumed", ckpt_path=checkpoint) == whole
    on_two = run("two", "ddp", ckpt_path=checkpoint, accumulate_grad_batches=2)
    assert on_two == [pytest.approx(line, abs=1e-4) for line in whole]


@pytest.mark.slow
def test_a_second_fit_goes_on_counting_and_an_edited_list_is_kept(models, mixed, tmp_path):
    module = VLModule(models(), **SGD)
    data = VLDataModule(mixed[0], global_batch_size=8, num_workers=0)
    same = trainer(tmp_path, max_epochs=1, callbacks=[Checkpointer()])
    same.fit(module, data)
    (tmp_path / "suspects.jsonl").write_text("checked up to here\n")
    same.fit_loop.max_epochs = 2
    same.fit(module, data)
    assert {line["passes"] for line in suspects(tmp_path)} == {2}
    assert [path.read_text() for path in tmp_path.glob("suspects*set-aside*")] == ["checked up to here\n"]
    trainer(tmp_path / "new", max_epochs=1).fit(module, data)
    assert {line["passes"] for line in suspects(tmp_path / "new")} == {1}


@pytest.mark.slow
def test_a_checkpoint_without_losses_counts_from_where_it_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN / "v1", tmp_path / "frozen"))
    result = run_cli("fit", "--config", "config.yaml", "--model.name_or_path", "base", "--ckpt_path", "checkpoint")
    assert result.code == 0, result.err
    assert {line["passes"] for line in suspects(Path("run"))} <= {1, 2} and shown(Path("run"))


@pytest.mark.slow
def test_a_heads_wrong_label_comes_first(learner, tmp_path):
    rows = [chat("abc"[n % 3] * 20) | {"label": KINDS["abc"[(n + (n == 11)) % 3]]} for n in range(24)]
    model = {"heads": {"kind": Classification(list(KINDS.values()))}, "token_loss_weight": 0, "lora": {"r": 4}}
    fit(learner, rows, tmp_path, LEARNING | model, max_steps=30)
    assert suspects(tmp_path)[0]["id"] == 11
    assert shown(tmp_path)[0]["marks"] == {"kind": "cat"}


@pytest.mark.slow
def test_pairs_and_thumbs_have_suspects_and_samples_and_a_teacher_give_none(learner, tmp_path):
    rows = [chat("ab"[n % 2], "Yes") for n in range(12)]
    pairs = [row | {"rejected_response": "No"} for row in rows]
    pairs[5] = chat("b", "No") | {"rejected_response": "Yes"}
    fit(learner, pairs, tmp_path / "pairs", LEARNING | {"objective": DPO()}, max_steps=4)
    assert (shown(tmp_path / "pairs")[0]["id"], shown(tmp_path / "pairs")[0]["marks"]) == (5, {"rejected": "Yes"})

    thumbs = [chat("a", ("No", "Yes")[n % 2]) | {"label": n % 2 == 1 and n != 7} for n in range(16)]
    fit(learner, thumbs, tmp_path / "thumbs", LEARNING | {"objective": KTO()}, max_steps=8)
    assert (shown(tmp_path / "thumbs")[0]["id"], shown(tmp_path / "thumbs")[0]["marks"]) == (7, {"label": False})

    fit(learner, rows, tmp_path / "sampled", {"objective": GRPO([vowels], generations=2, max_new_tokens=2)})
    fit(learner, rows, tmp_path / "taught", {"objective": Distill(str(tmp_path / "pairs/adapter"))})
    assert not [*tmp_path.glob("sampled/suspects*"), *tmp_path.glob("taught/suspects*")]

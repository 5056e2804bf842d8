"""What a test run says beside its scores."""

import json

from chats import chat, write_rows
from commands import run_cli
from media_files import write_image
from runs import history

from vl_lightning.data.vocabulary import Vocabulary
from vl_lightning.pack import Generated


def test_scores_have_intervals_by_image_and_each_line_shows_what_was_read(models, tmp_path, monkeypatch):
    """The model always says 7. That is right for all four questions about one image, and for none about the other."""
    monkeypatch.setattr(Vocabulary, "answer", lambda *_: Generated("So <answer>7 cm</answer> in table 2", False, [1]))
    rows = []
    for width, answer in [(32, "7"), (64, "A")]:
        write_image(tmp_path / f"{width}.png", width, 32)
        rows += [chat(f"<image>{n}?", answer, images=[f"{width}.png"]) for n in range(4)]
    flags = ["--model.name_or_path", models(), "--data.test", write_rows(tmp_path / "rows.jsonl", rows)]
    flags += ["--model.metrics", "[rouge_l, number, choice, torchmetrics.text.CharErrorRate]"]
    flags += ["--model.generation.max_new_tokens", 1, "--data.num_workers", 0]
    result = run_cli("test", *flags, "--trainer.default_root_dir", tmp_path / "run")
    assert result.code == 0 and "100.0% unread" in result.out, result.err

    [logged] = history(tmp_path / "run")
    assert (logged["test_low/rouge_l"], logged["test/rouge_l"], logged["test_high/rouge_l"]) == (0, 1 / 3, 2 / 3)
    assert (logged["test_unread/number"], logged["test_unread/choice"]) == (0, 1)
    for name in ("loss", "CharErrorRate"):
        assert logged[f"test_low/{name}"] < logged[f"test/{name}"] < logged[f"test_high/{name}"]
    lines = list(map(json.loads, (tmp_path / "run/test_predictions.jsonl").read_text().splitlines()))
    assert (lines[0]["final_answer"], lines[0]["read_as"], lines[4]["unread"]) == ("7 cm", {"number": "7"}, ["choice"])
    assert [line["media_group"] for line in lines] == [0] * 4 + [1] * 4
    report = (tmp_path / "run/report.html").read_text()
    assert report.count("0.000 to 0.667") == report.count("100.0% unread") == 2

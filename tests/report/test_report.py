import base64
import csv
import html
import io
import json
import math
import re
import subprocess
import sys

import numpy as np
import pytest
import yaml
from browser import screenshot
from PIL import Image

from vl_lightning.errors import UserError
from vl_lightning.record import RECORD
from vl_lightning.report import charts, write_report

FILES = {
    "config.yaml": "settings",
    "metrics.csv": "curves",
    "data.json": "data",
    "skipped.jsonl": "skipped",
    "gallery.json": "gallery",
}


def picture(colour="lightgray", size=(320, 160), time=None):
    jpeg = io.BytesIO()
    Image.new("RGB", size, colour).save(jpeg, "JPEG")
    return {"jpeg": base64.b64encode(jpeg.getvalue()).decode(), "width": size[0], "height": size[1], "time": time}


def write_metrics(run, lines):
    with (run / "metrics.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for line in lines for name in line)))
        writer.writeheader()
        writer.writerows(lines)


def write_run(run, text=str):
    """`text` wraps every string that a user or a model can choose."""
    run.mkdir(exist_ok=True)
    (run / "config.yaml").write_text(yaml.safe_dump({"model": {"name_or_path": text("Qwen/Tiny")}}, width=999))
    lines = [{"step": step, "epoch": 0} for step in range(41)]
    for step, line in enumerate(lines[1:], 1):
        line |= {"train/loss": 4 / step, f"train/source/{text('receipts')}/loss": 3 / step, "train/grad_norm": 1}
        line |= {f"lr/{text('lora')}": 1e-4 * (1 - step / 40), f"train/{text('kind')}/loss": 1 / step}
    for step, loss, anls, cer in [(0, 3, 0.25, 0.5), (20, 1, 0.875, 0.25), (40, 1.5, 0.75, 0.625)]:
        lines[step] |= {"val/loss": loss, f"val/{text('anls')}": anls, "val/cer": cer}
    write_metrics(run, [*lines, {"step": 40, "test/cer": 0.125}])
    stats = {"rows": 1280, "tokens": 345678, "labels": 9876, "skipped": 26, "types": {text("image"): 1280}}
    stats |= {
        "sources": {text("shops"): 960},
        "notes": {text("span cut"): 3},
        "histogram": [[9, 99, 1279], [99, 189, 1]],
    }
    (run / "data.json").write_text(json.dumps({"train": stats | {"steps_per_epoch": 40}, text("val"): stats}))
    skipped = [
        {"split": text(split), "where": text(f"a.jsonl:{line}"), "kind": text(kind)}
        | {"detail": text("no such file"), "remedy": text("Set media_root.")}
        for line, (split, kind) in enumerate([("val", "too long")] + [("train", "missing image")] * 25)
    ]
    (run / "skipped.jsonl").write_text("".join(json.dumps(row) + "\n" for row in skipped))
    boxes = {
        "where": text("val.jsonl:7"),
        "id": text("r7"),
        "question": text("Where is the 猫?"),
        "expected": [text("left"), text("on the left")],
        "prediction": text("right"),
        "loss": 2.5,
        "scores": {text("box_accuracy"): 0.0},
        "pictures": [picture(), picture(size=(80, 160))],
        "expected_boxes": [{"values": [0.1, 0.2, 0.5, 0.8], "label": text("cat"), "picture": 0}],
        "predicted_boxes": [
            {"values": [0.6, -0.5, 1.5, 0.5], "label": text("dog"), "picture": 0},
            {"values": [0.25, 0.75], "label": None, "picture": 1},
        ],
        "heads": {text("mood"): {"prediction": text("calm"), "target": [text("glad"), 0.123456]}},
    }
    spans = {"where": "val.jsonl:2", "id": None, "question": "When?", "expected": [], "prediction": None, "loss": None}
    spans |= {"pictures": [picture(time=time) for time in (1.0, 7.0, 13.0, 19.0)], "duration": 20.0}
    spans |= {"expected_spans": [[5, 10]], "predicted_spans": [[4, 12], [15, 16]]}
    (run / "gallery.json").write_text(json.dumps({"step": 40, "total": 64, "rows": [boxes, spans]}))
    return run


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "my run é")


def page_of(run):
    return write_report(run).read_text(encoding="utf-8")


def words(page):
    """What a reader sees."""
    return " ".join(html.unescape(re.sub(r"<style>.*</style>|<[^>]*>", " ", page, flags=re.DOTALL)).split())


def test_scores_before_and_after(run):
    page = page_of(run)
    assert (
        "Metric Before After Change Best Best at step Test "
        "loss 3.000 1.500 -1.500 1.000 20 – anls 0.250 0.750 +0.500 0.875 20 – cer 0.500 0.625 +0.125 0.250 20 0.125"
    ) in words(page)
    assert re.findall(r'<td class="(\w+)">[-+]', page) == ["better", "better", "worse"]
    write_metrics(run, [{"step": 5, "val/loss": 2}])
    assert "Metric Last Best Best at step loss 2.000 2.000 5" in words(page_of(run))


def test_data_skipped_rows_and_gallery(run):
    seen = words(page_of(run))
    for expected in [
        "my run é Qwen/Tiny Steps 40 Last training loss 0.100 Last validation loss 1.500",
        "train 1,280 rows 345,678 tokens 9,876 labelled 26 skipped 40 steps an epoch",
        "99 to 189 tokens: 1 rows 9 189 Types image 1,280 Sources shops 960 Notes span cut 3",
        "missing image 25 in train a.jsonl:1 no such file Set media_root.",
        "and 15 more too long 1 in val",
        "Learning rate 0 2e-5 4e-5 6e-5 8e-5 1e-4 0 10 20 30 40 lr/lora",
        "2 of 64 at step 40, worst first val.jsonl:7 · id r7",
        "question Where is the 猫? expected left or on the left predicted right",
        'mood expected ["glad", 0.1235] predicted calm loss 2.500 box_accuracy 0.000 val.jsonl:2 1.0 s 7.0 s',
    ]:
        assert expected in seen
    assert "a.jsonl:11" not in seen and "None" not in seen


def test_boxes_points_and_spans_are_placed(run):
    first, second, *_, last = page_of(run).split("<img")[1:]
    assert '<rect x="10.00%" y="20.00%" width="40.00%" height="60.00%"/>' in first
    assert '<rect x="60.00%" y="0.00%" width="40.00%" height="50.00%"/>' in first
    assert '<circle cx="25.00%" cy="75.00%"' in second and "<circle" not in first and "<rect" not in second
    assert re.findall(r'<rect x="(\d+).00%" width="(\d+).00%"', last) == [("25", "25"), ("20", "40"), ("75", "5")]


def test_charts_group_columns_and_put_points_on_their_axes():
    names = ["lr/a", "lr/b", "val/anls", "val/docs/anls", "train/h/loss", "val/h/loss", "train/loss", "val/docs/loss"]
    drawn = charts.charts({name: {0: 10.0, 50: 4.0, 100: 0.0} for name in [*names, "epoch", "test/anls"]})
    assert [(chart.title, [line.name for line in chart.lines]) for chart in drawn] == [
        ("Loss", names[6:]),
        ("Loss of h", names[4:6]),
        ("anls", names[2:4]),
        ("Learning rate", names[:2]),
    ]
    x, y = ({value: at for at, value in ticks} for ticks in (drawn[0].x_ticks, drawn[0].y_ticks))
    assert drawn[0].lines[0].points == [(x[0], y[10]), ((x[0] + x[100]) / 2, y[4]), (x[100], y[0])]
    assert y[10] < y[0]


@pytest.mark.parametrize("values", [[0], [3], [-3, -3], [1e-5, 1e-5 + 1e-20], [0, 5e-324], [1, 1e308, -1e308, 1e99]])
def test_odd_ranges_stay_inside_the_chart(values):
    (chart,) = charts.charts({"train/loss": dict(enumerate(values))})
    assert all(charts.TOP <= y <= charts.BOTTOM for _, y in chart.lines[0].points) and 2 <= len(chart.y_ticks) <= 7


def test_a_long_run_is_thinned_but_keeps_its_spike(tmp_path):
    write_metrics(tmp_path, [{"step": n, "train/loss": 10 if n == 54321 else 1} for n in range(1, 100_001)])
    page = page_of(tmp_path)
    assert len(page) < 30_000 and "Steps 100,000" in words(page)
    assert re.search(r'<polygon points="([^"]*)', page)[1].count(f",{charts.TOP}.0") == 1


def test_a_dead_run(run):
    (run / "metrics.csv").write_text("step,train/loss,val/loss\n1,2,3\n2,nan,nan\n\0\0\n3,inf,\n4,0.5,\n5,0.4,1")
    (run / "gallery.json").write_text('{"step": 4, "rows": [')
    (run / "config.yaml").write_text("model: [")
    (run / "skipped.jsonl").write_text('{"split": "train", "kind": "audio"}\n[]\n{"split": "train", "ki')
    page = page_of(run)
    for expected in [
        "config.yaml could not be read and is left out. gallery.json could not be read",
        "train/loss from step 2 (2 in all); val/loss from step 2 (1 in all).",
        "Steps 4 Last training loss 0.500 Last validation loss nan",
        "loss nan 3.000 1",
        "audio 1 in train",
    ]:
        assert expected in words(page)
    assert not re.search(r'="[^"]*\b(nan|inf)\b', page)


@pytest.mark.parametrize("kept", FILES)
def test_any_one_file_is_enough(run, kept):
    for name in FILES.keys() - {kept}:
        (run / name).unlink()
    assert set(re.findall(r'<section id="(\w+)"', page_of(run))) - {"scores"} == {FILES[kept]}
    (run / kept).write_text("")
    assert "No step has been logged yet" in page_of(run)
    assert {path.name for path in run.iterdir()} == {kept, "report.html", RECORD}


def test_user_errors(run):
    for folder in (run.parent, run / "absent", run / "data.json"):
        with pytest.raises(UserError, match="is not a run folder"):
            write_report(folder)
    before = page_of(run)
    (run / "data.json").write_text('{"train": {"histogram": [1, 2]}}')
    with pytest.raises(UserError, match="data.json, evaluations.jsonl or a gallery .* Delete it"):
        write_report(run)
    assert (run / "report.html").read_text(encoding="utf-8") == before
    (run / "data.json").unlink()
    (run / "report.html").unlink()
    (run / "report.html/mine").mkdir(parents=True)
    with pytest.raises(UserError, match="would replace .*report.html, which no run wrote"):
        write_report(run)


def test_users_text_stays_text(tmp_path):
    marked = set()

    def markup(text):
        marked.add(text)
        return f'"><blink onclick=x>{text}&amp;{{{{ 7 * 7 }}}}'

    run = write_run(tmp_path / markup("folder"), markup)
    page = page_of(run)
    assert not re.search(r"<blink|<script|https?:|url\(|href=|src=\"(?!data:)", page)
    for text in marked - {f"a.jsonl:{line}" for line in range(11, 26)}:
        assert markup(text) in words(page)
    rows = [{"question": "half a pair: \ud800", "pictures": [picture() | {"jpeg": markup("x"), "width": markup("x")}]}]
    (run / "gallery.json").write_text(json.dumps({"rows": rows}))
    assert "<blink" not in (page := page_of(run)) and "half a pair: ?" in page


def test_the_report_does_not_import_torch(run):
    code = "import sys, vl_lightning.report as r; r.write_report(sys.argv[1]); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, run], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.slow
def test_chromium_draws_a_box_on_its_place_in_the_picture(run):
    row = {"question": "</dd><script>document.body.remove()</script><h1>big", "pictures": [picture("#ff00ff")]}
    row |= {"expected_boxes": [{"values": [0.25, 0.5, 0.75, 0.9], "label": None, "picture": 0}], "loss": math.nan}
    (run / "gallery.json").write_text(json.dumps({"step": 1, "total": 1, "rows": [row]}))
    document = screenshot(write_report(run), run / "page.png", size=(1280, 3000))
    assert row["question"] in words(document) and document.count("<h1>") == 1
    pixels = np.asarray(Image.open(run / "page.png").convert("RGB")).astype(int)

    def extent(colour):
        ys, xs = np.nonzero(np.abs(pixels - colour).max(2) < 6)
        return np.array([[xs.min(), ys.min()], [xs.max(), ys.max()]])

    image, box = extent((255, 0, 255)), extent((0x10, 0xB9, 0x81))
    width, height = image[1] - image[0]
    assert width / height == pytest.approx(2, abs=0.03)
    np.testing.assert_allclose((box - image[0]) / (width, height), [[0.25, 0.5], [0.75, 0.9]], atol=0.015)

"""Predicted boxes go back into the tool, and what was corrected there trains."""

import json

import pytest
from commands import run_cli
from folders import Reader, write
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from short_runs import fit_arguments

from vl_lightning.data.layouts.reader import DETECT
from vl_lightning.export.annotations import annotations_for, asking_for_boxes
from vl_lightning.metrics.predictions import prediction_record
from vl_lightning.options import Source
from vl_lightning.pack import Generated
from vl_lightning.training import predictions


def boxes(*entries):
    return json.dumps([{"bbox_2d": box, "label": label} for label, box in entries])


KITE = ("kite", [250, 200, 500, 800])
BIRD = ("bird", [0, 0, 100, 500])
# Its images are scaled copies of those that were labelled.
TRUTH = {
    "info": {},
    "images": [{"id": number, "file_name": f"{number}.png", "width": 400, "height": 200} for number in (70, 31)],
    "categories": [{"id": 9, "name": "kite"}, {"id": 4, "name": "bird"}],
    "annotations": [
        {"id": 1, "image_id": 70, "category_id": 9, "bbox": [100, 40, 100, 120], "area": 12000, "iscrowd": 0},
        {"id": 2, "image_id": 31, "category_id": 4, "bbox": [0, 0, 40, 100], "area": 4000, "iscrowd": 0},
    ],
}


@pytest.fixture
def rows(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"set/70.png": None, "set/31.png": None, "set/coco.json": TRUTH})
    return Reader(models, tmp_path)


def exported(rows, tool, answers):
    """As if the model had given these answers to the rows that were last read."""
    path = rows.root / "predictions.jsonl"
    with path.open("w") as file:
        for number, (sample, answer) in enumerate(zip(rows.samples, answers, strict=True)):
            exchange = rows.data.encoder.to_answer(sample, True, None).exchange
            line = {"row": int(rows.dataset.input_rows[number]), "id": exchange.id}
            print(json.dumps(line | prediction_record(exchange, Generated(answer, False), {})), file=file)
    return annotations_for(tool, path, rows.dataset)


def average_precision(results):
    truth = COCO("set/coco.json")
    scoring = COCOeval(truth, truth.loadRes(results), "bbox")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    return scoring.stats[0]


def test_pycocotools_scores_the_results(rows):
    rows("set/coco.json", use="predict")
    spare = [("cloud", [1, 1, 9, 9]), ("kite", [5, 5])]
    results, summary = exported(rows, "coco", [boxes(("Kite", KITE[1]), *spare), boxes(BIRD)])
    assert [(item["image_id"], item["category_id"], item["bbox"]) for item in results] == [
        (70, 9, [100, 40, 100, 120]),
        (31, 4, [0, 0, 40, 100]),
    ]
    assert "1 box(es) of the unknown category 'cloud'" in summary and "1 point(s)" in summary
    assert average_precision(results) == pytest.approx(1)
    assert average_precision(exported(rows, "coco", [boxes(KITE), "[]"])[0]) == pytest.approx(0.5)


def test_a_file_goes_around_the_loop_through_label_studio(rows, tmp_path):
    write(tmp_path, {"new/a b.png": None, "new/c.png": None})
    source = asking_for_boxes(Source("new"), tmp_path / "cache")
    assert rows("new", use="predict", prompt=source.prompt) == [(1, DETECT)] * 2
    tasks, _ = exported(rows, "label_studio", [boxes(KITE, BIRD), "[]"])
    write(tmp_path, {"tasks.json": tasks})
    assert rows.answers("tasks.json") == ["not labelled"] * 2

    for task in tasks:
        task["annotations"] = [{"result": task["predictions"][0]["result"][:1]}]
    tasks[0]["annotations"][0]["result"][0] |= {"from_name": "box", "to_name": "photo"}
    write(tmp_path, {"export.json": tasks})
    assert (rows.answers("export.json"), rows.images) == ([boxes(KITE), "[]"], ["new/a b.png", "new/c.png"])

    rows("export.json", use="predict")
    again, _ = exported(rows, "label_studio", ["[]", boxes(BIRD)])
    [result] = again[1]["predictions"][0]["result"]
    assert (again[1]["data"], result["from_name"], result["to_name"]) == (tasks[1]["data"], "box", "photo")
    assert result["value"] == {"x": 0, "y": 0, "width": 10, "height": 50, "rotation": 0, "rectanglelabels": ["bird"]}


def always_a_kite():
    """Random weights write no boxes."""

    def record(exchange, generated, *others):
        assert exchange.question == DETECT
        return prediction_record(exchange, generated._replace(text=boxes(KITE), truncated=False), *others)

    predictions.prediction_record = record


@pytest.mark.slow
def test_the_command_writes_the_tools_file(rows, models, tmp_path):
    def predict(source, tool):
        settings = {"data.predict": source, "format": tool, "output": f"{tool}.jsonl"}
        settings |= {"model.generation.max_new_tokens": 1}
        result = run_cli(*fit_arguments(models(), "run", settings, "predict"), cwd=tmp_path, prepare=always_a_kite)
        assert result.code == 0, result.err
        assert "2 box(es) on 2 image(s)" in result.out + result.err
        return json.loads((tmp_path / f"{tool}.{tool}.json").read_text())

    results = predict("set/coco.json", "coco")
    assert [(item["image_id"], item["category_id"]) for item in results] == [(70, 9), (31, 9)]
    assert average_precision(results[:1]) == pytest.approx(0.5)
    tasks = predict("set/*.png", "label_studio")
    write(tmp_path, {"export.json": [task | {"annotations": task["predictions"]} for task in tasks]})
    assert (rows.answers("export.json"), rows.images) == ([boxes(KITE)] * 2, ["set/31.png", "set/70.png"])


def test_rows_keep_their_own_question(rows, tmp_path):
    write(tmp_path, {"set/asked.jsonl": {"id": 5, "image": "70.png", "question": "Where is the red kite?"}})
    assert asking_for_boxes(Source("set/asked.jsonl"), tmp_path / "cache").prompt is None
    rows("set/asked.jsonl", use="predict")
    [result], _ = exported(rows, "coco", [boxes(KITE)])
    assert (result["bbox"], result["image_id"], result["category_name"]) == ([50, 20, 50, 60], 5, "kite")
    assert result["file_name"] == str(tmp_path / "set/70.png")


def test_a_box_is_scored_by_its_own_confidence_or_else_by_its_rows(rows):
    rows("set/coco.json", use="predict")
    exported(rows, "coco", [boxes(KITE, BIRD), "[]"])
    path = rows.root / "predictions.jsonl"
    line = json.loads(path.read_text().splitlines()[0]) | {"confidence": 0.5}
    line["boxes"][0]["confidence"] = 0.9
    path.write_text(json.dumps(line) + "\n")
    assert [item["score"] for item in annotations_for("coco", path, rows.dataset)[0]] == [0.9, 0.5]
    [prediction] = annotations_for("label_studio", path, rows.dataset)[0][0]["predictions"]
    assert prediction["score"] == 0.5 and [item["score"] for item in prediction["result"]] == [0.9, 0.5]

import json
import random
from pathlib import Path

import pytest
from chats import write_rows
from commands import run_cli
from runs import history

CONFIG = Path(__file__).parents[2] / "configs/demo_grounding.yaml"


@pytest.mark.slow
def test_the_grounding_demo_learns_and_needs_the_query(tmp_path):
    result = run_cli("fit", "--config", CONFIG, cwd=tmp_path, timeout=900)
    assert (result.code, result.err) == (0, "")
    run = tmp_path / "runs/demo_grounding"
    assert history(run)[-1]["val/grounding/miou"] >= 0.7
    assert json.loads((run / "gallery.json").read_text())["rows"][0]["predicted_spans"]

    rows = [json.loads(line) for line in (run / "demo/clips/val.jsonl").read_text().splitlines()]
    queries = random.Random(0).sample([row["query"] for row in rows], len(rows))
    shuffled = [row | {"query": query} for row, query in zip(rows, queries, strict=True)]
    path = write_rows(run / "demo/clips/shuffled.jsonl", shuffled)
    assert run_cli("test", "--config", CONFIG, "--data.test", path, cwd=tmp_path).code == 0
    assert history(run)[-1]["test/grounding/miou"] < 0.55  # either event, by chance, gives 0.5

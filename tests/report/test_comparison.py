"""Several runs side by side, from files written here."""

import json
import re

from chats import write_rows

from vl_lightning.report.comparison import write_comparison
from vl_lightning.report.ranking import ranking


def run_in(folder, right, loss=1.0, objective="SFT", result_step=2, config=None, used=None):
    """The first `right` of 200 rows are right at step 2. Each two rows share an image."""
    (folder / "adapter").mkdir(parents=True)
    share = right / 200
    lines = ["step,val/loss,val/choice,val_low/choice,val_high/choice,val_unread/choice", "1,3,0.9,0.85,0.95,0"]
    lines.append(f"2,{loss},{share},{share - 0.1},{share + 0.1},0.04")
    (folder / "metrics.csv").write_text("\n".join([*lines, ""]))
    rows = [{"row": n, "id": n, "media_group": n // 2, "scores": {"choice": float(n < right)}} for n in range(200)]
    write_rows(folder / "val_predictions.jsonl", rows)
    settings = {"objective": {"class_path": f"vl_lightning.objectives.{objective}", "init_args": {}}}
    description = {"step": result_step, "settings": settings, "preprocessing": used or {}}
    (folder / "adapter/vl_lightning.json").write_text(json.dumps(description))
    config = config or {}
    config["model"] = {"name_or_path": "base"} | config.get("model", {})
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder


def sections(runs, tmp_path):
    page = write_comparison(runs, tmp_path / "comparison.html").read_text()
    return dict(re.findall(r'(?s)<section id="([\w-]+)">(.*?)</section>', page))


def test_runs_are_ranked_and_held_against_the_noise(tmp_path):
    runs = [run_in(tmp_path / name, right) for name, right in {"near": 118, "far": 104, "top": 120}.items()]
    _, first, second, third = [line for line in ranking(runs).splitlines() if line.strip(" -─")]
    assert re.search(r"1\. top +2 +0.6000 +0.5000 to 0.7000 +4.0%", first)
    assert "2. near" in second and "within the noise" in second
    assert "3. far" in third and "more than the noise" in third  # though the two intervals overlap
    scores = sections(runs, tmp_path)["scores"]
    assert scores.count("within the noise") == scores.count("more than the noise") == 1 and "4.0% unread" in scores


def test_a_run_whose_result_is_an_earlier_step_is_ranked_by_that(tmp_path):
    runs = [run_in(tmp_path / "last", 170), run_in(tmp_path / "early", 20, result_step=1)]
    assert re.search(r"(?s)1\. early +1 +0.9000.*2\. last.*within the noise", ranking(runs))


def test_losses_of_different_objectives_are_not_compared(tmp_path):
    page = sections([run_in(tmp_path / "a", 100), run_in(tmp_path / "b", 100, 0.5, "DPO")], tmp_path)
    assert "better" not in page["scores"]
    for section in (page["scores"], page["curves"]):
        assert "val/loss (SFT)" in section and "val/loss (DPO)" in section and "val/choice (" not in section


def test_only_settings_that_were_in_effect_are_listed(tmp_path):
    def config(patience, pixels, rate):
        model = {"scheduler": {"name": "cosine", "patience": patience}, "optimizer": {"lr": rate}}
        return {"model": model, "data": {"max_pixels": pixels}}

    asked = run_in(tmp_path / "a", 100, config=config(2, 4096, 0.1), used={"max_pixels": 4096})
    inherited = run_in(tmp_path / "b", 100, config=config(5, None, 0.2), used={"max_pixels": 4096})
    assert re.findall("<code>(.*?)</code>", sections([asked, inherited], tmp_path)["settings"]) == [
        "model.optimizer.lr"
    ]

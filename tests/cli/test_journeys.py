"""Three jobs from start to end, in a folder whose name has spaces and accents."""

import json
import signal

import pytest
import torch
import yaml
from chats import chat, stock_inputs, stock_model, write_rows
from commands import Command, run_cli
from media_files import noise, write_image, write_video
from runs import history
from transformers import AutoProcessor


def receipts(folder, number):
    write_image(folder / f"reçu {number}.png", 64, 96, number)
    return {"image": f"reçu {number}.png", "question": "As JSON", "answer": {"total": number}}


def boxes(folder, number):
    write_image(folder / f"{number}.jpg", 200, 100, number)
    objects = {"ref": ["cat"], "bbox": [[20 * number, 10, 100 + 20 * number, 90]]}
    return chat("<image>Find <ref-object>", "<bbox>", images=[f"{number}.jpg"], objects=objects)


def videos(folder, number):
    write_video(folder / f"{number}.mp4", [noise(32, 32, 10 * number + frame) for frame in range(8)], 4)
    turns = [{"from": "human", "value": "<video>\nWhich?"}, {"from": "gpt", "value": f"clip {number}"}]
    return {"video": f"{number}.mp4", "conversations": turns}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "metric"), [(receipts, "valid_json"), (boxes, "box_accuracy"), (videos, "exact_match")]
)
def test_check_fit_interrupt_resume_test_predict_export(make, metric, models, mixed, tmp_path):
    folder = tmp_path / "mes données été"
    folder.mkdir()
    path = write_rows(folder / "rows.jsonl", [make(folder, number) for number in range(3)])
    settings = {
        "model": {"name_or_path": str(models()), "train": ["merger", "embeddings"], "metrics": [metric]},
        "data": {"train": path, "test": path, "predict": path},
        "trainer": {"default_root_dir": "mon essai é", "max_steps": 100},
    }
    settings["model"] |= {"optimizer": {"lr": 5e-3}, "generation": {"max_new_tokens": 24}}
    (folder / "job.yaml").write_text(yaml.safe_dump(settings))
    run = folder / "mon essai é"

    def succeeds(*arguments):
        result = run_cli(*arguments, cwd=folder)
        assert (result.code, result.err) == (0, "")
        return result.out

    assert "No problems." in succeeds("check", "--config", "job.yaml", "--deep")
    with Command("fit", "--config", "job.yaml", cwd=folder) as command:
        command.until("step 1/100")
        command.signal(signal.SIGINT)
        assert command.wait(300).code == 130
    assert "Resuming from" in succeeds("fit", "--config", "job.yaml")
    assert [line["step"] for line in history(run)] == list(range(1, 101))

    succeeds("test", "--config", "job.yaml")
    assert history(run)[-1][f"test/{metric}"] == 1
    succeeds("predict", "--config", "job.yaml")
    lines = [json.loads(line) for line in (run / "predictions.jsonl").read_text().splitlines()]
    assert [[line["prediction"]] for line in lines] == [line["references"] for line in lines]

    succeeds("export", "mon essai é", "à servir", "--merge")
    inputs, _ = stock_inputs(AutoProcessor.from_pretrained(folder / "à servir"), mixed[1][0])
    merged, adapted = stock_model(folder / "à servir"), stock_model(models(), run / "adapter")
    torch.testing.assert_close(merged(**inputs).logits, adapted(**inputs).logits, atol=1e-3, rtol=1e-3)

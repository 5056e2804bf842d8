"""A run of the last release kept GRPO's stop texts out of its generation settings."""

import json

import pytest
from chats import chat, write_rows
from runs import fit

from vl_lightning import GRPO, Checkpointer, load
from vl_lightning.options import Generation

ANY_BYTE = [*map(chr, range(128)), "\ufffd"]


@pytest.mark.slow
def test_it_answers_as_it_was_validated_and_resumes_with_no_change(models, tmp_path, monkeypatch, capsys):
    def train(**options):
        model = {"objective": GRPO(["number"], generations=2, max_new_tokens=4, stop=ANY_BYTE)}
        saver = Checkpointer({"monitor": "val/reward"})
        fit(models(), rows, tmp_path, model, {"val": rows}, callbacks=[saver], **options)

    rows = write_rows(tmp_path / "rows.jsonl", [chat("A?", "1")])
    with monkeypatch.context() as patch:
        patch.setattr(Generation, "or_stop", lambda options, texts: options)
        train()
    path = tmp_path / "adapter/vl_lightning.json"
    description = json.loads(path.read_text())
    assert description["settings"]["generation"]["stop"] == []
    del description["calibration"]
    path.write_text(json.dumps(description))
    assert load(tmp_path / "adapter").ask("A?") == ""

    train(max_steps=2, ckpt_path=tmp_path / "checkpoints/step-000001")
    assert "starts anew" not in capsys.readouterr().out
    states = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("checkpoints/*/state.json"))]
    assert states[0]["settings"]["model"] == states[1]["settings"]["model"]

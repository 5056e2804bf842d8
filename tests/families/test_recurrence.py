"""Qwen3.5's linear attention goes on from the state of a shared prefix."""

import pytest
from chats import chat, write_rows
from runs import assert_second_step_is_stock, fit, pack_of

from vl_lightning import LoRA
from vl_lightning.families.qwen import recurrence


@pytest.mark.slow
def test_a_deep_tree_of_prefixes_gives_the_stock_step(models, mixed, tmp_path):
    image, story = mixed[1][4]["images"][:1], "A stretch that is long enough to share. "
    openings = ["", story, story + "a", story * 2, story * 2 + "b" * 70, story * 3]
    rows = [chat(f"<image>{opening}{word}?", word * 3, images=image) for opening in openings for word in "xy"]
    rows += [rows[0], chat("<image>x?", "xxx", "More?", "No.", images=image), chat("Alone", "Yes")]
    path, data = write_rows(tmp_path / "rows.jsonl", rows), {"global_batch_size": len(rows)}
    module = assert_second_step_is_stock(models("qwen3_5"), path, rows, tmp_path, {"lora": LoRA(r=4)}, data)
    pieces, _ = recurrence._pieces(pack_of(module).visibility)
    assert max(piece.depth for piece in pieces) >= 3


def test_the_rule_is_called_a_few_times_for_a_pack_of_many_rows(models, mixed, tmp_path, monkeypatch):
    images = [mixed[1][0]["images"][0], *mixed[1][4]["images"]]
    rows = [chat(f"<image>Tell me about {word}", word, images=[image]) for image in images for word in "abcdefgh"]
    module = fit(models("qwen3_5"), write_rows(tmp_path / "rows.jsonl", rows), tmp_path)
    rule, tokens, pack = recurrence.torch_chunk_gated_delta_rule, [], pack_of(module)

    def counted(query, *others, **options):
        tokens.append(query.shape[0] * query.shape[1])
        return rule(query, *others, **options)

    monkeypatch.setattr(recurrence, "torch_chunk_gated_delta_rule", counted)
    module.network(pack=pack)
    layers = module.model.config.text_config.layer_types.count("linear_attention")
    assert layers <= len(tokens) <= 3 * layers
    assert sum(tokens) < 0.7 * layers * len(pack.visibility.visible)

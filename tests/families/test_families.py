"""One suite for every family."""

import json
import re

import pytest
import torch
from chats import chat, stock_inputs, stock_model, write_rows
from runs import assert_second_step_is_stock, distance, fit, history, pack_of, trainer, weights
from transformers import AutoProcessor

from vl_lightning import LoRA, UserError, VLDataModule, VLModule
from vl_lightning.families.registry import FAMILIES

every_family = pytest.mark.parametrize(
    "family",
    [name if name in ("qwen3_vl", "smolvlm") else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES],
)
HYBRID = re.compile("qwen3_5|qwen4")
MOE = [pytest.param(name, marks=pytest.mark.slow) for name, family in FAMILIES.items() if family.moe]


@every_family
def test_loss_gradients_and_adapter_equal_stock(family, models, mixed_for, tmp_path):
    base, (path, rows) = models(family), mixed_for(family)
    model = {
        "lora": LoRA(r=4, alpha=4, parts=["language", "vision"]),
        "train": ["merger"],
        "activation_checkpointing": True,
    }
    module = assert_second_step_is_stock(base, path, rows, tmp_path, model)

    inputs, _ = stock_inputs(AutoProcessor.from_pretrained(tmp_path / "two/adapter"), rows[3])
    loaded = stock_model(base, tmp_path / "two/adapter")
    torch.testing.assert_close(module.eval()(**inputs).logits, loaded(**inputs).logits, atol=1e-4, rtol=1e-4)

    before, after = weights(tmp_path / "one/adapter"), weights(tmp_path / "two/adapter")
    assert not [name for name in after if before[name].equal(after[name]) and "in_proj_a.lora_A" not in name]
    adapted = {
        name.partition(".lora_")[0].rpartition(".")[2] for name in after if re.search("(language|text)_model", name)
    }
    expected = {"q_proj", "k_proj", "v_proj", "o_proj"}
    expected |= set() if family == "qwen3_vl_moe" else {"gate_proj", "up_proj", "down_proj"}
    expected |= {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"} if HYBRID.match(family) else set()
    expected |= {"key_proj", "value_proj"} if family in ("qwen4_moe", "qwen4_exp") else set()
    assert adapted == expected
    assert all(bool(re.search("merger|connector", name)) == (".lora_" not in name) for name in after)


@every_family
def test_a_changed_row_leaves_its_neighbours_alone(family, models, mixed_for, tmp_path):
    rows = [*mixed_for(family)[1][:4], chat("Two and six?", "Eight, I guess.")]
    module = fit(models(family), write_rows(tmp_path / "rows.jsonl", rows), tmp_path)

    def losses(numbers):
        pack = pack_of(module, numbers)
        assert len(pack.visibility.segments) == 4
        with torch.no_grad():
            losses = torch.zeros(4).index_add(0, pack.label_rows, -module.network(pack=pack).log_probs)
        return dict(zip([row.number for row in pack.rows], losses, strict=True))

    first, second = losses([0, 1, 2, 3]), losses([0, 4, 2, 3])
    assert abs(first[1] - second[4]) > 0.1
    assert all(abs(first[number] - second[number]) < 1e-5 * first[number] for number in (0, 2, 3))


@every_family
def test_batched_greedy_answers_equal_stock_generate(family, models, mixed_for, tmp_path):
    base, (path, rows) = models(family), mixed_for(family)
    module = VLModule(base, generation={"max_new_tokens": 6})
    trainer(tmp_path).predict(module, VLDataModule(predict=path, num_workers=0))
    answers = [json.loads(line)["prediction"] for line in (tmp_path / "predictions.jsonl").read_text().split("\n")[:-1]]

    processor, stock = AutoProcessor.from_pretrained(base), stock_model(base)
    is_qwen = family.startswith("qwen")
    ends = processor.tokenizer.convert_tokens_to_ids(
        ["<|im_end|>", "<|endoftext|>"] if is_qwen else ["<end_of_utterance>"]
    )
    for row, answer in zip(rows, answers, strict=True):
        inputs, _ = stock_inputs(processor, row, prompt_only=True)
        ids = stock.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=ends)[
            0, inputs["input_ids"].shape[1] :
        ]
        text = processor.tokenizer.decode(ids).rpartition("</think>")[2]
        structure = r"<\|(im_|endoftext|vision_|image_pad|video_pad)\w*\|>" if is_qwen else r"<[\w|-]{5,}>"
        assert answer == re.sub(structure, "", text).removeprefix("" if is_qwen else " ")
    assert len(set(answers)) > 2


@pytest.mark.parametrize("family", MOE)
def test_expert_lora_equals_stock(family, models, mixed, tmp_path):
    assert_second_step_is_stock(models(family), *mixed, tmp_path, {"lora": LoRA(r=2, alpha=2, experts=True)})
    assert any(".experts." in name and value.any() for name, value in weights(tmp_path / "two/adapter").items())


@pytest.mark.parametrize("family", MOE)
def test_router_loss_is_the_mean_of_each_rows_stock_loss(family, models, mixed, tmp_path):
    base, (path, rows) = models(family), mixed
    fit(base, path, tmp_path / "on", {"router_loss_weight": 1.0})
    fit(base, path, tmp_path / "split", {"router_loss_weight": 1.0}, accumulate_grad_batches=3)
    fit(base, path, tmp_path / "off")

    stock, processor = stock_model(base), AutoProcessor.from_pretrained(base)
    losses = [stock(**stock_inputs(processor, row)[0], output_router_logits=True).aux_loss.item() for row in rows]
    assert history(tmp_path / "on")[0]["train/router_loss"] == pytest.approx(sum(losses) / len(rows), rel=1e-5)
    on, split, off = (weights(tmp_path / name / "adapter") for name in ("on", "split", "off"))
    assert distance(split, on) < 1e-4 < 1e-2 < distance(off, on)


def test_another_architecture_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llava"}')
    with pytest.raises(UserError, match="is a 'llava' model. vl_lightning trains these types: qwen2_vl"):
        fit(tmp_path, "synthetic", tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "note"), [("qwen3_5", "flash-linear-attention"), ("qwen4", "cannot share prefixes")]
)
def test_a_slower_path_is_named_once(family, note, models, mixed, tmp_path, capsys):
    fit(models(family), mixed[0], tmp_path, max_steps=2)
    assert capsys.readouterr().out.count(note) == 1

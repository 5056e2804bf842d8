"""The estimate of memory, against the tensors that backward really keeps."""

import json
import re

import pytest
import torch
from chats import chat, write_rows
from commands import run_cli
from media_files import write_image
from runs import fit, pack_of

from vl_lightning import LoRA
from vl_lightning.families.qwen.small import SHAPE_2B, make_model
from vl_lightning.model import memory

# The proportions of the published models, at a width of 128.
HYBRID = {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 48}
BOTH = ["language", "vision"]


@pytest.mark.parametrize("precision", ["32-true", pytest.param("bf16-mixed", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen3_vl", LoRA(r=2, parts=BOTH)),
        ("qwen3_vl", LoRA(r=2, dropout=0.1, parts=BOTH)),
        ("qwen3_vl", LoRA(r=2, dora=True, parts=BOTH)),
        pytest.param("qwen2_5_vl", LoRA(r=2, dora=True, dropout=0.1, parts=BOTH), marks=pytest.mark.slow),
        pytest.param("qwen3_vl", None, marks=pytest.mark.slow),
        ("qwen3_5", LoRA(r=2)),
        pytest.param("qwen3_5_moe", LoRA(r=2, dropout=0.1), marks=pytest.mark.slow),
        pytest.param("qwen3_vl_moe", LoRA(r=2), marks=pytest.mark.slow),
        ("qwen3_vl_moe", LoRA(r=2, experts=True)),
    ],
    ids=lambda value: (
        value
        if isinstance(value, str)
        else re.sub(r"\W+", "-", str(value and (value.dropout, value.dora, value.experts)))
    ),
)
def test_a_blocks_estimate_is_never_low_and_at_most_half_too_high(family, lora, precision, tmp_path):
    text = {"intermediate_size": 384} if family != "qwen3_5_moe" else {}
    text |= (HYBRID if "qwen3_5" in family else {}) | (EXPERTS if "moe" in family else {})
    if family == "qwen3_vl_moe":
        text["num_local_experts"] = text.pop("num_experts")
    base = make_model(tmp_path / "base", family, width=128, layers=4)
    image = str(write_image(tmp_path / "image.png", 256, 256))
    rows = write_rows(tmp_path / "rows.jsonl", [chat("<image>" + "word " * 28, "Yes.", images=[image])])
    model = {"lora": lora, "random_weights": True, "activation_checkpointing": False}
    model["config_overrides"] = {"text_config": text, "vision_config": {"intermediate_size": 512}}
    module = fit(base, rows, tmp_path, model, precision=precision, limit_train_batches=0)
    module.data.feature_caches, backbone = {}, module.network.backbone
    dtype = torch.float32 if precision == "32-true" else torch.bfloat16
    pack, kept, running = pack_of(module), {}, [None]
    for block in backbone.blocks:
        block.register_forward_pre_hook(lambda block, _: running.append(block))
        block.register_forward_hook(lambda *_: running.append(None))

    def note(tensor):
        kept.setdefault(tensor.untyped_storage().data_ptr(), (running[-1], tensor))
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32), hooks:
        module.network.train()(pack=pack)
    for parameter in module.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    lengths = dict.fromkeys(backbone.language.layers[1:3], len(pack.input_ids))
    if not module.network.tower.is_frozen:
        lengths[backbone.tower_blocks[1]] = len(pack.pixels)
    counted = [sum(it.untyped_storage().nbytes() for owner, it in kept.values() if owner is block) for block in lengths]
    estimates = [memory.kept_bytes(backbone, block, length, dtype.itemsize) for block, length in lengths.items()]
    ratios = [round(estimate / count, 2) for estimate, count in zip(estimates, counted, strict=True)]
    assert all(1 <= ratio <= 1.5 for ratio in ratios), ratios


@pytest.mark.slow
def test_check_says_whether_a_run_fits_and_its_remedies_work(tmp_path):
    base = make_model(tmp_path / "base")

    def check(gigabytes, *flags):
        shape = [
            "--model.name_or_path",
            base,
            "--model.config_overrides",
            json.dumps(SHAPE_2B),
            "--model.random_weights=true",
        ]
        data = ["--data.train=synthetic", "--data.synthetic.count=32", "--data.synthetic.length=512"]
        return run_cli("check", *shape, *data, "--device_memory_gb", gigabytes, *flags)

    roomy = check(80)
    assert (
        roomy.code == 0 and re.search(r"weights +4\.3 GB", roomy.out) and "with 0 of 28 blocks recomputed" in roomy.out
    )
    assert "Set model.activation_checkpointing to auto" in check(12, "--model.activation_checkpointing=false").out
    tight = check(8)
    limit = re.search(r"does not fit in 8 GB. Lower data.max_pack_tokens to (\d+)", tight.out)[1]
    assert tight.code == 1 and check(8, "--data.max_pack_tokens", limit).code == 0
    assert "deepspeed_stage_3 or fsdp on more devices" in check(24, "--model.lora=null").out
    assert check(24, "--model.lora=null", "--trainer.strategy=fsdp", "--trainer.devices=8").code == 0

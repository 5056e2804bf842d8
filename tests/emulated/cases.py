"""Runs on the pretend GPU, in the process that test_emulated.py starts."""

import math
import shutil

import pretend_gpu
import pytest
import torch
from chats import write_rows
from post_training import pairs_of
from runs import distance, fit, history, pack_of, weights
from safetensors.torch import load_file, save_file
from teachers import large_model, tuned

from vl_lightning import DPO, GRPO, Checkpointer, Distill, LoRA, UserError, load
from vl_lightning.families.registry import FAMILIES
from vl_lightning.model.sampling import Request
from vl_lightning.options import Generation
from vl_lightning.pack import moved
from vl_lightning.selftest.bench import Bench
from vl_lightning.selftest.checks import checks
from vl_lightning.tuning.loading import import_bitsandbytes_offline

import_bitsandbytes_offline()
import peft.tuners.lora.bnb  # noqa: E402, F401 (on the pretend GPU it would look for CUDA's libraries)

ON_GPU = {"accelerator": "cuda", "precision": "bf16-mixed", "inference_mode": False}
BOTH_TOWERS = {"lora": LoRA(r=4, parts=["language", "vision"]), "train": ["merger"]}


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_fit_validates_generates_and_resumes(family, precision, models, mixed_for, tmp_path):
    base, path = models(family), write_rows(tmp_path / "rows.jsonl", mixed_for(family)[1][:4:3])
    model = {"lora": LoRA(r=2), "metrics": ["cer"], "generation": {"max_new_tokens": 2}, "optimizer": {"lr": 0.01}}
    options = ON_GPU | {"precision": precision, "gradient_clip_val": 1.0, "max_steps": 2, "val_check_interval": 2}
    with pretend_gpu.pretend_gpu():
        for name, start in [("whole", None), ("resumed", tmp_path / "whole/checkpoints/step-000001")]:
            saving = [Checkpointer({"every_n_steps": 1})]
            fit(base, path, tmp_path / name, model, {"val": path}, start, callbacks=saving, **options)
    whole, resumed = (history(tmp_path / name)[-1] for name in ("whole", "resumed"))
    assert all(math.isfinite(whole[name]) and whole[name] == resumed[name] for name in ("val/loss", "val/cer"))
    assert distance(weights(tmp_path / "resumed/adapter"), weights(tmp_path / "whole/adapter")) == 0


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "qwen3_5", "smolvlm"])
def test_gradients_and_samples_are_near_those_of_fp32(family, precision, tmp_path):
    bench = Bench(tmp_path, torch.device("cpu"))
    for reference in ("32-true", precision):
        bench.stock_gradient(family, reference)
    bench.device, before = torch.device("cuda", 0), pretend_gpu.kernels["_varlen_attn_backward"]
    with pretend_gpu.pretend_gpu():
        for check in checks(bench, [family], [precision]):
            if check.name.startswith(("attention", "shared", "sampling")):
                error, allowed = check.measure()
                assert error <= allowed, check.name
    assert pretend_gpu.kernels["_varlen_attn_backward"] > before + 1


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "smolvlm"])
def test_a_dense_pass_never_waits_and_sampling_seldom_does(family, models, mixed, tmp_path):
    base = models(family)
    with pretend_gpu.pretend_gpu():
        module = fit(base, mixed[0], tmp_path, BOTH_TOWERS, limit_train_batches=0, **ON_GPU).cuda()
        module.data.feature_caches = {}
        pack = moved(pack_of(module, [0, 2, 3]), module.device)
        pretend_gpu.waits.clear()
        with torch.autocast("cuda", torch.bfloat16):
            loss = module.network(pack=pack).log_probs.sum()
        loss.backward()
        assert not pretend_gpu.waits

        vocabulary = module.data.encoder.vocabulary
        request = Request(vocabulary, Generation(17, 1.0, 0.9, 50, 1.1), [[1, 2, 3]], copies=2)
        module.network.speedups.errors["graph"] = None  # trying one waits, once for each shape
        with torch.autocast("cuda", torch.bfloat16):
            module.network.eval().sample([pack], None, request, keep=False)
        assert sum(pretend_gpu.waits.values()) == 3 + 2, pretend_gpu.waits  # for the prompts, and after each 8 tokens


@pytest.mark.parametrize(("precision", "is_second"), [("bf16-mixed", True), ("16-mixed", False)])
def test_a_teacher_gives_the_loss_that_it_gives_on_the_host(precision, is_second, models, mixed, tmp_path):
    rows = mixed[1][2:4]
    teacher = tuned(large_model(tmp_path) if is_second else models(), rows, tmp_path / "teacher", **BOTH_TOWERS)
    model = {"objective": Distill(teacher, 0.5, sft_weight=0.1, teacher_min_pixels=16384)}
    fit(models(), rows, tmp_path / "host", model)
    with pretend_gpu.pretend_gpu():
        fit(models(), rows, tmp_path / "gpu", model, **ON_GPU | {"precision": precision})
    host, gpu = (history(tmp_path / name)[0]["train/distill_loss"] for name in ("host", "gpu"))
    assert gpu == pytest.approx(host, rel=0.05)


def test_a_live_module_answers_on_the_device_that_it_trained_on(models, mixed, tmp_path):
    base = models()
    with pretend_gpu.pretend_gpu():
        module = fit(base, mixed[0], tmp_path, **ON_GPU)
        assistant = load(module)
        for _ in range(2):
            assert module.device.type == "cpu"
            before = pretend_gpu.kernels["mm"]
            assistant.ask("Why?", max_new_tokens=2)
            assert pretend_gpu.kernels["mm"] > before
            module.cpu()  # as after a later stage


def test_expert_lora_never_waits_and_takes_the_matmul_of_frozen_experts(models, mixed, tmp_path):
    base = models("qwen3_vl_moe")
    with pretend_gpu.pretend_gpu(capability=(9, 0)):
        module = fit(base, mixed[0], tmp_path, {"lora": LoRA(r=2, experts=True)}, **ON_GPU).cuda()
        block = module.network.backbone.language.layers[0].mlp
        hidden = torch.randn(1, 2, block.gate.weight.shape[1], device="cuda", dtype=torch.bfloat16)
        pretend_gpu.waits.clear()
        pretend_gpu.kernels.clear()
        with torch.autocast("cuda", torch.bfloat16):
            with torch.no_grad():
                sampled = block(hidden)
            assert not pretend_gpu.kernels["_grouped_mm"]
            trained = block(hidden)
            assert pretend_gpu.kernels["_grouped_mm"] == 6
        trained.sum().backward()
        assert not pretend_gpu.waits
        assert (sampled - trained).float().norm() < 0.02 * trained.float().norm()


def checksum(completion_ids, **columns):
    """A group is flat only if its samples are the same."""
    return [sum(ids) / 1000 for ids in completion_ids]


@pytest.mark.parametrize(
    "objective", [DPO(sft_weight=0.1), GRPO([checksum], 2, 3, beta=0.1, updates=2)], ids=["dpo", "grpo"]
)
def test_post_training_gives_every_weight_a_gradient(objective, models, mixed, tmp_path):
    base, path = models(), write_rows(tmp_path / "rows.jsonl", pairs_of(mixed[1][:4]))
    model = {"objective": objective, "generation": {"max_new_tokens": 2}, "optimizer": {"name": "sgd", "lr": 0.01}}
    with pretend_gpu.pretend_gpu():
        fit(base, path, tmp_path, model, {"val": path}, max_steps=2, **ON_GPU)
    assert all(value.any() for value in weights(tmp_path / "adapter").values())


def test_random_weights_and_loras_start_are_those_of_the_cpu(models, mixed, tmp_path):
    base, model = models(), {"random_weights": True, "optimizer": {"name": "sgd", "lr": 0.0}}
    on_cpu = fit(base, mixed[0], tmp_path / "cpu", model)
    with pretend_gpu.pretend_gpu():
        fit(base, mixed[0], tmp_path / "gpu", model, **ON_GPU | {"precision": "32-true"})
        loaded = load(tmp_path / "gpu/adapter", dtype=torch.float32).model.lm_head.weight.cpu()
    assert loaded.equal(on_cpu.model.lm_head.weight)
    assert distance(weights(tmp_path / "gpu/adapter"), weights(tmp_path / "cpu/adapter")) == 0
    assert history(tmp_path / "gpu")[0]["train/loss"] == pytest.approx(
        history(tmp_path / "cpu")[0]["train/loss"], rel=1e-5
    )


def test_fp32_on_a_gpu_is_remarked_on_and_clipping_keeps_adam_fused(models, mixed, tmp_path, capsys):
    base, path = models(), write_rows(tmp_path / "rows.jsonl", mixed[1][1:2])
    with pretend_gpu.pretend_gpu():
        fit(base, path, tmp_path / "fp32", **ON_GPU | {"precision": "32-true"})
        assert "fp32 is slow on a GPU" in capsys.readouterr().out
        before = pretend_gpu.kernels["_fused_adamw_"]
        fit(base, path, tmp_path / "bf16", {"optimizer": {}}, gradient_clip_val=1.0, **ON_GPU)
    assert pretend_gpu.kernels["_fused_adamw_"] > before and "fp32 is slow" not in capsys.readouterr().out


def test_on_a_t4_a_tower_that_overflows_fp16_trains_and_no_advice_is_bf16(models, mixed, tmp_path):
    def scaled(name, part, factor):
        folder = shutil.copytree(models("qwen2_5_vl"), tmp_path / name)
        tensors = load_file(folder / "model.safetensors")
        save_file(
            {key: value * factor if part in key else value for key, value in tensors.items()},
            folder / "model.safetensors",
        )
        return folder

    loud_tower, loud_text = scaled("tower", "blocks.1.mlp", 300), scaled("text", "layers.1.mlp", 300)
    path, options = write_rows(tmp_path / "rows.jsonl", mixed[1][:1]), ON_GPU | {"precision": "16-mixed"}
    with pretend_gpu.pretend_gpu(capability=(7, 5)):
        fit(loud_tower, path, tmp_path / "run", **options)
        with pytest.raises(UserError, match="not finite.*trainer.precision 32-true"):
            fit(loud_text, path, tmp_path / "other", **options)
    fit(loud_tower, path, tmp_path / "exact")
    assert history(tmp_path / "run")[0]["train/loss"] == pytest.approx(
        history(tmp_path / "exact")[0]["train/loss"], rel=0.01
    )

"""The kernels of compiled blocks, forward and backward, build for an H100."""

import pytest
import torch
from chats import chat, write_rows
from runs import fit, trainer

from vl_lightning import LoRA, VLDataModule, VLModule
from vl_lightning.model import fusion, token_step

pytestmark = [pytest.mark.release, pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")]


@pytest.mark.parametrize(
    ("family", "lora", "kinds"),
    [("qwen3_vl", LoRA(parts=["language", "vision"]), 2), ("qwen3_5", LoRA(dropout=0.1), 3)],
    ids=["qwen3_vl and its tower", "qwen3_5 with dropout"],
)
def test_compiled_blocks_build_for_sm_90(family, lora, kinds, models, mixed, tmp_path, request):
    from hopper import building_for_hopper

    fusion.compiled.cache_clear()
    request.addfinalizer(fusion.compiled.cache_clear)
    path = write_rows(tmp_path / "rows.jsonl", mixed[1][:1])
    with building_for_hopper() as kernels:
        module = fit(models(family), path, tmp_path, {"lora": lora, "compile": True}, precision="bf16-mixed")
    verdicts = module.network.blocks.fusion.verdicts
    assert len(verdicts) == kinds and None not in verdicts.values()
    print(f"{len({kernel.name for kernel in kernels})} kernels, in {len(kernels)} configurations")
    assert len(kernels) > 20
    assert all(
        ".target sm_90" in kernel.asm["ptx"] and kernel.asm["cubin"].startswith(b"\x7fELF") for kernel in kernels
    )


def test_the_compiled_sampling_step_builds_for_sm_90(models, tmp_path, request):
    from hopper import building_for_hopper

    token_step._compiled.cache_clear()
    request.addfinalizer(token_step._compiled.cache_clear)
    module = VLModule(models(), compile=True, generation={"max_new_tokens": 3})
    with building_for_hopper() as kernels:
        trainer(tmp_path, precision="bf16-mixed").predict(
            module, VLDataModule(predict=[chat("Hi", "x")], num_workers=0)
        )
    assert module.network.speedups.errors["compiled"] is not None
    assert len(kernels) > 5 and all(kernel.asm["cubin"].startswith(b"\x7fELF") for kernel in kernels)

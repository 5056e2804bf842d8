"""Peak memory of a merge on a random bf16 model of Qwen3-VL-2B's shape. Linux; needs 13 GB of temporary disk."""

import multiprocessing
import re
import shutil
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText

from vl_lightning.export.merge import merge_into
from vl_lightning.tuning.adapter import PEFT_PREFIX, Description, write_adapter
from vl_lightning.tuning.spec import ModelSpec

TEXT = {
    "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "vocab_size": 151936,
    "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True,
}  # fmt: skip
VISION = {
    "hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "num_heads": 16,
    "out_hidden_size": 2048, "deepstack_visual_indexes": [5, 11, 17],
}  # fmt: skip
MIB = 1 << 20


def build(root: Path) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_vl", text_config=TEXT, vision_config=VISION, tie_word_embeddings=True)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = 0.02 * torch.randn(4096)  # repeated, since drawing two billion numbers takes longer than the merge
    for parameter in model.parameters():
        parameter.data.copy_(noise[torch.arange(parameter.shape[-1]) % len(noise)])
    model.save_pretrained(root / "base", max_shard_size="1GB")
    print(f"{model.num_parameters() / 1e9:.2f} B parameters")

    tensors = {PEFT_PREFIX + name: tensor for name, tensor in model.state_dict().items()}
    tensors[PEFT_PREFIX + "lm_head.weight"] = model.lm_head.weight.detach().clone()
    (root / "full").mkdir()
    write_adapter(root / "full", tensors, None, Description())
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=r".*language_model.*_proj", init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(root / "lora")


def resident(field: str) -> float:
    """MiB, mapped file pages included."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(root: Path, kind: str) -> None:
    spec, out = ModelSpec(str(root / kind), base=str(root / "base")), root / "out"
    out.mkdir()
    before, start = resident("VmRSS"), time.perf_counter()
    merge_into(spec, out)
    peak, seconds = resident("VmHWM"), time.perf_counter() - start
    sizes = [path.stat().st_size / MIB for path in spec.weight_files()]
    print(
        f"{kind}: peak {peak:.0f} MiB, {peak - before:.0f} MiB above the imports, {seconds:.0f} s; "
        f"the largest of {len(sizes)} shards is {max(sizes):.0f} MiB, all are {sum(sizes):.0f} MiB"
    )
    shutil.rmtree(out)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for target, arguments in [(build, (root,)), (measure, (root, "lora")), (measure, (root, "full"))]:
            process = multiprocessing.get_context("spawn").Process(target=target, args=arguments)  # a peak of its own
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(1)


if __name__ == "__main__":
    main()

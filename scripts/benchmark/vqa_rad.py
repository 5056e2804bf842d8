"""Times the recipe vqa_rad beside TRL, on all questions about the first images of VQA-RAD's training file."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE = 512
RANK = 16
ALPHA = 32
RATE = 5e-4
BATCH = 16


def train_with_trl(epochs: int) -> None:
    from datasets import Dataset
    from peer import TransformersMeter
    from peft import LoraConfig
    from transformers import AutoProcessor
    from trl import SFTConfig, SFTTrainer
    from trl.trainer import utils

    utils._use_triton = lambda device: True  # or it computes the logits of unlabelled positions
    processor = AutoProcessor.from_pretrained(MODEL, size={"longest_edge": TILE})
    rows = [
        {
            "prompt": [{"role": "user", "content": record["question"]}],
            "completion": [{"role": "assistant", "content": record["answer"]}],
            "images": [record["image"]],
        }
        for record in json.loads(Path("rows.json").read_text())
    ]
    arguments = SFTConfig(
        output_dir="trl",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=BATCH // 4,
        num_train_epochs=epochs,
        learning_rate=RATE,
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32", "attn_implementation": "sdpa"},
        max_length=None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    SFTTrainer(
        MODEL,
        arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=processor,
        peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=r".*text_model.*_proj"),
        callbacks=[TransformersMeter("trl")],
    ).train()


def train_with_ours(epochs: int) -> None:
    import lightning as L
    from lightning_meter import LightningMeter

    from vl_lightning import LoRA, VLDataModule, VLModule

    model = VLModule(MODEL, lora=LoRA(r=RANK, alpha=ALPHA), optimizer={"lr": RATE}, scheduler={"name": "linear"})
    data = VLDataModule(
        "rows.json", global_batch_size=BATCH, media_group_size=BATCH, max_pixels=TILE**2, cache_dir="empty-cache"
    )
    L.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        precision="32-true",
        gradient_clip_val=1.0,
        default_root_dir="ours",
        logger=False,
        enable_checkpointing=False,
        callbacks=[LightningMeter()],
    ).fit(model, data)


def write_rows(data: Path, images: int, path: Path) -> int:
    records = json.loads((data / "trainset.json").read_text())
    chosen = sorted({record["image_name"] for record in records})[:images]
    rows = [
        {
            "image": str(data.resolve() / "images" / record["image_name"]),
            "question": record["question"],
            "answer": str(record["answer"]).lower(),
        }
        for record in records
        if record["image_name"] in chosen
    ]
    path.write_text(json.dumps(rows))
    return len(rows)


def main() -> None:
    trainers = {"trl": train_with_trl, "ours": train_with_ours}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with trainset.json and images/")
    parser.add_argument("--images", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--only", choices=trainers, help=argparse.SUPPRESS)  # how each gets a process of its own
    options = parser.parse_args()
    if options.only:
        trainers[options.only](options.epochs)
        return
    seconds = {}
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        print(f"{write_rows(options.data, options.images, work / 'rows.json')} questions", flush=True)
        for trainer in trainers:
            command = [sys.executable, os.path.abspath(__file__), ".", f"--epochs={options.epochs}", "--only", trainer]
            subprocess.run(command, cwd=work, check=True, stdout=sys.stderr)
            meter = json.loads((work / "meter.json").read_text())
            seconds[trainer] = meter["ends"][-1] - meter["starts"][0]
            steps = len(meter["ends"])
            trainable = meter["trainable"]
            print(f"{trainer}: {seconds[trainer]:.0f} s, {steps} steps, {trainable:,} trained values", flush=True)
    print(f"{seconds['trl'] / seconds['ours']:.1f}x as fast")


if __name__ == "__main__":
    main()

"""GRPO on SmolVLM-256M's published weights, with VQA-RAD's closed questions. It is scored on held-out images."""

import argparse
import json
from collections import Counter
from pathlib import Path

import lightning as L

from vl_lightning import GRPO, LoRA, VLDataModule, VLModule

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with trainset.json and images/")
parser.add_argument("--run", default="runs/grpo-vqa-rad")
args = parser.parse_args()

records = [row for row in json.loads((args.data / "trainset.json").read_text()) if row["answer_type"] == "CLOSED"]
names = sorted({row["image_name"] for row in records})[::5]


def rows_about(images):
    return [
        {"image": str(args.data / "images" / row["image_name"]), "question": row["question"], "answer": row["answer"]}
        for row in records
        if row["image_name"] in images
    ]


train, held_out = rows_about(names[15:39]), rows_about(names[:15])
print(len(train), "training and", len(held_out), "held-out rows:", Counter(row["answer"].lower() for row in held_out))
model = VLModule(
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    LoRA(r=16),
    objective=GRPO(["caseless_match", "vqa_accuracy", "anls"], generations=8, max_new_tokens=4),
    optimizer={"lr": 5e-4},
    scheduler={"name": "constant", "warmup": 0},
    generation={"max_new_tokens": 4},
    metrics=["caseless_match", "vqa_accuracy"],
    score_untuned=True,
)
data = VLDataModule(train, held_out, global_batch_size=8, media_group_size=4, max_pixels=512 * 512)
trainer = L.Trainer(
    max_steps=20,
    check_val_every_n_epoch=None,
    val_check_interval=20,
    default_root_dir=args.run,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model, data)

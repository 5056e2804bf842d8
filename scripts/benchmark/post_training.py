"""DPO, GRPO and scoring beside TRL and stock `generate`, in one process. Every 512-pixel image is different."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import lightning as L
import numpy as np
import torch
from datasets import Dataset
from model import LORA_ALPHA, LORA_RANK, LORA_TARGETS, SHAPES, build_model
from peft import LoraConfig
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer
from trl.trainer import utils
from workloads import IMAGE_SIDE, WORDS, picture

from vl_lightning import DPO, GRPO, LoRA, VLDataModule, VLModule

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
SAMPLES = 8


class Clock(L.Callback):
    def on_train_start(self, *_, **__):
        self.started = time.perf_counter()

    def on_train_end(self, *_, **__):
        self.seconds = time.perf_counter() - self.started

    on_predict_start = on_train_start
    on_predict_end = on_train_end


class TrlClock(TrainerCallback):
    on_train_begin = Clock.on_train_start
    on_train_end = Clock.on_train_end


def odd_tokens(completion_ids, **_):
    """No group is flat, so none is skipped."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def rows_in(folder, images, questions=1):
    random = np.random.default_rng(0)
    rows = []
    for number in range(images):
        picture(random, IMAGE_SIDE).save(path := folder / f"{number}.jpg")
        for word in WORDS[:questions]:
            question, chosen, rejected = (" ".join(random.choice(WORDS, count)) for count in (4, 16, 16))
            rows.append({"image": str(path), "prompt": f"{word} {question}", "chosen": chosen, "rejected": rejected})
    return rows


def ours(args, rows, folder, objective, epochs):
    clock = Clock()
    module = VLModule(args.model, LoRA(LORA_RANK, LORA_ALPHA), objective=objective, activation_checkpointing=False)
    data = VLDataModule(rows, global_batch_size=len(rows), cache_dir=str(folder / "cache"), num_workers=0)
    L.Trainer(
        max_epochs=epochs, default_root_dir=folder, callbacks=clock, precision=args.precision, devices=1, **QUIET
    ).fit(module, data)
    return clock.seconds


def trls(args, rows, folder, epochs, tokens=None):
    utils._use_triton = lambda device: True  # as in peer.py: no logits for the prompt
    chats = [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "images": [Image.open(row["image"])]}
        | {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected") if not tokens}
        for row in rows
    ]
    shared = {"num_train_epochs": epochs, "gradient_accumulation_steps": len(rows), "gradient_checkpointing": False}
    shared |= {"bf16": args.precision != "32-true", "use_cpu": not torch.cuda.is_available(), "report_to": "none"}
    shared |= {"save_strategy": "no", "disable_tqdm": True, "model_init_kwargs": {"dtype": args.dtype}}
    clock = TrlClock()
    processor = AutoProcessor.from_pretrained(args.model, padding_side="left")
    given = {"train_dataset": Dataset.from_list(chats), "processing_class": processor, "callbacks": [clock]}
    given["peft_config"] = LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=LORA_TARGETS)
    if tokens:
        sizes = {"per_device_train_batch_size": SAMPLES, "num_generations": SAMPLES, "max_completion_length": tokens}
        GRPOTrainer(args.model, odd_tokens, GRPOConfig(str(folder), **sizes | shared), **given).train()
    else:
        sizes = {"per_device_train_batch_size": 1, "max_length": None, "pad_to_multiple_of": None}
        DPOTrainer(args.model, args=DPOConfig(str(folder), **sizes | shared), **given).train()
    return clock.seconds


def scoring(args, folder):
    """Four answers of eight tokens about each image."""
    rows = [{key: row[key] for key in ("image", "prompt")} for row in rows_in(folder, args.images, 4)]
    clock = Clock()
    data = VLDataModule(predict=rows, cache_dir=str(folder / "cache"), num_workers=0)
    trainer = L.Trainer(default_root_dir=folder, callbacks=clock, precision=args.precision, devices=1, **QUIET)
    trainer.predict(VLModule(args.model, generation={"max_new_tokens": 8}), data)

    processor = AutoProcessor.from_pretrained(args.model, padding_side="left")
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=args.dtype).to(trainer.strategy.root_device)
    chats = [
        [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["prompt"]}]}] for row in rows
    ]
    started = time.perf_counter()
    texts = processor.apply_chat_template(chats, add_generation_prompt=True)
    inputs = processor(text=texts, images=[Image.open(row["image"]) for row in rows], padding=True, return_tensors="pt")
    model.generate(**inputs.to(model.device), max_new_tokens=8, do_sample=False).cpu()
    return clock.seconds, time.perf_counter() - started


def race(name, args, folder):
    kind, _, size = name.partition(":")
    if kind == "scoring":
        return scoring(args, folder)
    rows = rows_in(folder, args.images)
    if kind == "dpo":
        return ours(args, rows, folder, DPO(), int(size)), trls(args, rows, folder / "trl", int(size))
    prompts = [{key: row[key] for key in ("image", "prompt")} for row in rows]
    our_seconds = ours(args, prompts, folder, GRPO([odd_tokens], SAMPLES, int(size)), 1)
    return our_seconds, trls(args, rows, folder / "trl", 1, int(size))


def run_races(parser, race):
    """`parser` has --races. `race(name, args, folder)` gives our seconds and the peer's."""
    parser.add_argument("--shape", choices=SHAPES, required=True)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    args = parser.parse_args()
    args.precision = "32-true" if args.dtype == "float32" else "bf16-mixed"
    args.model = str(args.work.resolve() / "models" / f"qwen3_vl-{args.shape}-{args.dtype}")
    if not Path(args.model).exists():
        build_model(Path(args.model), SHAPES[args.shape], "qwen3_vl", args.dtype, args.work)
    for name in args.races:
        with TemporaryDirectory() as folder:
            seconds, of_peer = race(name, args, Path(folder))
        print(f"{name}: {seconds:.1f} s against {of_peer:.1f} s, {of_peer / seconds:.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--races",
        nargs="+",
        default=["dpo:1", "dpo:3", "grpo:32", "grpo:256", "scoring"],
        help="dpo:EPOCHS, grpo:TOKENS or scoring",
    )
    parser.add_argument("--images", type=int, default=2, help="all in one step")
    run_races(parser, race)


if __name__ == "__main__":
    main()

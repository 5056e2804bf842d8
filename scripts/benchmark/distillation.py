"""On-policy distillation beside TRL's DistillationTrainer, in one process. Every 512-pixel image is different."""

import argparse

import torch
from datasets import Dataset
from model import LORA_ALPHA, LORA_RANK, LORA_TARGETS
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from post_training import TrlClock, ours, rows_in, run_races
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import DistillationConfig, DistillationTrainer

from vl_lightning import Distill

BETA = 1.0  # TRL's default


def stock(path, args):
    return AutoModelForImageTextToText.from_pretrained(path, dtype=args.dtype)


def save_teacher(kind, args, folder):
    """`model` has the student's shape and other weights throughout. `adapter` is LoRA on the student's base."""
    torch.manual_seed(1)
    model = stock(args.model, args)
    if kind == "adapter":
        lora = LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=LORA_TARGETS, init_lora_weights=False)
        get_peft_model(model, lora).save_pretrained(folder)
    else:
        AutoModelForImageTextToText.from_config(model.config, dtype=args.dtype).save_pretrained(folder)
        AutoProcessor.from_pretrained(args.model).save_pretrained(folder)


def trls(args, rows, folder, teacher, tokens, epochs):
    chats = [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "images": [Image.open(row["image"])]} for row in rows
    ]
    config = DistillationConfig(
        str(folder),
        beta=BETA,
        max_completion_length=tokens,
        num_train_epochs=epochs,
        per_device_train_batch_size=len(rows),
        gradient_checkpointing=False,
        bf16=args.precision != "32-true",
        use_cpu=not torch.cuda.is_available(),
        model_init_kwargs={"dtype": args.dtype},
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    clock = TrlClock()
    DistillationTrainer(
        args.model,
        teacher,
        config,
        Dataset.from_list(chats),
        processing_class=AutoProcessor.from_pretrained(args.model, padding_side="left"),
        callbacks=[clock],
        peft_config=LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=LORA_TARGETS),
    ).train()
    return clock.seconds


def race(name, args, folder):
    kind, *sizes = name.split(":")
    questions, tokens, epochs = map(int, sizes)
    path = folder / "teacher"
    save_teacher(kind, args, path)
    rows = [{key: row[key] for key in ("image", "prompt")} for row in rows_in(folder, args.images, questions)]
    our_seconds = ours(args, rows, folder / "ours", Distill(path, BETA, True, max_new_tokens=tokens), epochs)
    teacher = PeftModel.from_pretrained(stock(args.model, args), path) if kind == "adapter" else stock(path, args)
    return our_seconds, trls(args, rows, folder / "trl", teacher, tokens, epochs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--races",
        nargs="+",
        default=["model:1:32:1", "model:4:32:1", "adapter:1:32:3"],
        help="TEACHER:QUESTIONS:TOKENS:EPOCHS. The teacher is a second `model`, or an `adapter` on the student's base",
    )
    parser.add_argument("--images", type=int, default=2, help="all in one step, each with QUESTIONS rows")
    run_races(parser, race)


if __name__ == "__main__":
    main()

"""One GRPO step of an agent beside TRL, in one process: eight episodes of four turns, each after a 512-pixel image.

The first image is the group's, and every later one is different. Random weights call no tool, so on both sides each
turn is sampled to its full length and then read as a call.
"""

import argparse
from itertools import count

import lightning as L
import numpy as np
import torch
from datasets import Dataset
from model import LORA_ALPHA, LORA_RANK, LORA_TARGETS
from peft import LoraConfig
from post_training import QUIET, SAMPLES, Clock, TrlClock, odd_tokens, run_races
from transformers import AutoProcessor
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer, utils
from workloads import IMAGE_SIDE, picture

from vl_lightning import GRPO, LoRA, VLDataModule, VLModule
from vl_lightning.data.vocabulary import Vocabulary

TURNS = 4
ROWS = [{"prompt": [{"role": "user", "content": "Find the red door."}]}]
PICTURES = [picture(np.random.default_rng(seed), IMAGE_SIDE) for seed in range(1 + SAMPLES * (TURNS - 1))]


class Rooms:
    shown = count(1)

    def reset(self, **columns):
        return [{"type": "image", "image": PICTURES[0]}]

    def walk(self) -> list:
        """Goes to the next room, and shows it."""
        return [{"type": "image", "image": PICTURES[next(Rooms.shown)]}]


def ours(args, folder):
    answer = Vocabulary.answer
    call = '<tool_call>\n{"name": "walk", "arguments": {}}\n</tool_call>'
    Vocabulary.answer = lambda *given: answer(*given)._replace(text=call, truncated=False)
    objective = GRPO([odd_tokens], SAMPLES, args.tokens, environment=Rooms, max_turns=TURNS)
    module = VLModule(args.model, LoRA(LORA_RANK, LORA_ALPHA), objective=objective, activation_checkpointing=False)
    data = VLDataModule(ROWS, global_batch_size=1, cache_dir=str(folder / "cache"), num_workers=0)
    clock = Clock()
    clock.on_train_start = lambda *_: start(clock)
    options = {"default_root_dir": folder, "callbacks": clock, "precision": args.precision, "devices": 1}
    L.Trainer(max_epochs=1, **options | QUIET).fit(module, data)
    return clock.seconds


def start(clock):
    Rooms.shown = count(1)
    Clock.on_train_start(clock)


def trls(args, folder):
    utils._use_triton = lambda device: True  # as in peer.py: no logits for the prompt
    calls = [{"type": "function", "function": {"name": "walk", "arguments": {}}}]
    grpo_trainer.parse_response = lambda *_, **__: {"role": "assistant", "content": "", "tool_calls": calls}
    processor = AutoProcessor.from_pretrained(args.model, padding_side="left")
    config = GRPOConfig(
        str(folder),
        per_device_train_batch_size=2,  # all eight at once do not fit in 23 GB; they are still sampled together
        gradient_accumulation_steps=SAMPLES // 2,
        num_generations=SAMPLES,
        max_completion_length=8192,
        max_tool_calling_iterations=TURNS - 1,
        generation_kwargs={"max_new_tokens": args.tokens, "suppress_tokens": processor.tokenizer.all_special_ids},
        max_steps=1,
        gradient_checkpointing=False,
        bf16=args.precision != "32-true",
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        model_init_kwargs={"dtype": args.dtype},
    )
    clock = TrlClock()
    lora = LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=LORA_TARGETS)
    given = {"processing_class": processor, "callbacks": [clock], "peft_config": lora, "environment_factory": Rooms}
    Rooms.shown = count(1)
    GRPOTrainer(args.model, odd_tokens, config, Dataset.from_list(ROWS), **given).train()
    return clock.seconds


def race(name, args, folder):
    args.tokens = int(name.partition(":")[2])
    seconds = []
    for side in (ours, trls):
        seconds.append(side(args, folder / side.__name__))
        assert next(Rooms.shown) == len(PICTURES), f"{side.__name__} has not played every turn"
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", nargs="+", default=["agents:32"], help="agents:TOKENS, which each turn samples")
    run_races(parser, race)


if __name__ == "__main__":
    main()

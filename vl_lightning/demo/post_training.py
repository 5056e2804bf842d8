"""Data and a start for the demos of DPO and GRPO."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from vl_lightning.demo.shapes import COLOURS, make_shapes
from vl_lightning.run_folder import RunFolder


def make_colours(folder: Path) -> None:
    """The shapes, asked for their colour. The guesses are random, and so teach only the answer's form."""
    make_shapes(folder)
    generator = random.Random(0)
    for split in ("train", "val"):
        rows = [json.loads(line) for line in (folder / f"{split}.jsonl").read_text().splitlines()]
        asked = [{"image": row["image"], "question": "Colour?", "answer": row["answer"].split()[0]} for row in rows]
        wrong = [generator.choice([colour for colour in COLOURS if colour != row["answer"]]) for row in asked]
        files = {
            split: asked,
            f"{split}_pairs": [row | {"rejected": other} for row, other in zip(asked, wrong, strict=True)],
            f"{split}_guesses": [row | {"answer": generator.choice(list(COLOURS))} for row in asked],
        }
        for name, lines in files.items():
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def make_guesser(folder: Path, model: Path, data: Path) -> None:
    """A model that names a colour, whatever it sees. Random weights would never sample a word to reward."""
    command = [sys.executable, "-m", "vl_lightning", "fit", "--config", "demo", "--trainer.accelerator", "cpu"]
    with TemporaryDirectory() as run:
        settings = {
            "model.name_or_path": model,
            "model.lora": "null",
            "model.train": "[embeddings]",  # its other layers would learn to ignore the image
            "model.optimizer.lr": 0.01,
            "model.score_untuned": "false",
            "data.train": data / "train_guesses.jsonl",
            "data.val": "null",
            "data.global_batch_size": 16,
            "trainer.max_steps": 64,
            "trainer.default_root_dir": run,
        }
        alone = {name: value for name, value in os.environ.items() if not re.match("SLURM_|.*RANK$|WORLD_SIZE", name)}
        flags = [f"--{key}={value}" for key, value in settings.items()]
        subprocess.run([*command, *flags], env=alone, check=True, stdout=subprocess.DEVNULL)
        shutil.copytree(RunFolder(run).result, folder, dirs_exist_ok=True)

"""A command line that trains for a second, and ways to disturb it at a chosen step."""

import functools
import json
import os
import subprocess

from runs import history

from vl_lightning import VLModule

SETTINGS = {
    "model.lora.r": 2,
    "model.lora.dropout": 0.2,
    "model.optimizer.lr": 0.01,
    "data.train": "synthetic",
    "data.synthetic.count": 12,
    "data.synthetic.length": 40,
    "data.global_batch_size": 4,
    "data.num_workers": 0,
    "trainer.accelerator": "cpu",
    "trainer.max_steps": 6,
    "checkpoint.every_n_steps": 2,
}


def fit_arguments(base, root, changes=(), command="fit"):
    settings = {"model.name_or_path": base, "trainer.default_root_dir": root} | SETTINGS | dict(changes)
    values = {key: json.dumps(item) if isinstance(item, list | dict | None) else item for key, item in settings.items()}
    return [command, *(f"--{key}={value}" for key, value in values.items())]


def during_step(step, action):
    """For a command's `prepare`: calls `action(module)` once, inside that step (counted from 1)."""

    def prepare():
        training_step, waiting = VLModule.training_step, [action]

        @functools.wraps(training_step)
        def disturbed(self, batch, batch_idx):
            if self.global_step + 1 == step and waiting:
                waiting.pop()(self)
            return training_step(self, batch, batch_idx)

        VLModule.training_step = disturbed

    return prepare


def signal_in_step(step, number, ranks=(0,)):
    """To these ranks' whole process groups. It comes from outside, as loader workers obey their trainer's SIGTERM."""

    def send(module):
        if module.global_rank in ranks:
            subprocess.run(["/bin/bash", "-c", f"kill -{int(number)} -- -{os.getpgrp()}"], check=True, process_group=0)

    return during_step(step, send)


def saved_steps(root):
    return [int(path.name.removeprefix("step-")) for path in sorted(root.glob("checkpoints/step-??????"))]


def outcome(root):
    """What two runs must share to be the same: the result's bytes, and all in metrics.csv but time and memory."""
    varying = ("train/tokens_per_s", "train/data_wait", "train/peak_memory_gb", "train/sampling_seconds")
    lines = [{name: value for name, value in line.items() if name not in varying} for line in history(root)]
    return lines, (root / "adapter/adapter_model.safetensors").read_bytes()

"""Data modules and indexed datasets without a trainer or weights."""

import shutil

import numpy as np
from runs import history

from vl_lightning import VLDataModule, VLModule


def attached(base, train, model=(), **options):
    data = VLDataModule(train, **options)
    data.serve(VLModule(base, **dict(model)).data_needs(is_fit=data.has("train")))
    return data


def dataset(base, train, **options):
    return attached(base, train, **options).dataset("train")


def labelled_runs(sample, tokenizer):
    places = np.flatnonzero(sample.labels != -100)
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    return [tokenizer.decode(sample.input_ids[run].tolist()) for run in runs]


def losses(root, key="train/loss"):
    return [line[key] for line in history(root) if key in line]


def without_processor(base, folder, files=("config.json", "model.safetensors")):
    folder.mkdir()
    for name in files:
        shutil.copy(base / name, folder)
    return folder


def damage_middle(path):
    """The header and the end of the PNG stay whole, so only decoding finds the fault."""
    content = bytearray(path.read_bytes())
    content[60:200] = bytes(140)
    path.write_bytes(content)

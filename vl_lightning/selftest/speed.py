"""Tokens a second and peak memory, beside stock transformers + PEFT on the same synthetic rows."""

import gc
import time
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText

from vl_lightning.datamodule import VLDataModule
from vl_lightning.families.qwen.small import SHAPE_2B, make_model
from vl_lightning.module import VLModule
from vl_lightning.options import Synthetic
from vl_lightning.selftest.bench import Bench
from vl_lightning.selftest.sampling import tokens_a_second
from vl_lightning.training.precision import BASE_DTYPES

_ROWS = 4
_WARM_UP = 2
_TIMED = 4


class _Clock(Callback):
    def __init__(self, device: torch.device, tokens_in_a_step: int) -> None:
        self._device = device
        self._tokens = tokens_in_a_step
        self._times = list[float]()
        gc.collect()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._times.append(time.perf_counter())

    def figures(self) -> dict[str, float | None]:
        peak = torch.cuda.max_memory_allocated(self._device) / 1e9 if self._device.type == "cuda" else None
        return {"tokens_per_s": _TIMED * self._tokens / (self._times[-1] - self._times[-1 - _TIMED]), "peak_gb": peak}


def race(bench: Bench, precision: str, at_2b: bool) -> dict[str, Any]:
    """LoRA of rank 16, uncompiled, with nothing to share; and then sampling.

    Stock takes a step's rows as one batch.
    """
    base = make_model(bench.folder / "race", width=256)
    length = 1024 if at_2b else 256
    rows = Synthetic(_ROWS * (_WARM_UP + _TIMED), length, (1, 32, 32) if at_2b else (1, 16, 16))
    shape = {"config_overrides": SHAPE_2B if at_2b else {}, "random_weights": True}
    module = VLModule(str(base), compile=False, activation_checkpointing=False, **shape)  # type: ignore[arg-type]
    data = VLDataModule("synthetic", global_batch_size=_ROWS, synthetic=rows, cache_dir=str(bench.folder / "cache"))
    clock = _Clock(bench.device, _ROWS * length)
    bench.trainer(precision, [clock], max_steps=_WARM_UP + _TIMED).fit(module, data)
    ours = clock.figures()
    tuning = module.tuning
    dataset = data.dataset("train")

    clock = _Clock(bench.device, _ROWS * length)
    with bench.device:
        model = AutoModelForImageTextToText.from_config(tuning.spec.new_config(), dtype=BASE_DTYPES[precision])
    model = get_peft_model(model, LoraConfig(**tuning.targets.lora or {})).train()
    optimizer = torch.optim.AdamW([item for item in model.parameters() if item.requires_grad], lr=1e-6, fused=True)
    samples = [dataset.sample(number) for number in range(_ROWS)]
    ids, labels = (
        torch.from_numpy(np.stack([getattr(sample, name) for sample in samples])) for name in ("input_ids", "labels")
    )
    media = [item for sample in samples for item in sample.media]
    inputs = tuning.spec.family.stock_inputs(tuning.spec.frontend, ids, media) | {"labels": labels}
    inputs = {name: item.to(bench.device) for name, item in inputs.items()}
    for _ in range(_WARM_UP + _TIMED):
        with bench.autocast(precision):
            loss = model(**inputs, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        clock.on_train_batch_end()
    figures = {"vl_lightning": ours, "stock": clock.figures()}
    sampled = tokens_a_second(module, model, bench, precision)
    return {"shape": "2B" if at_2b else "small", "precision": precision, "sampled_tokens_per_s": sampled} | figures

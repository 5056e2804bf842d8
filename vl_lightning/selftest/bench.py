"""The small models, rows and runs that the checks are made of, and the stock computation on them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from torch import Tensor
from transformers import AutoModelForImageTextToText

from vl_lightning.data.sample import Sample
from vl_lightning.datamodule import VLDataModule
from vl_lightning.families.registry import FAMILIES
from vl_lightning.files import atomic_folder, locked
from vl_lightning.module import VLModule
from vl_lightning.options import LoRA
from vl_lightning.training.precision import BASE_DTYPES
from vl_lightning.tuning.adapter import WEIGHTS, read_tensors

_ALL_OFF = {"activation_checkpointing": False, "compile": False}, {"share_prefixes": False, "feature_cache": False}
_SGD = {"optimizer": {"name": "sgd", "lr": 1.0}, "scheduler": {"name": "constant", "warmup": 0}}
_QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
EXACT = 1e-3
_LOOSEST = 0.5


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@dataclass
class Bench:
    """All its files are in `folder`, which every rank must see."""

    folder: Path
    device: torch.device
    _runs: int = 0
    _gradients: dict[tuple[str, str], Tensor] = field(default_factory=dict)

    def files(self, family: str) -> Path:
        """Has base/, rows.jsonl, and in start/ an adapter of stock PEFT that is not zero."""
        folder = self.folder / family
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder / ".lock") as is_alone:
            if not folder.exists():
                with atomic_folder(folder, contested=not is_alone) as draft:
                    FAMILIES[family].make_small(draft / "base", family)
                    _write_rows(draft, getattr(FAMILIES[family], "takes_video", True))
                    _write_start(draft, FAMILIES[family].moe)
        return folder

    def module(self, family: str, **settings: Any) -> VLModule:
        folder = self.files(family)
        return VLModule(str(folder / "start"), base=str(folder / "base"), **_SGD | _ALL_OFF[0] | settings)  # type: ignore[arg-type]

    def data(self, family: str, split: str = "train", **settings: Any) -> VLDataModule:
        defaults = {
            split: str(self.files(family) / "rows.jsonl"),
            "cache_dir": str(self.folder / "cache"),
            "num_workers": 0,
        }
        return VLDataModule(**defaults | _ALL_OFF[1] | settings)  # type: ignore[arg-type]

    def trainer(self, precision: str, callbacks: list[Callback] | None = None, **settings: Any) -> Trainer:
        """In a new folder, and on one device unless `settings` say otherwise."""
        self._runs += 1
        defaults: dict[str, Any] = {
            "accelerator": self.device.type,
            "devices": 1,
            "max_steps": 1,
            "precision": precision,
        }
        if "strategy" not in settings:
            defaults["plugins"] = [LightningEnvironment()]
        if precision == "16-mixed" and "strategy" not in settings:  # the usual first scale would skip the one step
            scaler = torch.amp.GradScaler(self.device.type, init_scale=64)
            defaults["plugins"].append(MixedPrecision(defaults.pop("precision"), self.device.type, scaler))
        defaults |= {"default_root_dir": self.folder / f"run{self._runs}", "enable_checkpointing": False}
        return Trainer(callbacks=callbacks, inference_mode=False, **_QUIET | defaults | settings)  # type: ignore[arg-type]

    def update(self, family: str, trainer: Trainer) -> Tensor:
        """What a fit has subtracted from the adapter."""
        start = read_tensors(self.files(family) / "start" / WEIGHTS)
        end = read_tensors(Path(trainer.default_root_dir) / "adapter" / WEIGHTS)
        return torch.cat([(start[name] - end[name].float()).flatten() for name in sorted(start)])

    def allowed_error(self, family: str, precision: str) -> float:
        """Of a gradient, against stock's in fp32. In half precision it may be three times as far off as stock is."""
        of_stock = relative_error(self.stock_gradient(family, precision), self.stock_gradient(family, "32-true"))
        return min(max(EXACT, 3 * of_stock), _LOOSEST)

    def stock_gradient(self, family: str, precision: str) -> Tensor:
        if (family, precision) not in self._gradients:
            self._gradients[family, precision] = self.gradient_of(self.stock(family, precision), family, precision)
        return self._gradients[family, precision]

    def gradient_of(self, model: PeftModel, family: str, precision: str) -> Tensor:
        """Of the mean loss of all labels, one unpadded row at a time."""
        data = self.data(family)
        data.serve(self.module(family).data_needs(is_fit=True))
        samples = [data.dataset("train").sample(number) for number in range(len(data.dataset("train")))]
        labels = sum(sample.label_count for sample in samples)
        for sample in samples:
            logits = self.stock_logits(model, family, precision, sample, sample.input_ids)
            wanted = torch.from_numpy(sample.labels[1:]).to(self.device)
            (torch.nn.functional.cross_entropy(logits[:-1], wanted, reduction="sum") * 64 / labels).backward()
        grads = {name: item.grad for name, item in model.named_parameters() if item.grad is not None}
        named = get_peft_model_state_dict(model, grads, save_embedding_layers=False)
        return torch.cat([named[name].flatten() for name in sorted(named)]).cpu() / 64

    def stock(self, family: str, precision: str) -> PeftModel:
        folder = self.files(family)
        model = AutoModelForImageTextToText.from_pretrained(
            folder / "base", dtype=BASE_DTYPES[precision], use_kernels=False
        )
        return PeftModel.from_pretrained(model, folder / "start", is_trainable=True, torch_device="cpu").to(self.device)

    def stock_logits(self, model: PeftModel, family: str, precision: str, sample: Sample, ids: np.ndarray) -> Tensor:
        """(tokens, vocabulary) for `ids`, which show the sample's media."""
        frontend = FAMILIES[family].frontend(model.config)
        inputs = FAMILIES[family].stock_inputs(frontend, torch.from_numpy(ids)[None], sample.media)
        with self.autocast(precision):
            return (
                model(**{name: item.to(self.device) for name, item in inputs.items()}, use_cache=False)
                .logits[0]
                .float()
            )

    @contextmanager
    def autocast(self, precision: str) -> Iterator[None]:
        with torch.autocast(self.device.type, BASE_DTYPES[precision], enabled=precision != "32-true"):
            yield


def _write_rows(folder: Path, with_video: bool) -> None:
    random = np.random.default_rng(0)
    names = [f"{number}.png" for number in range(4)]
    for name in names:
        PIL.Image.fromarray(random.integers(256, size=(128, 128, 3), dtype=np.uint8)).save(folder / name)
    rows: list[dict[str, Any]] = [
        {"image": names[0], "question": "What is this?", "answer": "Noise."},
        {"image": names[0], "question": "Which colours?", "answer": "All of them, at random."},
        {"question": "Two and two?", "answer": "Four."},
        {"images": names[1:3], "question": "<image> or <image>?", "answer": "The first."},
    ]
    if with_video:
        rows.append({"videos": [names], "question": "What happens?", "answer": "It flickers."})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write_start(folder: Path, with_experts: bool) -> None:
    lora = LoRA(parts=["language", "vision"], experts=with_experts)
    settings = VLModule(str(folder / "base"), lora).tuning.targets.lora or {}
    targets = {name: settings[name] for name in ("target_modules", "target_parameters")}
    model = AutoModelForImageTextToText.from_pretrained(folder / "base", use_kernels=False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, **targets))
        for parameter in (item for item in model.parameters() if item.requires_grad):
            parameter.data = (0.02 * torch.randn_like(parameter)).bfloat16().float()  # ZeRO starts from rounded values
    model.save_pretrained(folder / "start", save_embedding_layers=False)

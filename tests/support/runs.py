"""Short runs of the kit, and comparisons of what they leave."""

import csv

import lightning as L
import torch
from chats import stock_loss, stock_model
from peft import get_peft_model_state_dict
from safetensors.torch import load_file

from vl_lightning import VLDataModule, VLModule
from vl_lightning.batching.sampler import PackRows
from vl_lightning.pack import StepTotals

SGD = {"optimizer": {"name": "sgd", "lr": 0.5}, "scheduler": {"name": "constant", "warmup": 0}}
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def trainer(root, **options):
    defaults = {"num_sanity_val_steps": 0, "enable_checkpointing": bool(options.get("callbacks")), "devices": 1}
    return L.Trainer(default_root_dir=root, **QUIET | defaults | options)


def fit(base, train, root, model=(), data=(), ckpt_path=None, **options):
    """Plain SGD unless `model` says otherwise. Returns the module."""
    module = VLModule(base, **SGD | dict(model))
    datamodule = VLDataModule(train, **{"global_batch_size": 8, "num_workers": 0} | dict(data))
    trainer(root, **{"max_steps": 1} | options).fit(module, datamodule, ckpt_path=ckpt_path)
    return module


def pack_of(module, numbers=None):
    """These training rows, or all of them, as one pack."""
    rows = PackRows(range(len(module.data.dataset("train"))) if numbers is None else numbers)
    rows.step = StepTotals()
    return module.data._maker("train")[rows].pack


def weights(folder):
    heads = load_file(folder / "heads.safetensors") if (folder / "heads.safetensors").exists() else {}
    return load_file(folder / "adapter_model.safetensors") | heads


def history(root):
    with (root / "metrics.csv").open() as file:
        return [{key: float(value) for key, value in line.items() if value} for line in csv.DictReader(file)]


def distance(actual, expected, start=None):
    """The largest relative difference of any tensor; with `start`, of the whole update."""
    assert actual.keys() == expected.keys()
    if start:
        error, update = (
            torch.cat([(a[n] - b[n]).flatten() for n in start]) for a, b in [(actual, expected), (expected, start)]
        )
        return float(error.norm() / update.norm())
    return max(float((actual[name] - value).norm() / value.norm().clamp_min(1e-12)) for name, value in expected.items())


def stock_step(base, adapter, rows, lr=0.5, processor=None):
    """One SGD step of stock PEFT from `adapter`: the loss, and the weights after it."""
    model = stock_model(base, adapter, trainable=True).train()
    loss = stock_loss(model, processor or base, rows)
    loss.backward()
    torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=lr).step()
    return loss.item(), get_peft_model_state_dict(model, save_embedding_layers=False)


def assert_second_step_is_stock(base, train, rows, root, model=(), data=(), **options):
    """After one step LoRA B is no longer zero, so the second step gives every tensor a gradient."""
    fit(base, train, root / "one", model, data, **options)
    module = fit(base, train, root / "two", model, data, max_steps=2, **options)
    loss, expected = stock_step(base, root / "one/adapter", rows)
    actual = weights(root / "two/adapter")
    assert abs(history(root / "two")[-1]["train/loss"] - loss) < 1e-5 * loss
    expected = {name: expected[name] for name in expected if name in actual or ".lora_" in name}
    # With linear attention, stock's own update moves by up to 3e-5 if the weights move by one rounding step.
    tolerance = 5e-5 if getattr(module.spec.family, "is_hybrid", False) else 1e-5
    assert distance(actual, expected, start=weights(root / "one/adapter")) < tolerance
    return module

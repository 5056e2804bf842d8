"""What would go wrong only on several GPUs, seen on CPU ranks."""

import os

import pytest
import torch
from strategy_runs import fit_here, launch

pytestmark = pytest.mark.slow


def copies_to_the_host(name, *arguments):
    copied, stock = [], torch.nn.Module.cpu
    torch.nn.Module.cpu = lambda module: copied.append(type(module).__name__) or stock(module)
    try:
        fit_here(name, *arguments, max_steps=1)
    finally:
        torch.nn.Module.cpu = stock
    return copied


def test_ranks_leave_their_models_where_they_are_at_the_end(models, mixed, tmp_path):
    assert launch("ddp", copies_to_the_host, models(), mixed[0], tmp_path / "two") == [[], []]
    assert launch("one", copies_to_the_host, models(), mixed[0], tmp_path / "one") == [["VLModule"]]


def device_that_loading_binds(name, *arguments):
    from vl_lightning.strategies import fsdp

    seen, stock = [], fsdp.load_base
    fsdp.load_base = lambda *given, **options: seen.append(os.environ["LOCAL_RANK"]) or stock(*given, **options)
    fsdp.FSDP2Strategy.root_device = property(lambda strategy: torch.device("cpu", 2 + strategy.local_rank))
    fit_here(name, *arguments, max_steps=1)
    return seen, os.environ["LOCAL_RANK"]


def test_fsdp_loads_on_the_ranks_own_device_as_with_devices_2_and_3(models, mixed, tmp_path):
    assert launch("fsdp", device_that_loading_binds, models(), mixed[0], tmp_path) == [(["2"], "0"), (["3"], "1")]

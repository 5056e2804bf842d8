"""The checks that `selftest` makes of bitsandbytes, on each device."""

import pytest
import torch

from vl_lightning.selftest.bench import Bench
from vl_lightning.selftest.checks import checks
from vl_lightning.tuning.loading import import_bitsandbytes_offline

pytestmark = pytest.mark.slow
gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def measured(kind, bench, precision):
    [check] = [check for check in checks(bench, ["qwen3_vl"], [precision]) if check.name == f"bitsandbytes, {kind}"]
    return check.measure()


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"), torch.device("cpu"))


@pytest.mark.parametrize("kind", ["nf4", "int8", "adamw_8bit"])
def test_on_a_cpu(kind, on_cpu):
    error, allowed = measured(kind, on_cpu, "32-true")
    assert error <= allowed


@pytest.mark.parametrize("precision", [pytest.param(name, marks=gpu) for name in ("bf16-mixed", "16-mixed")])
@pytest.mark.parametrize("kind", ["nf4", "int8", "adamw_8bit"])
def test_on_cuda(kind, precision, tmp_path):
    error, allowed = measured(kind, Bench(tmp_path, torch.device("cuda", 0)), precision)
    assert error <= allowed


def test_a_wrong_backward_pass_is_caught(on_cpu, monkeypatch):
    import_bitsandbytes_offline()
    from bitsandbytes.autograd._functions import MatMul4Bit

    sound = MatMul4Bit.backward
    monkeypatch.setattr(MatMul4Bit, "backward", staticmethod(lambda context, grad: sound(context, 1.05 * grad)))
    error, allowed = measured("nf4", on_cpu, "32-true")
    assert error > allowed

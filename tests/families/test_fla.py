"""flash-linear-attention's kernels, and the versions that must not train."""

import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from runs import fit
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from vl_lightning import UserError
from vl_lightning.families.qwen import fla_kernels
from vl_lightning.selftest.bench import Bench
from vl_lightning.selftest.checks import checks

CPU = torch.device("cpu")
needs_fla = pytest.mark.skipif(not find_spec("fla"), reason="needs the fla extra")


def pretend(monkeypatch, fla="0.4.2", triton="3.6.0", capability=(9, 0), tilelang=False):
    monkeypatch.setattr(fla_kernels, "is_used", lambda device: True)
    monkeypatch.setattr(fla_kernels, "find_spec", lambda name: tilelang)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(__version__=fla))
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", triton)


@pytest.mark.parametrize(
    ("machine", "is_faulty"),
    [
        ({"triton": "3.4.0"}, True),
        ({"triton": "3.7.0+git1234", "tilelang": True}, True),
        ({"fla": "0.6.2"}, True),
        ({"fla": "0.5.0", "tilelang": True}, False),
        ({"triton": "3.7.1"}, False),
        ({"triton": "3.10.0"}, False),
        ({"capability": (8, 0)}, False),
        ({"capability": (10, 0)}, False),
    ],
)
def test_the_faulty_versions_are_known(machine, is_faulty, monkeypatch):
    pretend(monkeypatch, **machine)
    assert bool(fla_kernels.known_fault(CPU)) == is_faulty


@pytest.mark.slow
def test_they_are_refused_before_the_weights_load_and_only_for_hybrids(models, mixed, tmp_path, monkeypatch):
    hybrid = models("qwen3_5")
    pretend(monkeypatch)
    fit(models(), mixed[0], tmp_path / "dense")
    monkeypatch.setattr("vl_lightning.module.VLModule.configure_model", lambda self: pytest.fail("weights were loaded"))
    with pytest.raises(UserError, match="0.4.2 with Triton 3.6.0 computes wrong gradients.*pip install"):
        fit(hybrid, mixed[0], tmp_path / "hybrid")


@pytest.mark.parametrize("factor", [1.0, 1.1])
def test_selftest_passes_transformers_torch_path_and_no_wrong_gradient(factor, tmp_path, monkeypatch):
    def kernel(query, key, value, g, **options):
        return torch_chunk_gated_delta_rule(query, key, value, factor * g + (1 - factor) * g.detach(), **options)

    pretend(monkeypatch, triton="3.8.0")
    kernels = SimpleNamespace(chunk_gated_delta_rule=kernel, fused_recurrent_gated_delta_rule=kernel)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", kernels)
    monkeypatch.setattr(fla_kernels.largest_error, "__defaults__", (2, 16))
    found = {check.name: check for check in checks(Bench(tmp_path, CPU), ["qwen3_5"], ["32-true"])}
    error, allowed = found["flash-linear-attention"].measure()
    assert error == pytest.approx(factor - 1, abs=1e-4)
    assert (error <= allowed) == (factor == 1)


@pytest.mark.release
def test_the_kernels_agree_with_torch_under_tritons_interpreter(tmp_path):
    code = """
import torch
from triton.runtime import Autotuner
Autotuner._bench = lambda *args, **kwargs: [0.0]  # timing needs a GPU, so the first configuration wins
import triton.language as tl
from fla.ops.common import chunk_delta_h
# In a compiled kernel the counter of a loop is a tensor. The interpreter leaves it an int.
chunk_delta_h.range = lambda *bounds: (tl.full([], number, tl.int32) for number in range(*bounds))
from vl_lightning.families.qwen.fla_kernels import largest_error
print(largest_error(torch.device("cpu"), torch.float32, heads=2, size=32))
"""
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    if not find_spec("fla"):  # installed for this test alone, as the others expect the plain path on a CPU
        install = ["pip", "install", "--quiet", "--no-deps", "--target", tmp_path, "fla-core", "einops"]
        subprocess.run([sys.executable, "-m", *install], check=True)
        environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]
    assert float(result.stdout.split()[-1]) < 1e-4


@pytest.mark.gpu
@needs_fla
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_kernels_agree_with_torch_on_cuda():
    assert fla_kernels.largest_error(torch.device("cuda"), torch.bfloat16) < 0.05

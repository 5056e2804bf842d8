"""The pretend GPU must be imported before torch, so its cases get a process of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.skipif(not (torch.version.cuda and shutil.which("cc")), reason="needs a CUDA build of torch, and cc")
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU, for the tests marked gpu")
def test_the_cases_pass_on_the_pretend_gpu(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "pretend_gpu", f"--basetemp={tmp_path}"]
    environment = os.environ | {"PYTHONPATH": str(HERE.parent / "support")}
    result = subprocess.run([*command, HERE / "cases.py"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-5000:]

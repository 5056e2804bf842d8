"""vllm.sbatch, with stand-ins for SLURM's commands."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from importlib.resources import files

import psutil
import yaml

STAND_INS = {
    "scontrol": "printf 'a\\nb\\nc\\n'",
    "curl": "until [ -s server ]; do sleep 0.02; done",
    "srun": """if [[ $* == *' serve '* ]]; then printf '%s\\n' $$ "$VLLM_API_KEY" "$@" > server; exec sleep 60; fi
trap 'exit 7' USR1
printf '%s\\n' "$VLLM_API_KEY" "$@" > draft && mv draft training
for _ in {1..600}; do sleep 0.05; done""",
}


def test_the_job_starts_both_warns_the_training_alone_and_ends_the_server(tmp_path):
    for name, code in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{code}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "[a-c]", "SLURM_JOB_ID": "12"}
    env |= {"SLURM_CPUS_PER_TASK": "2", "SLURM_NTASKS_PER_NODE": "4", "VLLM_FLAGS": "--max-model-len 99"}
    command = ["bash", str(files("vl_lightning") / "recipes/vllm.sbatch"), "my/model", "--config", "my run.yaml"]
    with subprocess.Popen(command, env=env, cwd=tmp_path) as job:
        while job.poll() is None and not (tmp_path / "training").exists():
            time.sleep(0.02)
        pid, key, *served = (tmp_path / "server").read_text().splitlines()
        server = psutil.Process(int(pid))
        job.send_signal(signal.SIGUSR1)
    assert job.returncode == 7
    deadline = time.monotonic() + 10
    with suppress(psutil.NoSuchProcess):
        while server.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    same_key, *trained, engine = (tmp_path / "training").read_text().splitlines()
    assert len(key) == 32 and key == same_key and key not in " ".join([*served, *trained, engine])
    assert {"--nodelist=c", "my/model", "20012", "--enable-lora", "99"} < set(served)
    assert {"--exclude=c", "--nodes=2", "--ntasks=8", "my run.yaml"} < set(trained)
    assert yaml.safe_load(engine)["init_args"] == {"url": "http://c:20012", "api_key_env": "VLLM_API_KEY"}

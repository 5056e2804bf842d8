"""A real `transformers serve`."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from commands import free_port


@contextmanager
def served(model, log):
    port = free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--host=127.0.0.1", f"--port={port}"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    with log.open("w") as file, subprocess.Popen(command, env=offline, stdout=file, stderr=file) as server:
        try:
            deadline = time.monotonic() + 300
            while "Uvicorn running" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()

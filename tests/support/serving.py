"""Exports of short runs, the instructions that they print, and real servers to follow them with."""

import base64
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from chats import write_rows
from commands import free_port
from runs import fit

from vl_lightning.export.folder import export

ROOT = Path(__file__).parents[2]
ODD_TEXT = 'Say "it\'s" {{ 7 * 7 }} {% raw %} {# x #} $(id) `id` \\n \\u0041\n\tüber 字 🙂.'
"""Markup to Jinja, JSON or a shell."""


def short_run(base, folder, generation=(), data=(), model=()):
    folder.mkdir(exist_ok=True)
    rows = write_rows(folder / "rows.jsonl", [{"question": "Two?", "answer": "Yes.", "topic": "sums"}])
    settings = {"generation": {"max_new_tokens": 4} | dict(generation)} | dict(model)
    fit(base, rows, folder / "run", settings, data)
    return folder / "run"


class Printed:
    """Exports `source`, and holds what that prints."""

    def __init__(self, source, out, merge=True):
        self.text = "\n".join(export(source, out, merge))
        lines = [line.strip() for line in self.text.split("\n") if line.startswith("  ")]
        self.vllm = next((line for line in lines if "vllm serve" in line), None)
        self.llama_server = next((line for line in lines if line.startswith("llama-server")), None)
        self.requests = [json.loads(line) for line in lines if line.startswith("{")]

    def flag(self, name):
        words = shlex.split(self.vllm)
        return words[words.index(name) + 1] if name in words else None

    def request(self, question, media):
        """Filled in as its user is told to."""
        [request] = json.loads(json.dumps(self.requests))
        content = request["messages"][-1]["content"]
        for place, part in enumerate(content):
            if part["type"] == "text":
                part["text"] = part["text"].replace("{question}", question)
            else:
                content[place] = media_part(media)
        return request


def media_part(path):
    kind = "video" if path.suffix == ".mp4" else "image"
    url = f"data:{kind}/{path.suffix[1:]};base64,{base64.b64encode(path.read_bytes()).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def asked_ids(assistant, question, media=None, system=None, source=None, **generation):
    """The prompt that `ask` gives the model."""
    voice = assistant._voice
    is_video = media is not None and media.suffix == ".mp4"
    images = [media] if media and not is_video else []
    row = voice.row_of_question(question, images, media if is_video else None, system, source)
    sample = voice.encoder.to_answer(voice.encoder.encode(row, True), True, voice.generation(generation))
    return sample.prompt.input_ids.tolist()


@contextmanager
def running(command, port, health, log, env=(), cwd=None):
    """Starts a shell's command line, and gives a client once the path `health` answers."""
    options = {"env": os.environ | {"HF_HUB_OFFLINE": "1"} | dict(env), "cwd": cwd, "process_group": 0}
    with (
        log.open("w") as file,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300) as client,
        subprocess.Popen(["bash", "-c", command], stdout=file, stderr=file, **options) as server,
    ):
        try:
            deadline = time.monotonic() + 600
            while not _answers(client, health):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
                time.sleep(0.3)
            yield client
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _answers(client, path):
    with suppress(httpx.TransportError):
        return client.get(path).status_code == 200
    return False


def posted(client, path, body):
    reply = client.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


@contextmanager
def served(model, log):
    """By `transformers serve`."""
    port = free_port()
    command = shlex.join([str(Path(sys.executable).with_name("transformers")), "serve", str(model)])
    with running(f"{command} --host 127.0.0.1 --port {port}", port, "/health", log):
        yield f"http://127.0.0.1:{port}/v1"


def vllm_python():
    """None without the environment of scripts/install_vllm_cpu.sh."""
    path = Path(os.environ.get("VLLM_VENV", ROOT / ".venv-vllm")) / "bin/python"
    return path if path.exists() else None


def rendering(command, log, cwd=None):
    """A `vllm serve` command, run as vLLM's preprocessing server, which needs no GPU."""
    port = free_port()
    start = f"{shlex.quote(str(vllm_python()))} -m vllm.entrypoints.cli.main launch render"
    command = f"{command.replace('vllm serve', start, 1)} --host 127.0.0.1 --port {port} --max-model-len 2048"
    env = {"CUDA_VISIBLE_DEVICES": "", "VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1"}
    return running(command, port, "/health", log, env | {"VLLM_NO_USAGE_STATS": "1"}, cwd)

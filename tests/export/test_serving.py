"""A merged run of published weights, under `transformers serve`, asked by OpenAI's client."""

import base64
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from chats import chat, write_rows
from commands import free_port, run_cli
from PIL import Image, ImageDraw
from published import IMAGES, published
from runs import fit

from vl_lightning import load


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


@pytest.mark.slow
def test_the_server_gives_the_answers_of_ask(tmp_path):
    from openai import OpenAI

    base, words = published(IMAGES, with_weights=True), {"red": "Rot.", "blue": "Blau."}
    for colour in words:
        picture = Image.new("RGB", (300, 200), "white")
        ImageDraw.Draw(picture).circle((150, 100), 70, colour)
        picture.save(tmp_path / f"{colour}.png")
    rows = [chat("<image>Colour?", word, images=[f"{colour}.png"]) for colour, word in words.items()]
    model = {"optimizer": {"lr": 1e-3}, "generation": {"max_new_tokens": 8}}
    fit(base, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", model, {"max_pixels": 512**2}, max_steps=5)
    assert run_cli("export", tmp_path / "run", merged := str(tmp_path / "merged"), "--merge").code == 0

    assistant = load(tmp_path / "run/adapter")
    with served(merged, tmp_path / "server.log") as url:
        client = OpenAI(base_url=url, api_key="none", http_client=httpx.Client(trust_env=False), timeout=300)
        for colour, word in words.items():
            path = tmp_path / f"{colour}.png"
            image = {"url": f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"}
            content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "Colour?"}]
            reply = client.chat.completions.create(model=merged, messages=[{"role": "user", "content": content}])
            assert reply.choices[0].message.content.strip() == assistant.ask("Colour?", path) == word

"""A merged run of published weights, under `transformers serve`, asked by OpenAI's client."""

import base64

import httpx
import pytest
from chats import chat, write_rows
from commands import run_cli
from PIL import Image, ImageDraw
from published import IMAGES, published
from runs import fit
from serving import served

from vl_lightning import load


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

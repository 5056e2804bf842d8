"""The commands of docs/laptop.md, with llama.cpp's converter and conda-forge's llama-server and Ollama."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import free_port
from gguf_models import convertible
from media_files import write_image
from PIL import Image
from serving import ODD_TEXT, ROOT, Printed, media_part, posted, running, short_run
from transformers import AutoModelForImageTextToText, AutoProcessor

pytestmark = [pytest.mark.release, pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")]

BLOCKS = re.findall(r"^```\w*\n(.*?)^```$", (ROOT / "docs/laptop.md").read_text(), re.DOTALL | re.MULTILINE)
INSTALL, CONVERT, SERVE, RESIZE, INSTALL_OLLAMA, MODELFILE, SERVE_OLLAMA, CREATE, ASK_OLLAMA = BLOCKS
QUESTION = "What is it?"
TOP = {"logprobs": True, "top_logprobs": 5}


def shell(block, folder, env):
    result = subprocess.run(["bash", "-ec", block], cwd=folder, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    """The folder of the converter's package, and the environment that the page has set up."""
    folder = tmp_path_factory.mktemp("tools")
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    path = shell(f"{INSTALL}{INSTALL_OLLAMA}echo; echo $PATH", folder, env).splitlines()[-1]
    return next(folder.glob("llama_cpp_python-*/")), {"PATH": path}


@pytest.fixture(scope="module", params=["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def export(request, tools, models, tmp_path_factory):
    return Export(request.param, models(request.param), tools[0], tmp_path_factory.mktemp(request.param))


class Export:
    """A merged run, a picture of the size that it takes, and what transformers makes of the two."""

    def __init__(self, family, small, package, folder):
        self.family = family
        self.folder = folder
        (folder / package.name).symlink_to(package)
        base = convertible(small, package / "vendor/llama.cpp", folder / "base")
        data = {"system": ODD_TEXT, "min_pixels": 256**2, "max_pixels": 512**2}
        run = short_run(base, folder, data=data)
        self.printed = Printed(run, folder / "merged")
        self.processor = AutoProcessor.from_pretrained(folder / "merged")
        self.model = AutoModelForImageTextToText.from_pretrained(folder / "merged")
        write_image(folder / "photo.png", 700, 400)
        Image.new("RGB", (700, 400), "red").save(folder / "other.png")
        with contextlib.chdir(folder):
            exec(RESIZE, {})

    @torch.no_grad()
    def stock(self, name):
        """The prompt's length, and the first token's log-probabilities."""
        content = [{"type": "image", "path": str(self.folder / name)}, {"type": "text", "text": QUESTION}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = self.processor.apply_chat_template([{"role": "user", "content": content}], **options)
        return inputs["input_ids"].shape[1], self.model(**inputs, logits_to_keep=1).logits[0, -1].log_softmax(0)

    def assert_answers_alike(self, server, prompt_tokens, likeliest, tolerance):
        length, expected = self.stock("photo.png")
        assert prompt_tokens == length
        highest, ids = expected.topk(5)
        assert likeliest[0]["token"] == self.processor.tokenizer.decode(ids[0])
        error = (torch.tensor([entry["logprob"] for entry in likeliest]) - highest).abs().max()
        of_other_picture = (self.stock("other.png")[1][ids] - highest).abs().max()
        print(f"{self.family} in {server}: {error:.3f}; another picture makes it {of_other_picture:.3f}")
        assert error < tolerance < of_other_picture


def test_llama_server_gives_the_log_probabilities_of_transformers(tools, export):
    shell(CONVERT, export.folder, tools[1])
    assert 0 < (export.folder / "model-q4.gguf").stat().st_size < (export.folder / "model.gguf").stat().st_size
    if export.family == "qwen3_vl":
        assert export.printed.llama_server == SERVE.strip()
    port = free_port()
    command = f"{export.printed.llama_server} --host 127.0.0.1 --port {port} --threads 1 --ctx-size 4096"
    with running(command, port, "/health", export.folder / "llama.log", tools[1], export.folder) as client:
        defaults = client.get("/props").json()["default_generation_settings"]["params"]
        expected = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
        assert {name: defaults[name] for name in expected} == expected
        # With no system turn, so that it is the GGUF's own.
        content = [media_part(export.folder / "sized.png"), {"type": "text", "text": QUESTION}]
        request = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        reply = posted(client, "/v1/chat/completions", request | TOP)
    likeliest = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    export.assert_answers_alike("llama.cpp", reply["usage"]["prompt_tokens"], likeliest, tolerance=0.1)


def test_ollama_gives_the_log_probabilities_of_transformers(tools, export, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    modelfile = MODELFILE.replace("You read invoices.", ODD_TEXT)
    if export.family == "qwen3_5":
        modelfile = modelfile.replace('assistant\n"""', 'assistant\n<think>\n\n</think>\n\n"""')
    if export.family == "qwen2_5_vl":
        modelfile = modelfile.replace("FROM merged", "FROM model.gguf\nFROM mmproj.gguf")
        if not (export.folder / "mmproj.gguf").exists():
            shell(CONVERT, export.folder, tools[1])
    (export.folder / "Modelfile").write_text(modelfile)
    port = free_port()
    env = tools[1] | {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(export.folder), "OLLAMA_CONTEXT_LENGTH": "2048"}
    with running(SERVE_OLLAMA, port, "/", export.folder / "ollama.log", env) as client:
        shell(CREATE, export.folder, env)
        example = {}
        with contextlib.chdir(export.folder):
            exec(ASK_OLLAMA.replace("11434", str(port)), example)
        reply = posted(client, "/api/chat", example["request"] | TOP | {"options": {"num_predict": 1}})
    likeliest = reply["logprobs"][0]["top_logprobs"]
    tolerance = 0.2 if export.family == "qwen2_5_vl" else 0.1
    export.assert_answers_alike("Ollama", reply["prompt_eval_count"], likeliest, tolerance)

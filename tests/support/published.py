"""Published models, from the Hub."""

import httpx
import pytest
from huggingface_hub import snapshot_download

IMAGES, VIDEOS = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def published(name, with_weights=False):
    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.txt"] + ["*.safetensors"] * with_weights)
    except (OSError, httpx.HTTPError) as error:
        pytest.skip(f"{name} cannot be downloaded: {str(error).splitlines()[0]}")

"""Pre-tokenized rows: batches saved with torch.save, or our own safetensors file."""

from pathlib import Path

from vl_lightning.data.frontend import Frontend
from vl_lightning.data.presets.stored import StoredPreset, write_preset
from vl_lightning.data.sample import SampleSource
from vl_lightning.errors import require

__all__ = ["is_preset", "open_preset", "write_preset"]


def is_preset(path: str) -> bool:
    return path.endswith((".pt", ".pth", ".safetensors"))


def open_preset(path: str, frontend: Frontend) -> SampleSource:
    file = Path(path).expanduser()
    require(file.is_file(), f"There is no preset file {path}. Check the path.")
    return StoredPreset(file, frontend) if file.suffix == ".safetensors" else frontend.open_batches(file)

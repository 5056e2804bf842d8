"""How an adapter knows its base, and finds it again after a move."""

import os
from pathlib import Path
from typing import Any

import xxhash

from vl_lightning.data.media.identity import identify, remembering_in
from vl_lightning.files import cache_root, digest, read_json
from vl_lightning.run_folder import RunFolder
from vl_lightning.tuning.adapter import Adapter

_PIECES = 64
_PIECE_BYTES = 1 << 16
_FOLDERS_UP = 5  # from run.set-aside-1/lightning_logs/version_0/checkpoints/NAME
_NO_MATTER = ("transformers_version", "_name_or_path")


def base_fingerprint(config: dict[str, Any], overrides: dict[str, Any], files: list[Path]) -> str:
    """Tells models apart at once, from evenly spread pieces of each weight file."""
    pieces = xxhash.xxh3_128()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_PIECE_BYTES, size // _PIECES)):
                file.seek(offset)
                pieces.update(file.read(_PIECE_BYTES))
    return digest(config, overrides, pieces.hexdigest())


def base_digest(config: dict[str, Any], overrides: dict[str, Any], files: list[Path]) -> str:
    """Changes with any one weight. A file is read once, until it changes."""
    with remembering_in(cache_root()):
        contents = [identify(str(path.resolve())).digest for path in files]
    return digest({key: value for key, value in config.items() if key not in _NO_MATTER}, overrides, contents)


def is_made_by_a_run(folder: Path) -> bool:
    """Such a model is nowhere else, and may be replaced when its run trains on."""
    run = RunFolder.around(folder)
    return run is not None and (folder in (run.result, run.base) or folder.parent == run.demo)


def path_from_run(base: Path, run: RunFolder) -> str:
    """A base that another run has made is kept in this one's folder too."""
    root = run.path.resolve()
    if is_made_by_a_run(base) and not base.is_relative_to(root):
        return run.base.name
    return os.path.relpath(base, root)


def nearby_base(adapter: Adapter) -> str | None:
    """The base at the place that it had from the run's folder, wherever that is now."""
    description = adapter.description
    if not description.base_nearby:
        return None
    folder = adapter.folder.resolve()
    for start in (folder, *folder.parents[:_FOLDERS_UP]):
        candidate = start / description.base_nearby
        if not (candidate / "config.json").is_file():
            continue
        files = [] if description.random_weights else sorted(candidate.glob("model*.safetensors"))
        config = read_json(candidate / "config.json")
        if base_fingerprint(config, description.config_overrides, files) == description.base_fingerprint:
            return str(candidate)
    return None


def pinned_revision(adapter: Adapter) -> str | None:
    return adapter.description.settings.get("base_revision") or (adapter.peft_config or {}).get("revision")

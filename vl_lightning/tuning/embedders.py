"""Telling an embedding model that others have published."""

import json
from pathlib import Path

from transformers import PretrainedConfig

from vl_lightning.errors import require
from vl_lightning.families.backbone import OUTPUT_MATRIX
from vl_lightning.files import read_json


def is_embedder(folder: Path, config: PretrainedConfig) -> bool:
    """By the files of sentence-transformers, or by having no output matrix.

    In the second case `config` is made to tie the matrix, which nothing reads, to the input's.
    """
    index = folder / "model.safetensors.index.json"
    is_tied = any(getattr(part, "tie_word_embeddings", False) for part in (config, config.text_config))
    names = read_json(index).get("weight_map") if index.is_file() and not is_tied else None
    if names and not any(OUTPUT_MATRIX in name for name in names):
        config.tie_word_embeddings = True
        config.text_config.tie_word_embeddings = True
        return True
    if not (folder / "modules.json").is_file():
        return False
    _require_our_pooling(folder)
    return True


def _require_our_pooling(folder: Path) -> None:
    """Any other would give other vectors here than where it was published."""
    for module in json.loads((folder / "modules.json").read_bytes()):
        kind = module["type"].rpartition(".")[2]
        settings = folder / module["path"] / "config.json"
        if kind == "Pooling" and settings.is_file():
            pooling = read_json(settings)
            is_last_token = pooling.get("pooling_mode") == "lasttoken" or pooling.get("pooling_mode_lasttoken")
            kind = kind if is_last_token else "pooling of another kind"
        require(
            kind in ("Transformer", "Pooling", "Normalize"),
            f"{folder} is a sentence-transformers model with {kind}, and our vectors are the last token's state. To "
            "start from its language model all the same, copy the folder without modules.json.",
        )

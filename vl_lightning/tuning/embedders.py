"""Telling an embedding model that others have published."""

from pathlib import Path

from transformers import PretrainedConfig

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
    return (folder / "modules.json").is_file()

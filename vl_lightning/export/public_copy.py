"""The files of a result or checkpoint as they may leave the machine."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from vl_lightning.checkpoint.format import EXTRAS, OPTIMIZER
from vl_lightning.errors import UserError, require
from vl_lightning.export.merge_files import list_tensors
from vl_lightning.export.public_facts import public_description, public_state
from vl_lightning.files import digest, file_digest, link_or_copy, read_json, write_json
from vl_lightning.hub import FIRST_STAGE
from vl_lightning.migrations import FORMAT_VERSION, upgraded_state
from vl_lightning.record import STATE, Record
from vl_lightning.run_folder import DESCRIPTION
from vl_lightning.tuning.adapter import (
    PEFT_CONFIG,
    Adapter,
    Description,
    read_description,
    write_description,
)
from vl_lightning.tuning.bases import base_digest, base_fingerprint, nearby_base

MODEL_FILE = re.compile(
    r"(adapter_model|heads|module|model[^/]*)\.safetensors|model\.safetensors\.index\.json|vl_lightning\.json"
    r"|((adapter|generation|tokenizer|processor|preprocessor|video_preprocessor)_)?config\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|chat_template)\.json|merges\.txt"
    r"|(modules|1_Pooling/config|sentence_bert_config|config_sentence_transformers)\.json"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
"""A merge also copies whatever other small files lie beside its base."""
PAPERS = re.compile(r"README\.md|(LICENSE|NOTICE)[^/]*")
_WHERE_IT_CAME_FROM = re.compile(r"(name_or_path|_file|_dir|_path)$")


def write_public_copy(folder: Path, target: Path) -> list[str]:
    """Fills the new folder `target`, and returns notes for the user."""
    _copy_files(folder, target)
    local = read_description(folder / DESCRIPTION)
    description = public_description(local)
    notes = []
    is_checkpoint = (target / STATE).is_file()
    if Adapter.is_at(folder) and not description.base and not is_checkpoint:
        if base := _first_stage(folder):
            write_public_copy(base, target / FIRST_STAGE)
            description = _on_copied_base(description, base, target / FIRST_STAGE)
        else:
            notes.append("Its base is a local folder, which is not uploaded or named. Load it with `base=`.")
    write_description(target, description)
    if (target / PEFT_CONFIG).is_file():
        config = read_json(target / PEFT_CONFIG) | {"base_model_name_or_path": description.base or None}
        write_json(target / PEFT_CONFIG, config)
    if is_checkpoint:
        _rewrite_checkpoint(target, local)
    return notes


def _copy_files(folder: Path, target: Path) -> None:
    record = Record(folder)
    listed = record.listed()
    changed = [name for name in record.changed() if _is_needed(name)]
    require(
        not changed,
        f"{folder} is not uploaded, as {', '.join(changed[:5])} in it is not as we wrote it. Restore that, or export "
        "a checkpoint to a new folder with --push.",
    )
    require(
        DESCRIPTION in listed,
        f"{folder} is not uploaded, as no record tells which of its files are ours. Export it with --push.",
    )
    for name in listed:
        if not (_is_needed(name) or PAPERS.fullmatch(name)):
            continue
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(folder / name, target / name)  # so the files below are replaced, never written into
        if name.endswith("config.json"):
            config = read_json(target / name)
            if (public := _without_origins(config)) != config:
                write_json(target / name, public)


def _is_needed(name: str) -> bool:
    return bool(MODEL_FILE.fullmatch(name) or re.fullmatch(r"[^/]+\.safetensors", name) or name == STATE)


def _without_origins(config: dict[str, Any]) -> dict[str, Any]:
    """transformers and PEFT note the paths that they have loaded from."""
    return {
        key: _without_origins(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (isinstance(value, str) and _WHERE_IT_CAME_FROM.search(key))
    }


def _first_stage(folder: Path) -> Path | None:
    """A base that a run has made and keeps in its folder."""
    adapter = Adapter.open(folder)
    if adapter.description.base_nearby != FIRST_STAGE:
        return None
    base = nearby_base(adapter)
    if base is None:
        raise UserError(f"{folder} is not uploaded: its base, {FIRST_STAGE}/ in its run, is gone or changed.")
    return Path(base) if Record(Path(base)).knows(Path(base) / DESCRIPTION) else None


def _on_copied_base(description: Description, base: Path, copy: Path) -> Description:
    description = replace(description, base_nearby=FIRST_STAGE)
    config = read_json(copy / "config.json")
    if config == read_json(base / "config.json"):
        return description
    contents = (config, description.config_overrides, sorted(base.glob("model*.safetensors")))
    return replace(description, base_fingerprint=base_fingerprint(*contents), base_digest=base_digest(*contents))


def _rewrite_checkpoint(target: Path, description: Description) -> None:
    state = public_state(upgraded_state(read_json(target / STATE), target / STATE), description)
    extras = list_tensors(target / EXTRAS) if (target / EXTRAS).is_file() else {}
    if any(name.startswith("objective.") for name in extras):  # it may be answers that were sampled for the rows
        (target / EXTRAS).unlink()
        (target / OPTIMIZER).unlink(missing_ok=True)
        state["optimizer_numbers"] = None
    files = {path.name: file_digest(path) for path in sorted(target.iterdir()) if path.name != STATE}
    state |= {"format_version": FORMAT_VERSION, "files": files}
    write_json(target / STATE, state | {"checksum": digest(state)})

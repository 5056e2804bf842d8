"""Merges an adapter into its base on disk, a few rows at a time."""

import copy
import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoTokenizer

from vl_lightning.errors import UserError, require
from vl_lightning.export.merge_edits import OUTPUT_WEIGHT, Edit, input_weight, read_edits
from vl_lightning.export.merge_files import Stored, list_tensors, write_shard
from vl_lightning.export.merge_places import Place, find_places
from vl_lightning.export.rounding import NARROW, Rounding
from vl_lightning.files import read_json, seed_of, write_json
from vl_lightning.record import RECORD
from vl_lightning.tuning.adapter import DESCRIPTION, PEFT_CONFIG, Adapter
from vl_lightning.tuning.spec import ModelSpec

INDEX = "model.safetensors.index.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "LICENSE*", "NOTICE*", "additional_chat_templates/*.jinja")


def merge_into(spec: ModelSpec, out: Path, as_float32: bool = False) -> list[str]:
    """Fills the empty folder `out` with the base's files, with `spec.adapter` merged in. Returns notes for the user."""
    adapter = adapter_of(spec)
    require(
        not spec.random_weights,
        "This adapter was trained on random weights, which exist nowhere on disk, so it cannot be merged. "
        "Export it without --merge, or train from a saved model.",
    )
    require(
        not getattr(spec.config, "quantization_config", None),
        f"{spec.name} is stored quantized, so nothing can be merged into it. Give the unquantized model with --base.",
    )
    shards = _shards(spec)
    stored = {name: tensor for shard in shards for name, tensor in list_tensors(shard).items()}
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(copy.deepcopy(spec.config))
    places = find_places(model, stored)
    edits = read_edits(adapter, model)

    changes: dict[str, Any] = {}
    matrices = (input_weight(model), OUTPUT_WEIGHT)
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    stays_tied = tied and _settle_tie(matrices[0], edits, places, stored, is_peft=adapter.peft_config is not None)
    if tied and not stays_tied:
        changes["tie_word_embeddings"] = False
    homeless = sorted(edits.keys() - {place.parameter for place in places.values()})
    require(
        not homeless,
        f"The adapter changes {', '.join(homeless[:3])}, which the weight files of {spec.name} do not hold. "
        "Check that none of them is missing, or give the right model with --base.",
    )

    written = dict(stored)
    if as_float32:
        written |= {name: replace(item, dtype_name="F32") for name, item in stored.items() if item.dtype in NARROW}
        changes["dtype"] = "float32"
    rounding = Rounding()
    base_size = spec.config.get_text_config().vocab_size
    if (size := _vocabulary_size(adapter, [edits[name] for name in matrices if name in edits], base_size)) != base_size:
        changes["vocab_size"] = size
        for name, place in places.items():
            if place.parameter in matrices:
                written[name] = replace(written[name], shape=(size, *stored[name].shape[1:]))

    def blocks_of(name: str) -> Iterator[Tensor]:
        edit = edits.get(places[name].parameter) if name in places else None
        for rows in written[name].blocks():
            base = stored[name].read(rows)
            if edit is None:
                yield base.to(written[name].dtype)
                continue
            exact = edit.apply(stored[name], places[name], rows)
            # A tied pair of matrices must round alike.
            parameter = matrices[0] if stays_tied and places[name].parameter in matrices else name
            block = rounding.apply(exact, base, written[name].dtype, seed_of(parameter, rows.start))
            if not block.isfinite().all():
                raise UserError(f"Merging gives NaN or infinity in {name}. Use a checkpoint from before it diverged.")
            yield block

    _write_small_files(spec, out, changes)
    for shard in shards:
        write_shard(out / shard.name, {name: t for name, t in written.items() if t.path == shard}, blocks_of)
    if changes and (out / INDEX).is_file():
        weight_map = {name: tensor.path.name for name, tensor in sorted(written.items())}
        total_size = sum(tensor.nbytes for tensor in written.values())
        write_json(out / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
    return rounding.notes()


def adapter_of(spec: ModelSpec) -> Adapter:
    if spec.adapter is None:
        raise UserError(f"{spec.name} is a whole model already. Give an adapter or checkpoint folder.")
    return spec.adapter


def extended_tokenizer(spec: ModelSpec) -> Any:
    """The adapter's tokenizer if it has tokens that the base's lacks, else None."""
    adapter = adapter_of(spec)
    if adapter.description.new_tokens:
        return spec.processor(list(adapter.description.new_tokens)).tokenizer
    folders = (adapter.folder, spec.folder)
    if not all((folder / TOKENIZER_CONFIG).is_file() for folder in folders):
        return None
    try:  # a stock PEFT adapter records added tokens only in the tokenizer saved beside it
        saved, base = (AutoTokenizer.from_pretrained(folder, trust_remote_code=False) for folder in folders)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer of {adapter.folder} or of its base: {error}") from error
    return saved if saved.get_vocab().keys() - base.get_vocab().keys() else None


def _shards(spec: ModelSpec) -> list[Path]:
    files = spec.weight_files()
    index = files[0].with_name(INDEX)
    listed = read_json(index).get("weight_map", {}).values() if index.is_file() else []
    # Like transformers, prefer a single file to an index. The index may list files with other names.
    if not listed or index.with_name("model.safetensors") in files:
        return files
    return [index.parent / name for name in sorted(set(listed))]


def _settle_tie(
    input_name: str, edits: dict[str, Edit], places: dict[str, Place], stored: dict[str, Stored], is_peft: bool
) -> bool:
    """Says whether the input and output matrices stay equal. If not, the output gets a tensor of its own."""
    embedding = edits.get(input_name, Edit())
    output = edits.pop(OUTPUT_WEIGHT, Edit())
    output.token_rows = output.token_rows or embedding.token_rows
    if not is_peft:  # PEFT trains a copy of a module, which breaks the tie; plain training keeps it
        output.whole = output.whole or embedding.whole
    stays_tied = embedding.equals(output)
    names = {place.parameter: name for name, place in places.items()}
    if not stays_tied and OUTPUT_WEIGHT not in names and input_name in names:
        stored[OUTPUT_WEIGHT] = stored[names[input_name]]
        places[OUTPUT_WEIGHT] = Place(OUTPUT_WEIGHT)
    if not stays_tied or OUTPUT_WEIGHT in names:
        edits[OUTPUT_WEIGHT] = output
    return stays_tied


def _vocabulary_size(adapter: Adapter, matrices: list[Edit], base_size: int) -> int:
    trained = [edit.whole.length for edit in matrices if edit.whole]
    ids = [*adapter.description.new_tokens.values(), *(token for edit in matrices for token in edit.token_rows)]
    return max((trained or [base_size]) + [token + 1 for token in ids])


def _write_small_files(spec: ModelSpec, out: Path, changes: dict[str, Any]) -> None:
    for path in {path for pattern in _SMALL_FILES for path in spec.folder.glob(pattern) if path.is_file()}:
        if path.name not in (DESCRIPTION, RECORD, PEFT_CONFIG, "pytorch_model.bin.index.json"):
            target = out / path.relative_to(spec.folder)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
    if (tokenizer := extended_tokenizer(spec)) is not None:
        tokenizer.save_pretrained(out)
    if changes or spec.config_overrides:
        config = json.loads(spec.config.to_json_string()) if spec.config_overrides else read_json(out / "config.json")
        # Older configs hold the text model's settings at the top level, instead or as well.
        config.get("text_config", config).update(changes)
        config.update({key: value for key, value in changes.items() if key in config or key != "vocab_size"})
        write_json(out / "config.json", config)

"""Turns an adapter or checkpoint into a folder to serve or share."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from vl_lightning.checkpoint.weights import StoredWeights, find_model, find_weights, weights_in
from vl_lightning.errors import UserError, require
from vl_lightning.export.card import add_serving, write_card
from vl_lightning.export.merge import adapter_of, merge_into
from vl_lightning.export.merge_files import list_tensors
from vl_lightning.export.processor_files import asking_of, write_processor_files
from vl_lightning.export.sentence_transformers import write_sentence_transformers
from vl_lightning.export.serving import Instructions, Serving
from vl_lightning.files import digest, file_digest, link_or_copy, locked, write_json
from vl_lightning.record import Record, recorded_folder
from vl_lightning.run_folder import RunFolder
from vl_lightning.tuning.adapter import (
    HEADS,
    OWN,
    PEFT_CONFIG,
    WEIGHTS,
    Adapter,
    Description,
    weights_hash,
    write_description,
)
from vl_lightning.tuning.bases import is_made_by_a_run
from vl_lightning.tuning.spec import ModelSpec


def export(
    source: Path,
    out: Path,
    merge: bool = False,
    base: str | None = None,
    as_float32: bool = False,
    may_be_done: bool = False,
) -> list[str]:
    """Writes `out` whole or not at all, and returns notes for the user.

    With `may_be_done`, an `out` that is this very export already is left as it is.
    """
    source = source.expanduser()
    as_given = out.expanduser()
    out = as_given.resolve()
    require(source.is_dir(), f"There is no folder {source}. Give a run, adapter or checkpoint folder.")
    require(merge or not as_float32, "--float32 needs --merge. An adapter is in float32 as it is.")
    weights = find_weights(source)
    folder = weights.folder
    if may_be_done and not as_float32 and _is_export_of(weights, out, merge or not Adapter.is_at(folder)):
        return []
    is_free = not out.exists() or out.is_dir() and not any(out.iterdir())
    require(is_free, f"{out} exists and is not an empty folder. Give a new folder, or remove it first.")
    is_whole = not Adapter.is_at(folder) and (folder / "config.json").is_file()
    if is_whole:
        require(folder != source and Record(folder).listed(), f"{folder} is a whole model already; use it as it is.")
        require(not (base or as_float32), f"{folder} is a whole model. For --base or --float32, give a checkpoint.")
        spec = ModelSpec(str(folder))
    else:
        Adapter.open(folder)
        spec = ModelSpec(str(folder), base=base and find_model(base), base_key="--base")
        if not (merge and base and spec.inherited.base_is_quantized):  # that needs the unquantized model
            spec.require_trained_base()
    notes = list(weights.notes)
    if weights.step:
        notes.append(f"Took {weights.name}.")
    try:
        with recorded_folder(out) as draft:
            if is_whole:
                return notes + _copy_whole(spec, draft, as_given)
            description = spec.inherited if merge else _with_base_near(spec, out, draft)
            return notes + write_result(spec, draft, merge, description, as_float32, final_place=as_given)
    except UserError:
        raise
    except Exception as error:
        if not isinstance(error, OSError) and "(os error" not in str(error):  # tokenizers raises a bare Exception
            raise
        raise UserError(f"Cannot write {out}: {error}. Free some space, or give a folder elsewhere.") from error


def _is_export_of(weights: StoredWeights, out: Path, is_whole: bool) -> bool:
    record = Record(out)
    if not record.listed() or record.changed():
        return False
    return weights_in(out).hash == weights.hash != "" and Adapter.is_at(out) != is_whole


def _copy_whole(spec: ModelSpec, folder: Path, final_place: Path) -> list[str]:
    """The result of a run without LoRA. If the user has edited any of it, the copy is as they left it."""
    copy_recorded(spec.folder, folder)
    asking = asking_of(spec, spec.inherited)
    if asking is None:
        return []
    serving = Serving(spec, spec.inherited, asking, is_whole=True)
    if not Record(spec.folder).changed():
        write_processor_files(asking, folder)
        add_serving(folder, serving.public_instructions())
    return serving.instructions(final_place).lines()


def _with_base_near(spec: ModelSpec, out: Path, draft: Path) -> Description:
    """A base that a run has made, such as the merge of a first stage, goes along."""
    if spec.revision:
        return replace(spec.inherited, base_nearby="")
    if not is_made_by_a_run(spec.folder):
        return replace(spec.inherited, base_nearby=os.path.relpath(spec.folder, out))
    inside = RunFolder(draft).base
    copy_recorded(spec.folder, inside)
    Record(inside).note_all()
    return replace(spec.inherited, base_nearby=inside.name)


def copy_recorded(source: Path, target: Path) -> None:
    """A model's files, without what the user has added. Where no record tells which those are, all of them."""
    record = Record(source)
    names = record.listed() + record.changed() or [path.name for path in source.iterdir() if path.is_file()]
    for name in names:
        if (source / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            copy = link_or_copy if name.startswith("model") and name.endswith(".safetensors") else shutil.copyfile
            copy(source / name, target / name)


def merged_base(spec: ModelSpec, folder: Path) -> ModelSpec:
    """Merges `spec.adapter` into `folder` once, for all ranks and later resumes, to be the base of a new adapter."""
    require(spec.adapter, f"model.merge_adapter is set, but {spec.name} is not an adapter.")
    spec.require_trained_base()
    source = digest(spec.fingerprint, file_digest(adapter_of(spec).folder / WEIGHTS))
    marker = folder / "merged_from.txt"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder.with_name(f".{folder.name}.lock")) as is_alone:
        if not folder.exists():
            with recorded_folder(folder, contested=not is_alone) as draft:
                write_result(spec, draft, True, spec.inherited)
                (draft / marker.name).write_text(source)
    require(
        marker.is_file() and marker.read_text() == source,
        f"{folder} is not the merge of {adapter_of(spec).folder}. Use another trainer.default_root_dir.",
    )
    merged = ModelSpec(str(folder))
    merged.merged_from = [spec.folder, spec.weights_folder]
    return merged


def write_result(
    spec: ModelSpec,
    folder: Path,
    merge: bool,
    description: Description,
    as_float32: bool = False,
    final_place: Path | None = None,
) -> list[str]:
    """Fills the empty `folder` with `spec.adapter`, merged or not, and returns notes for the user.

    With the `final_place` that the folder is to move to, the notes also say how to serve it.
    """
    adapter = adapter_of(spec)
    notes = []
    if description.heads:
        list_tensors(adapter.folder / HEADS)  # a missing or cut file is not to be passed on
        shutil.copyfile(adapter.folder / HEADS, folder / HEADS)
        notes.append(f"transformers and vLLM ignore the task heads in {HEADS}; vl_lightning.load reads them.")
    if (adapter.folder / OWN).is_file():
        shutil.copyfile(adapter.folder / OWN, folder / OWN)
    if merge:
        require(not spec.stored_quantization, f"{spec.name} is stored quantized. Merge into the full model: --base.")
        notes += merge_into(spec, folder, as_float32)
        write_description(folder, _of_whole_model(description, spec))
        if description.quantization or description.base_is_quantized:
            notes.append(
                "This was trained on a quantized base and is merged into the unquantized weights, so its outputs "
                "differ from training's. Evaluate the merged model."
            )
    else:
        shutil.copyfile(adapter.folder / WEIGHTS, folder / WEIGHTS)
        if adapter.peft_config is not None:
            on_base = {"base_model_name_or_path": spec.name, "revision": spec.revision}
            write_json(folder / PEFT_CONFIG, adapter.peft_config | on_base)
        write_description(folder, replace(description, base=spec.name, hash=weights_hash(adapter.folder)))
    asking = asking_of(spec, description)
    if asking is None:
        write_card(folder, adapter, spec.name, merge, Instructions())
        return [*notes, f"{spec.name} has no processor, so the result has none."]
    write_processor_files(asking, folder)
    if merge:
        notes += write_sentence_transformers(spec, description, folder)
    serving = Serving(spec, description, asking, is_whole=merge)
    write_card(folder, adapter, spec.name, merge, serving.public_instructions())
    return notes + serving.instructions(final_place).lines() if final_place else notes


def _of_whole_model(description: Description, spec: ModelSpec) -> Description:
    """It has no base. Without a parent, the base is what a reference starts from."""
    was_quantized = description.quantization or description.base_is_quantized
    return replace(
        description,
        calibration={} if was_quantized else description.calibration,  # the merged model has other probabilities
        base="",
        base_nearby="",
        base_fingerprint="",
        base_digest="",
        base_is_quantized=False,
        config_overrides={},
        quantization="",
        hash=weights_hash(spec.weights_folder),
        parent=description.parent or {"folder": spec.name, "revision": spec.revision, "is_base": True},
    )

"""The checkpoint folder: an adapter, the optimizer's state by parameter name, and state.json."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vl_lightning.configured import is_same
from vl_lightning.errors import UserError, require
from vl_lightning.files import atomic_folder, digest, file_digest, read_json, write_json
from vl_lightning.migrations import FORMAT_VERSION, NewerFormat, upgraded_state, version_of
from vl_lightning.record import STATE, retire
from vl_lightning.run_folder import STEP_FOLDER
from vl_lightning.tuning.adapter import (
    HEAD_PREFIX,
    OWN_PREFIX,
    Adapter,
    Description,
    own_tensors,
    read_tensors,
    write_adapter,
    write_tensors,
)

OPTIMIZER = "optimizer.safetensors"
EXTRAS = "extras.safetensors"


@dataclass
class Snapshot:
    """A checkpoint in memory, with whole tensors. It knows nothing of strategies."""

    weights: dict[str, Tensor]
    peft_config: dict[str, Any] | None
    description: Description
    optimizer: dict[str, dict[str, Any]] | None
    """Each parameter's state. None in a checkpoint of weights only."""
    state: dict[str, Any]
    extras: dict[str, Tensor] = field(default_factory=dict)
    """The state of the objective and of weight averaging, and the rows' losses."""


def write_checkpoint(folder: Path, snapshot: Snapshot) -> None:
    for name, weight in snapshot.weights.items():
        may_hold_a_mask = name.startswith((HEAD_PREFIX, OWN_PREFIX))  # with -inf in it
        require(may_hold_a_mask or weight.isfinite().all(), f"{name} is not finite. Lower model.optimizer.lr.")
    with atomic_folder(folder, retire=retire) as draft:
        write_adapter(draft, snapshot.weights, snapshot.peft_config, snapshot.description)
        numbers = None
        if snapshot.optimizer is not None:
            entries = {
                f"{name}:{key}": item for name, state in snapshot.optimizer.items() for key, item in state.items()
            }
            write_tensors(draft / OPTIMIZER, {name: item for name, item in entries.items() if isinstance(item, Tensor)})
            numbers = {name: item for name, item in entries.items() if not isinstance(item, Tensor)}
        if snapshot.extras:
            write_tensors(draft / EXTRAS, snapshot.extras)
        files = {path.name: file_digest(path) for path in sorted(draft.iterdir())}
        state = snapshot.state | {"format_version": FORMAT_VERSION, "optimizer_numbers": numbers, "files": files}
        state = json.loads(json.dumps(state, default=_to_json))
        write_json(draft / STATE, state | {"checksum": digest(state)})


def read_state(folder: Path) -> dict[str, Any]:
    """Raises UserError unless every file is as it was written."""
    require(
        (folder / STATE).is_file(),
        f"{folder} is not a checkpoint folder: it has no {STATE}. To start from an adapter, give it as "
        "model.name_or_path.",
    )
    state = read_json(folder / STATE)
    version_of(state.get("format_version"), folder / STATE)
    require(state.pop("checksum", None) == digest(state), f"{folder / STATE} is damaged: its checksum is wrong.")
    for name, expected in state["files"].items():
        require((folder / name).is_file(), f"{folder / name} is missing.")
        require(file_digest(folder / name) == expected, f"{folder / name} is damaged: its checksum is wrong.")
    return upgraded_state(json.loads(json.dumps(state), object_hook=_from_json), folder / STATE)


def read_checkpoint(folder: Path) -> Snapshot:
    state = read_state(folder)
    adapter = Adapter.open(folder)
    optimizer: dict[str, dict[str, Any]] | None = None
    if state["optimizer_numbers"] is not None:
        optimizer = {}
        for entry, value in (read_tensors(folder / OPTIMIZER) | state["optimizer_numbers"]).items():
            name, _, key = entry.rpartition(":")
            optimizer.setdefault(name, {})[key] = value
    weights = adapter.tensors() | own_tensors(folder)
    extras = read_tensors(folder / EXTRAS) if EXTRAS in state["files"] else {}
    return Snapshot(weights, adapter.peft_config, adapter.description, optimizer, state, extras)


def require_same_run(state: dict[str, Any], identity: dict[str, Any], where: object) -> None:
    now = json.loads(json.dumps(identity))
    then = state["identity"]
    changes = [
        f"  {key} changed" + ("" if key.startswith("the ") else f": it was {then[key]}, and is {value}")
        for key, value in now.items()
        if key in then and not is_same(then[key], value)
    ]
    require(
        not changes,
        f"Cannot resume from {where}:\n" + "\n".join(changes) + "\nUndo that, or start a new run in another "
        "trainer.default_root_dir. To start it from these weights, give the checkpoint as model.name_or_path.",
    )


def require_optimizer_state(state: dict[str, Any], where: object) -> None:
    require(
        state["optimizer_numbers"] is not None,
        f"{where} holds weights only, so the run cannot resume from it. To train on from its weights, give it as "
        "model.name_or_path, with another trainer.default_root_dir.",
    )


def step_folder(checkpoints: Path, step: int) -> Path:
    return checkpoints / f"step-{step:06d}"


def step_folders(checkpoints: Path) -> dict[int, Path]:
    """Oldest first."""
    found = ((STEP_FOLDER.fullmatch(path.name), path) for path in checkpoints.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def newest_whole(folders: Sequence[Path]) -> tuple[Path | None, list[str]]:
    """The last of these checkpoints that is whole, and what is wrong with each after it."""
    faults: list[str] = []
    for folder in reversed(folders):
        try:
            read_state(folder)
            return folder, faults
        except NewerFormat:
            raise
        except UserError as error:
            faults.append(f"{folder.name} is damaged and is passed over: {error}")
    return None, faults


def _to_json(value: Any) -> Any:
    """Callbacks such as Lightning's ModelCheckpoint keep small tensors and paths in their state."""
    if isinstance(value, Tensor):
        return {"tensor": value.tolist(), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, Path):
        return str(value)
    raise UserError(
        f"A callback or optimizer keeps a {type(value).__name__} in its state; only JSON values can be saved."
    )


def _from_json(value: dict[str, Any]) -> Any:
    if value.keys() == {"tensor", "dtype"}:
        return torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"]))
    return value

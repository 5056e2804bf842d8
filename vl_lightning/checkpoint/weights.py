"""Which weights a folder stands for. Every command, and Python, asks here."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vl_lightning.checkpoint.format import newest_whole, read_state, step_folder
from vl_lightning.errors import UserError, require
from vl_lightning.files import read_json
from vl_lightning.record import STATE
from vl_lightning.run_folder import DESCRIPTION, RunFolder
from vl_lightning.tuning.adapter import WEIGHTS, Adapter, description_in, weights_hash


@dataclass(frozen=True)
class Weights:
    name: str
    """For people."""
    run: str = ""
    step: int = 0
    hash: str = ""
    """These three are their identity. A base has no hash."""

    def identity(self) -> dict[str, str | int]:
        return {"run": self.run, "step": self.step, "hash": self.hash}


@dataclass(frozen=True, kw_only=True)
class StoredWeights(Weights):
    folder: Path
    notes: tuple[str, ...] = ()
    """Why these were chosen, where that is not plain."""


def find_weights(folder: Path) -> StoredWeights:
    """A run's result, or the weights of a model's folder."""
    is_whole_model = (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))
    is_model = is_whole_model or (folder / WEIGHTS).is_file()
    run = RunFolder(folder)
    if not is_model and (result := result_of(run)):
        return result
    require(is_model or not run.is_in_use, f"The run in {folder} has saved no weights yet. Run `fit` on it first.")
    return weights_in(folder)


def find_model(name: str) -> str:
    """For a setting that takes a Hub id, a model's folder or a run's."""
    path = Path(name).expanduser()
    if not path.is_dir():
        return name
    folder = find_weights(path).folder
    return name if folder == path else str(folder)


def weights_in(folder: Path) -> StoredWeights:
    description = description_in(folder)
    is_adapter = Adapter.is_at(folder)
    if not (is_adapter or description.step):
        return StoredWeights(f"the base model {folder}, with no training", folder=folder)
    name = f"the trained weights in {folder}"
    if description.step:
        name += f" (step {description.step})"
    content = weights_hash(folder) if is_adapter else description.hash
    return StoredWeights(name, description.run, description.step, content, folder=folder)


def result_of(run: RunFolder) -> StoredWeights | None:
    """adapter/, unless the checkpoints have gone past it. Then their best, or without one their newest."""
    newest, faults = newest_checkpoint(run)
    written = weights_in(run.result) if (run.result / DESCRIPTION).is_file() else None
    if newest is None:
        require(written or not faults, "\n".join([*faults, f"No checkpoint in {run.checkpoints} is whole."]))
        return written and replace(written, notes=tuple(faults))
    state = read_state(newest)
    best = newest.with_name(state["best"]) if state["best"] else None
    if written and _is_up_to_date(written, newest, best):
        return replace(written, notes=tuple(faults))
    if best is None:
        note = f"The run has not written its result. Its newest checkpoint is {newest.name}."
        return replace(weights_in(newest), notes=(*faults, note))
    if written and written.run == weights_in(newest).run != "" and best == step_folder(run.checkpoints, written.step):
        return written
    try:
        read_state(best)
    except UserError as error:
        remedy = f"Restore it, or name other weights, such as {newest}."
        raise UserError(f"The run's result is its best checkpoint, and that is lost: {error}\n{remedy}") from error
    note = f"The run has not written its result. Its best checkpoint is {best.name}."
    return replace(weights_in(best), notes=(*faults, note))


def newest_checkpoint(run: RunFolder) -> tuple[Path | None, list[str]]:
    """Ours or Lightning's; and what is wrong with each newer one."""
    folders = [folder for folder in run.checkpoint_folders() if ".set-aside-" not in folder.name]
    return newest_whole(sorted(folders, key=_age))


def _age(folder: Path) -> tuple[float, bool]:
    """Of two checkpoints of one step, the one after its validation knows more."""
    with suppress(UserError, KeyError, TypeError):
        state = read_json(folder / STATE)
        return float(state["step"]), not state["validation_due"]
    return float("inf"), False


def _is_up_to_date(written: StoredWeights, newest: Path, best: Path | None) -> bool:
    latest = weights_in(newest)
    if written.run != latest.run:
        return False
    if written.run:
        return description_in(written.folder).run_steps >= latest.step
    # Without a run's name, only the weights themselves tell.
    saved = [latest, *([weights_in(best)] if best and best.is_dir() else [])]
    return any(written.step == other.step and written.hash in ("", other.hash) for other in saved)

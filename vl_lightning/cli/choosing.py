"""Which weights a command takes."""

from pathlib import Path

from jsonargparse import Namespace

from vl_lightning.checkpoint.weights import StoredWeights, find_weights, result_of
from vl_lightning.cli.saved_config import kept_start, read_config
from vl_lightning.console import say
from vl_lightning.errors import require
from vl_lightning.run_folder import RunFolder
from vl_lightning.training.checkpointer import Checkpointer
from vl_lightning.training.history import has_training
from vl_lightning.tuning.adapter import Adapter, description_in
from vl_lightning.tuning.bases import nearby_base, pinned_revision


def checkpoint_to_resume(given: str | None, run: RunFolder) -> Path | None:
    if given == "best":
        return Checkpointer.best_in(run.path)
    if given and given != "last":
        folder = Path(given).expanduser()
        return Checkpointer.newest(folder) or folder
    newest = Checkpointer.newest(run.path)
    if given and not newest:
        say(f"--ckpt_path is last, and {run.checkpoints} has no checkpoint. Training starts from the beginning.")
    return newest


def start_as_before(model: Namespace, run: RunFolder, checkpoint: Path) -> None:
    """A run goes on from what it began with, even if that has moved, trained on or got a new commit since."""
    adapter = Adapter.open(checkpoint)
    if _started_from(run) == model.name_or_path and adapter.description.parent:
        start = kept_start(run)
        if model.base and Path(model.base).is_dir() and start.get("name_or_path") == str(run.start):
            del start["base"]
        for key, value in start.items():
            model[key] = value
    if adapter.description.base == model.name_or_path and not model.revision:
        model.revision = pinned_revision(adapter)


def score_chosen_weights(model: Namespace, given: str | None, run: RunFolder, is_named_by_flag: bool) -> None:
    """Makes `model` name the weights to score: --ckpt_path, else trained ones that it names, else the run's result."""
    weights = _weights_to_score(model, given, run, is_named_by_flag)
    if weights is None:
        return
    for note in weights.notes:
        say(note)
    if Adapter.is_at(weights.folder):
        model.base = _base_for(Adapter.open(weights.folder), model, is_named_by_flag)
    else:
        model.base = None
        model.config_overrides = {}
    model.name_or_path = str(weights.folder)
    model.merge_adapter = False
    model.revision = None


def _weights_to_score(
    model: Namespace, given: str | None, run: RunFolder, is_named_by_flag: bool
) -> StoredWeights | None:
    if given:
        return find_weights(_named_folder(given, run))
    folder = Path(model.name_or_path).expanduser()
    named = find_weights(folder) if folder.is_dir() else None
    if named and not (named.hash or named.step):
        named = None
    if named and is_named_by_flag and not model.merge_adapter:
        return named
    result = result_of(run)
    began_from_it = _started_from(run) == model.name_or_path
    if named and result:
        began_from_it |= description_in(result.folder).parent.get("hash") == named.hash
    if named and not (began_from_it or model.merge_adapter):
        return named
    require(
        result or not has_training(run) or is_named_by_flag,
        f"The run in {run.path} has saved no weights yet. Run `fit` on it, or name weights with --ckpt_path.",
    )
    return result


def _named_folder(given: str, run: RunFolder) -> Path:
    if given == "best":
        return Checkpointer.best_in(run.path)
    if given != "last":
        folder = Path(given).expanduser()
        if not RunFolder.holds_weights(folder) and not RunFolder(folder).is_in_use:
            Adapter.open(folder)  # says what it lacks
        return folder
    newest = Checkpointer.newest(run.path)
    missing = f"--ckpt_path is last, and {run.checkpoints} has no checkpoint."
    require(newest, f"{missing} Check trainer.default_root_dir, or leave --ckpt_path out.")
    return Path(newest or "")


def _base_for(adapter: Adapter, model: Namespace, is_named_by_flag: bool) -> str | None:
    """The one that the settings name serves where the adapter's has moved."""
    folder = Path(model.name_or_path).expanduser()
    if model.merge_adapter:
        return None
    if not (folder / "config.json").is_file() or Adapter.is_at(folder):
        return model.base
    is_found = (
        nearby_base(adapter) or Path(adapter.description.base).is_absolute() and Path(adapter.description.base).is_dir()
    )
    return None if is_found and not is_named_by_flag else model.name_or_path


def _started_from(run: RunFolder) -> str | None:
    return (read_config(run.config) or {}).get("model", {}).get("name_or_path")

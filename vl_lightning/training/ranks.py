"""Makes sure that all ranks do the same work, in the same folder."""

import dataclasses
import json
import re
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelSummary, ProgressBar

from vl_lightning.batching.pace import run_seed
from vl_lightning.datamodule import VLDataModule
from vl_lightning.errors import UserError, require
from vl_lightning.files import code_digest, digest, file_digest
from vl_lightning.strategies.link import LinkWatch
from vl_lightning.strategies.placement import failing_together, from_every_rank
from vl_lightning.tuning.adapter import WEIGHTS

if TYPE_CHECKING:
    from vl_lightning.module import VLModule

# Each node may have its own. Of a path, what lies there is compared.
_OF_A_NODE = {
    "model": ("name_or_path", "base", "revision", "predictions_path"),
    "data": ("train", "val", "test", "predict", "processor_path", "cache_dir", "feature_cache_gb", "num_workers"),
    "source": ("path", "media_root"),
}
_TRAINER_KEYS = (
    *("max_steps", "max_epochs", "min_steps", "min_epochs", "precision", "accumulate_grad_batches"),
    *("gradient_clip_val", "gradient_clip_algorithm", "val_check_interval", "check_val_every_n_epoch"),
    *("limit_train_batches", "limit_val_batches", "limit_test_batches", "limit_predict_batches"),
    "num_sanity_val_steps",
)
_SECONDS_TO_SHOW = 10  # for a new file to show on the other nodes
_MOST_LISTED = 8
_ADDRESS = re.compile(" at 0x[0-9a-f]+")  # in the text of an object, and each process's own


class RankCheck(Callback):
    """Lightning calls its `setup` after the data's, and before the module's."""

    def __init__(self) -> None:
        self._watch: LinkWatch | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        data = getattr(trainer, "datamodule", None)
        if trainer.world_size == 1 or not isinstance(data, VLDataModule):
            return
        name = from_every_rank(uuid.uuid4().hex)[0]
        if trainer.num_nodes > 1:
            self._watch = LinkWatch(name, trainer.global_rank, trainer.world_size)
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            _require_shared(Path(trainer.default_root_dir) / f".vl_lightning.shared-{name}", trainer.is_global_zero)
        facts = {"the command": stage, "the version of vl_lightning": code_digest()}
        require_agreement(facts | _model_facts(cast("VLModule", module)) | _data_facts(data, stage) | _pace(trainer))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """By now Lightning has read the checkpoint."""
        if trainer.world_size > 1:
            weights = Path(trainer.ckpt_path) / WEIGHTS if trainer.ckpt_path else None
            require_agreement({"the checkpoint (ckpt_path)": weights and weights.is_file() and file_digest(weights)})

    on_test_start = on_predict_start = on_fit_start

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_fit_start(trainer, module)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._stop_watching(is_done=True)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._stop_watching(is_done=isinstance(exception, SystemExit))

    def _stop_watching(self, is_done: bool) -> None:
        if self._watch:
            self._watch.stop(is_done)
            self._watch = None


def require_agreement(facts: Mapping[str, Any]) -> None:
    """All ranks call this, and all raise UserError if one differs from rank 0."""
    flat = _flattened(json.loads(_ADDRESS.sub("", json.dumps(facts, default=_comparable))))
    if len(set(from_every_rank(digest(flat)))) == 1:
        return
    first, *others = from_every_rank(flat)
    lines = [
        _difference(rank, key, theirs.get(key), first.get(key))
        for rank, theirs in enumerate(others, 1)
        for key in first | theirs
        if theirs.get(key) != first.get(key)
    ]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more"]
    remedy = "Start every node with the same command, config and files."
    require(not lines, "\n".join(["The ranks would not do the same work:", *lines, remedy]))


def _difference(rank: int, key: str, theirs: object, first: object) -> str:
    """A text may be a secret or a mere digest, and is not shown."""
    if all(isinstance(value, int | float | None) for value in (theirs, first)):
        return f"  rank {rank}: {key} is {theirs}, and on rank 0 it is {first}"
    return f"  rank {rank}: {key} differs from rank 0's"


def _require_shared(probe: Path, is_first: bool) -> None:
    """Each rank finds the checkpoint and the result by itself, so another folder would give it other weights."""
    with failing_together():
        try:
            if is_first:
                probe.parent.mkdir(parents=True, exist_ok=True)
                probe.touch()
        except OSError as error:
            remedy = "Set another trainer.default_root_dir."
            raise UserError(f"Cannot write to {probe.parent}: {error}. {remedy}") from error
    try:
        seen = from_every_rank(_appears(probe))
    finally:
        if is_first:
            probe.unlink(missing_ok=True)
    apart = [str(rank) for rank, sees in enumerate(seen) if not sees]
    require(
        not apart,
        f"The run folder of rank {', '.join(apart[:_MOST_LISTED])} is not rank 0's. Give all nodes one "
        f"trainer.default_root_dir (here {probe.parent}), on a file system that they share.",
    )


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_SHOW
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
        with suppress(OSError):
            list(path.parent.iterdir())  # NFS remembers that a name was missing until it lists the folder
    return path.exists()


def _model_facts(module: "VLModule") -> dict[str, Any]:
    facts = {
        "model": _without(module.hparams, "model"),
        "the base model's commit (model.revision)": module.spec.revision,
    }
    return facts | module.tuning.identity()


def _data_facts(data: VLDataModule, stage: str) -> dict[str, Any]:
    facts: dict[str, Any] = {"data": _without(data.hparams.get("data", {}), "data")}
    for split in data.splits(stage):
        facts[f"data.{split} (its rows)"] = data.dataset(split).fingerprint
        facts[f"data.{split} (its media)"] = data.dataset(split).media_fingerprint
        for number, source in enumerate(data.sources[split]):
            facts[f"data.{split}[{number}]"] = _without(vars(source), "source")
    return facts


def _pace(trainer: Trainer) -> dict[str, Any]:
    """What decides when the ranks meet."""
    settings = {key: getattr(trainer, key) for key in _TRAINER_KEYS}
    settings["strategy"] = [type(trainer.strategy).__name__, getattr(trainer.strategy, "config", None)]
    callbacks = [item for item in trainer.callbacks if not isinstance(item, ProgressBar | ModelSummary)]  # type: ignore[attr-defined]
    settings["callbacks"] = [type(item).__name__ for item in callbacks]
    checkpointing = getattr(trainer.checkpoint_callback, "options", None)
    return {"seed_everything": run_seed(), "trainer": settings, "checkpoint": checkpointing}


def _without(settings: Mapping[str, Any], section: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _OF_A_NODE[section]}


def _comparable(value: object) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return type(value).__name__


def _flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat

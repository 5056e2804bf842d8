"""Lightning's checkpoint plugin for adapter folders."""

from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.plugins import TorchCheckpointIO

from vl_lightning.checkpoint.format import read_checkpoint, write_checkpoint
from vl_lightning.errors import UserError
from vl_lightning.record import remove_folder

_FROM_A_SPAWNED_PROCESS = ".temp.ckpt"
SNAPSHOT = "vl_lightning"
EXTRAS = "vl_lightning_extras"
"""Where a callback of ours leaves tensors for the snapshot."""


class AdapterCheckpointIO(TorchCheckpointIO):
    """Writes a `VLModule`'s checkpoints as folders of safetensors and JSON. The module installs it by itself."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Given a list as `storage_options`, a failure is added to it, so that this rank can tell the others."""
        if SNAPSHOT not in checkpoint:  # the weights that a spawned process hands back to its parent
            super().save_checkpoint(checkpoint, path)
            return
        try:
            write_checkpoint(Path(path), checkpoint[SNAPSHOT])
        except (OSError, UserError) as error:
            reason = f"{error}. Free some space and resume." if isinstance(error, OSError) else str(error)
            message = f"Cannot save {path}: {reason} Earlier checkpoints are whole."
            if not isinstance(storage_options, list):
                raise UserError(message) from error
            storage_options.append(message)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        if Path(path).name == _FROM_A_SPAWNED_PROCESS:
            return super().load_checkpoint(path, weights_only=True)
        snapshot = read_checkpoint(Path(path))
        return {
            SNAPSHOT: snapshot,
            "pytorch-lightning_version": lightning.__version__,
            "global_step": snapshot.state["step"],
            "epoch": snapshot.state["epoch"],
            "state_dict": snapshot.weights,
            "callbacks": snapshot.state["callbacks"],
            "optimizer_states": [],  # the module restores these, by parameter name
            "lr_schedulers": [],
        }

    def remove_checkpoint(self, path: Any) -> None:
        """One that the user has changed or added to stays."""
        if Path(path).name == _FROM_A_SPAWNED_PROCESS:
            super().remove_checkpoint(path)
        else:
            remove_folder(Path(path))

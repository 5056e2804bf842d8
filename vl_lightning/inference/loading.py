"""`load`: from folders, or from a live module, to an Assistant."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

import torch

from vl_lightning.errors import UserError, require
from vl_lightning.inference.assistant import Assistant, tuning_at
from vl_lightning.inference.voice import Location, Voice
from vl_lightning.model.network import Network
from vl_lightning.tuning.adapter import Description
from vl_lightning.tuning.plan import Tuning


@runtime_checkable
class Live(Protocol):
    """A VLModule."""

    def for_asking(self) -> tuple[Network, Tuning, torch.dtype, Description]: ...

    def return_to_device(self) -> None: ...


def load(
    path: Location | Mapping[str, Location] | Live,
    *,
    base: Location | None = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    trust_heads: bool = False,
) -> "Assistant":
    """Loads a run's result, an adapter, a checkpoint or a whole model; or several adapters of one base, by name.

    Args:
        path: A folder or Hub id, or {name: folder or Hub id}. The first is switched on. Or a VLModule, which is then
            asked as it is at each moment, with no second copy of its weights.
        base: The base model, if it is not where the adapter says.
        device: Null: a GPU if there is one.
        dtype: Null: bfloat16 on a GPU that has it, else float32.
        trust_heads: Import the head classes that the adapter names. That runs their code.
    """
    if isinstance(path, Live):
        require(not (base or device or dtype), "A live module keeps its own base, device and dtype. Give none.")
        return _LiveAssistant(path)
    paths = dict(path) if isinstance(path, Mapping) else {"default": path}
    require(paths, "load() needs at least one adapter.")
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    tunings = {name: tuning_at(item, base, trust_heads) for name, item in paths.items()}  # mistakes show before loading
    first = next(iter(tunings.values()))
    first.spec.require_trained_base()
    assistant = Assistant(first, device, dtype or (torch.bfloat16 if has_bf16 else torch.float32))
    for name, tuning in tunings.items():
        assistant._add(name, tuning)
    return assistant.use(next(iter(tunings)))


class _LiveAssistant(Assistant):
    def __init__(self, module: Live) -> None:
        network, tuning, dtype, description = module.for_asking()
        self._module = module
        self._network = network
        self._dtype = dtype
        self._undo = []
        self._voices = {"default": Voice.of(None, tuning, description)}
        self.active = "default"

    def _inferring(self) -> AbstractContextManager[None]:
        self._module.return_to_device()
        *_, description = self._module.for_asking()  # a step of training ends a calibration
        self._voice.description.calibration = description.calibration
        return super()._inferring()

    def add(self, name: str, path: Location, *, trust_heads: bool = False) -> Assistant:
        raise UserError("A live module takes no other adapter. Load the adapters from their folders.")

    def use(self, name: str | None) -> Assistant:
        require(name == self.active, "A live module has only its own weights. Load the others from their folders.")
        return self

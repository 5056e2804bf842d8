"""A module's arguments, as an adapter stores them and `load_from_checkpoint` gives them back."""

import inspect
import json
import sys
from collections.abc import Container, Iterator
from types import FrameType
from typing import Any

from lightning.pytorch.utilities.parsing import collect_init_args

from vl_lightning.errors import require
from vl_lightning.hub import model_folder
from vl_lightning.tuning.adapter import Adapter, description_in

_OF_SETTINGS = ("objective", "optimizer", "scheduler", "token_loss_weight", "router_loss_weight")
_NAMES_CODE = ("class_path", "rewards", "name", "metrics")


def subclass_arguments(frame: FrameType | None, base: type, known: Container[str]) -> dict[str, Any]:
    """Those that JSON can hold. `frame` is that of the base class's `__init__`."""
    arguments: dict[str, Any] = {}
    for given in collect_init_args(frame, [], classes=(base,)) if frame else []:
        arguments |= {name: value for name, value in given.items() if name not in known and _is_plain(value)}
    return arguments


def stored_arguments(path: str, kind: type, given: dict[str, Any]) -> dict[str, Any]:
    """`given`, and for the rest those that the weights at `path` were trained with."""
    folder = model_folder(path, "checkpoint_path", weights=True)
    description = description_in(folder)
    settings = description.settings
    stored = {key: settings[key] for key in _OF_SETTINGS if key in settings} | description.arguments
    if settings and not Adapter.is_at(folder):  # an adapter tells by itself what trains
        stored |= {"lora": settings["lora"], "train": settings["train"]}
    elif "lora" in settings:
        stored["lora"] = settings["lora"]
    if "generation" in settings:
        stored["generation"] = settings["generation"]
    accepted = {name for owner in kind.__mro__ for name in inspect.signature(owner.__init__).parameters}  # type: ignore[misc]
    stored = {key: value for key, value in stored.items() if key in accepted and key not in given}
    for key, value in stored.items():
        for name in [] if given.get("trust_heads") else _import_paths(value, key):
            require(
                _is_harmless(name),
                f"The stored {key} names {name}, and a file alone must not make code run. If you trust it, import it "
                f"first or pass trust_heads=True; or pass {key}= yourself.",
            )
    return stored | given


def _is_plain(value: object) -> bool:
    try:
        return json.loads(json.dumps(value)) == value
    except (TypeError, ValueError):
        return False


def _import_paths(value: object, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _import_paths(item, "class_path" if key == "rewards" and name.startswith("from_") else name)
    elif isinstance(value, list):
        for item in value:
            yield from _import_paths(item, key)
    elif isinstance(value, str) and key in _NAMES_CODE and "." in value and "@" not in value:
        yield value


def _is_harmless(path: str) -> bool:
    """Ours, torch's, or part of the program that is running. The standard library has functions that run anything."""
    module = path.replace(":", ".").rpartition(".")[0]
    if module.startswith(("vl_lightning.", "torch.optim", "torchmetrics")):
        return True
    return module in sys.modules and module.partition(".")[0] not in sys.stdlib_module_names

"""Heads and objectives: objects that are named by their class and made again from their arguments."""

import inspect
import json
import sys
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from vl_lightning.errors import UserError, import_class, require

Kind = TypeVar("Kind", bound="Configured")


class Configured:
    init_args: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        made.__dict__["init_args"] = dict(zip(names, args, strict=False)) | kwargs
        return made


def configured(kind: type[Kind], value: object, key: str) -> Kind:
    """Takes the object itself, or the {class_path, init_args} that the user wrote under `key`."""
    if isinstance(value, kind):
        return value
    if not (isinstance(value, Mapping) and "class_path" in value and set(value) <= {"class_path", "init_args"}):
        raise UserError(f"{key} needs class_path and init_args, or must be a vl_lightning.{kind.__name__}.")
    path = str(value["class_path"])
    made = import_class(path if "." in path or ":" in path else f"vl_lightning.{path}", key)
    require(
        isinstance(made, type) and issubclass(made, kind), f"{key}: the class must extend vl_lightning.{kind.__name__}."
    )
    try:
        return made(**value.get("init_args") or {})
    except TypeError as error:
        raise UserError(f"{key}.init_args: {error}.") from error


def described(item: Configured, key: str) -> dict[str, Any]:
    """The stored form. Our own classes are stored under their package, so that their files may move."""
    module = type(item).__module__
    if module.startswith("vl_lightning."):
        module = module.rpartition(".")[0]
    try:
        init_args = json.loads(json.dumps(item.init_args))
    except TypeError as error:
        raise UserError(f"The arguments of {key} are saved as JSON, so use plain values: {error}.") from error
    return {"class_path": f"{module}.{type(item).__name__}", "init_args": init_args}


def is_same(stored: Any, present: Any) -> bool:
    """Of two stored forms, or values that hold some. An argument that only one names must be at its default."""
    if not (isinstance(stored, dict) and isinstance(present, dict) and stored.keys() == present.keys()):
        return stored == present
    if stored.keys() != {"class_path", "init_args"} or stored["class_path"] != present["class_path"]:
        return all(is_same(stored[key], value) for key, value in present.items())
    defaults = _defaults_of(present["class_path"])
    return defaults | stored["init_args"] == defaults | present["init_args"]


def _defaults_of(class_path: str) -> dict[str, Any]:
    """The class is in use, so nothing is imported."""
    module, _, name = class_path.rpartition(".")
    kind = getattr(sys.modules.get(module), name, object)
    parameters = inspect.signature(kind.__init__).parameters.values()
    defaults = {item.name: item.default for item in parameters if item.default is not item.empty}
    return json.loads(json.dumps(defaults, default=str))

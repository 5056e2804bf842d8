"""Heads and objectives: objects that are named by their class and made again from their arguments."""

import inspect
import json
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
    made = import_class(path if "." in path else f"vl_lightning.{path}", key)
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

"""From the way that a config names a function to the function, and back."""

import sys
from collections.abc import Callable, Mapping
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from vl_lightning.errors import UserError, import_class, require
from vl_lightning.files import digest
from vl_lightning.metrics.judge import refuse_secrets
from vl_lightning.rewards.base import KEY

Named = str | Mapping[str, Any] | Callable[..., Any]
"""A function or class, its import path, `file.py:name`, or {class_path, init_args} of what makes it."""


class Found(NamedTuple):
    function: Any
    name: str
    stored: str | dict[str, Any]


def find(given: Named) -> Found:
    if isinstance(given, str):
        function = found_at(given)
        require(callable(function), f"{KEY}: {given} is neither a metric's name nor a function.")
        return Found(function, given.replace(":", ".").rpartition(".")[2], given)
    if isinstance(given, Mapping):
        function = _made(given)
        return Found(function, find(function).name, dict(given))
    require(callable(given), f"{KEY}: {given!r} is neither a metric's name nor a function.")
    named = given if hasattr(given, "__qualname__") else getattr(given, "func", type(given))
    name = getattr(given, "__name__", named.__name__)
    return Found(given, name.strip("<>"), f"{named.__module__}.{named.__qualname__}")


def _made(spec: Mapping[str, Any]) -> Any:
    refuse_secrets(spec, KEY)
    require(
        isinstance(spec.get("class_path"), str) and spec.keys() <= {"class_path", "init_args"},
        f"{KEY}: an entry has the keys {', '.join(map(str, spec))}. Give class_path and init_args, or a wrapper as "
        "in {from_trl: my_rewards.accuracy}; the others are from_swift, from_verl and from_easyr1.",
    )
    maker = found_at(spec["class_path"])
    try:
        return maker(**spec.get("init_args") or {})
    except TypeError as error:
        raise UserError(f"{KEY}: cannot make {spec['class_path']} ({error}). Check its init_args.") from error


def found_at(path: str) -> Any:
    file, _, name = path.rpartition(":")
    require(not path.endswith(".py"), f"{KEY}: name the function too, as in {path}:compute_score.")
    if not file.endswith(".py"):
        return import_class(path.replace(":", "."), KEY)
    module = _module_in(Path(file).expanduser().resolve())
    require(hasattr(module, name), f"{KEY}: {file} has no {name!r}.")
    return getattr(module, name)


def _module_in(file: Path) -> ModuleType:
    """verl and EasyR1 name a reward by its file, which often has a name such as math.py."""
    require(file.is_file(), f"{KEY}: there is no file {file}.")
    name = f"{file.stem}_{digest(str(file))[:8]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except Exception as error:
            del sys.modules[name]
            raise UserError(f"{KEY}: cannot import {file} ({type(error).__name__}: {error}).") from error
    return sys.modules[name]

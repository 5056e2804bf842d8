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


def find(given: Named, key: str = KEY) -> Found:
    if isinstance(given, str):
        function = found_at(given, key)
        require(callable(function), f"{key}: {given} is no function.")
        return Found(function, given.replace(":", ".").rpartition(".")[2], given)
    if isinstance(given, Mapping):
        function = _made(given, key)
        return Found(function, find(function, key).name, dict(given))
    require(callable(given), f"{key}: {given!r} is neither a name nor a function.")
    named = given if hasattr(given, "__qualname__") else getattr(given, "func", type(given))
    name = getattr(given, "__name__", named.__name__)
    return Found(given, name.strip("<>"), f"{named.__module__}.{named.__qualname__}")


def _made(spec: Mapping[str, Any], key: str) -> Any:
    refuse_secrets(spec, key)
    require(
        isinstance(spec.get("class_path"), str) and spec.keys() <= {"class_path", "init_args"},
        f"{key}: an entry has the keys {', '.join(map(str, spec))}. Give class_path and init_args, or for a reward "
        "a wrapper, as in {from_trl: my_rewards.accuracy}; the others are from_swift, from_verl and from_easyr1.",
    )
    maker = found_at(spec["class_path"], key)
    try:
        return maker(**spec.get("init_args") or {})
    except TypeError as error:
        raise UserError(f"{key}: cannot make {spec['class_path']} ({error}). Check its init_args.") from error


def found_at(path: str, key: str = KEY) -> Any:
    file, _, name = path.rpartition(":")
    require(not path.endswith(".py"), f"{key}: name the function too, as in {path}:compute_score.")
    if not file.endswith(".py"):
        return import_class(path.replace(":", "."), key)
    module = _module_in(Path(file).expanduser().resolve(), key)
    require(hasattr(module, name), f"{key}: {file} has no {name!r}.")
    return getattr(module, name)


def _module_in(file: Path, key: str) -> ModuleType:
    """verl and EasyR1 name a reward by its file, which often has a name such as math.py."""
    require(file.is_file(), f"{key}: there is no file {file}.")
    name = f"{file.stem}_{digest(str(file))[:8]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except Exception as error:
            del sys.modules[name]
            raise UserError(f"{key}: cannot import {file} ({type(error).__name__}: {error}).") from error
    return sys.modules[name]

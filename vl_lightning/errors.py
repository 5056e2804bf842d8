"""Errors that the user can fix. The CLI prints them without a traceback."""

import difflib
import pkgutil
import shlex
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires
from importlib.util import find_spec
from typing import Any


class UserError(ValueError):
    """A wrong setting, file or folder. The message says what is wrong and what to do."""


class RowError(UserError):
    """One row of data is unusable. The index adds the file and line, and groups these by `kind`."""

    def __init__(self, kind: str, detail: str, remedy: str) -> None:
        super().__init__(kind, detail, remedy)
        self.kind = kind
        self.detail = detail
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}. {self.remedy}"


class StopWithCheckpoint(UserError):
    """Raised on all ranks at once, between two steps. The run saves a checkpoint before it ends."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_choice(key: str, value: object, choices: Iterable[str]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise UserError(f"{key} is {value!r}; use one of: {', '.join(allowed)}.")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def require_extra(package: str, needed_for: str) -> None:
    """Each optional package is installed by the extra of the same name."""
    if find_spec(package) is None:
        raise UserError(f"{needed_for} needs {package}. Run: {install_line(package)}")


def install_line(extra: str) -> str:
    """It names the extra's packages, and so works in any folder, however the kit itself was installed."""
    declared: list[str] = []
    with suppress(PackageNotFoundError):
        declared = requires("vl-lightning") or []
    packages = [line.partition(";")[0].strip() for line in declared if line.endswith(f'extra == "{extra}"')]
    return shlex.join(["pip", "install", *(packages or [extra])])


def import_class(path: str, key: str) -> Any:
    """The object that the user named under `key`, as package.module.Class or package.module:Class."""
    try:
        try:
            return pkgutil.resolve_name(path)
        except AttributeError:
            # Only with a colon does the error say why a module could not be imported.
            return pkgutil.resolve_name(path if ":" in path else ":".join(path.rsplit(".", 1)))
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"{key}: cannot import {path!r} ({error}). Give package.module.Class, importable from PYTHONPATH."
        ) from error

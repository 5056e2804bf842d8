"""Finds the user's subclasses in a command line, so that their arguments get the same flags and keys as ours."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from vl_lightning.errors import UserError, import_class, require

_CLASS_PATH = re.compile(r"[A-Za-z_]\w*([.:]\w+)+")


def flattened(arguments: list[str], ours: dict[str, type]) -> tuple[list[str], dict[str, type]]:
    """Lightning's `SECTION: {class_path, init_args}` becomes `SECTION_class` and plain keys. `ours` is by section."""
    paths: dict[str, Any] = {}
    result: list[str] = []
    remaining = iter(arguments)
    sections = "|".join(ours)
    for item in remaining:
        flag, has_value, value = item.partition("=")
        named = re.fullmatch(rf"--({sections})(\.class_path|_class)?", flag)
        if not named and flag not in ("--config", "-c"):
            result.append(re.sub(rf"^--({sections})\.init_args\.", r"--\1.", item))
            continue
        value = value if has_value else next(remaining, "")
        if not named:
            value = _flat_config(value, list(ours), paths)
        elif named[2] or _CLASS_PATH.fullmatch(value) and not Path(value).exists():
            flag = f"--{named[1]}_class"
            paths[named[1]] = value
        else:
            _loaded(value)  # a section's own file
        result += [flag, value]
    classes = ours | {section: import_class(str(path), f"{section}.class_path") for section, path in paths.items()}
    for section, kind in classes.items():
        is_subclass = isinstance(kind, type) and issubclass(kind, ours[section])
        require(is_subclass, f"{section}.class_path must name a subclass of vl_lightning.{ours[section].__name__}.")
    return result, classes


def _loaded(given: str) -> Any:
    """Refuses a syntax error, whose file the parser would not name. None for other faults, which it does explain."""
    is_text = given.lstrip().startswith("{")
    name = "The config on the command line" if is_text else given
    try:
        return yaml.safe_load(given if is_text else Path(given).read_bytes())
    except (OSError, ValueError, RecursionError, yaml.constructor.ConstructorError):
        return None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{name} is no YAML text ({error.reason}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        place = f"{name}:{error.problem_mark.line + 1}" if error.problem_mark else name
        opened = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        remedy = "Indent with spaces, close each bracket, and put text that holds `: ` or `{` in quotes."
        raise UserError(f"{place}: invalid YAML: {error.problem}{opened}. {remedy}") from error


def _flat_config(given: str, sections: list[str], paths: dict[str, Any]) -> str:
    """`given` is a file or JSON text. It stays as it is unless it has a class_path."""
    config = _loaded(given)
    if not isinstance(config, dict):
        return given
    nested = [name for name in sections if isinstance(config.get(name), dict) and "class_path" in config[name]]
    for section in nested:
        values = config[section]
        config[f"{section}_class"] = values.pop("class_path")
        if not isinstance(arguments := values.pop("init_args", None) or {}, dict):
            raise UserError(f"{section}.init_args must be a mapping of the class's arguments.")
        values |= arguments
    paths |= {section: path for section in sections if (path := config.get(f"{section}_class"))}
    return json.dumps(config, default=str) if nested else given

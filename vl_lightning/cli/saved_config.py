"""The config.yaml in a run's folder. It stands for that folder, wherever the folder has been moved or copied."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from vl_lightning.errors import UserError
from vl_lightning.migrations import FORMAT_VERSION, upgraded_config, version_of
from vl_lightning.run_folder import RunFolder

_HEADER = re.compile(r"# vl_lightning config, format version (\d+)\n(?:# Written for (\{.*\})\n)?")
_SPLITS = ("train", "val", "test", "predict")

Config = dict[str, Any]


def write_config(run: RunFolder, text: str, step: int) -> None:
    """One that differs is kept beside it."""
    place = json.dumps({"run": str(run.path), "working_folder": os.getcwd()})
    text = f"# vl_lightning config, format version {FORMAT_VERSION}\n# Written for {place}\n{text}"
    if run.config.is_file() and run.record.knows(run.config):
        earlier = run.config.read_bytes()
        if earlier == text.encode():
            return
        with run.record.writing(run.earlier_config(step)) as draft:
            draft.write_bytes(earlier)
        run.config.unlink()
    run.record.write_text(run.config, text)


def read_config(path: Path) -> Config | None:
    """With its paths as they are today. None unless a run wrote it."""
    with suppress(OSError, UnicodeError, yaml.YAMLError):
        text = path.read_text(encoding="utf-8-sig")
        if header := _HEADER.match(text):
            version = version_of(int(header[1]), path)
            config = yaml.safe_load(text)
            if isinstance(config, dict):
                return _relocated(upgraded_config(config, version), path, header[2])
    return None


def _relocated(config: Config, path: Path, place: str | None) -> Config:
    run = RunFolder(path.parent)
    trainer = config.get("trainer") or {}
    is_in_its_run = path.name == run.config.name or path.match("config.until-step-*")
    if not (is_in_its_run and run.is_in_use and isinstance(trainer.get("default_root_dir"), str)):
        return config
    try:
        written = json.loads(place or "{}")
    except ValueError as error:
        raise UserError(f"{path}:2 is damaged ({error}). Remove that line.") from error
    old_root = written.get("run", trainer["default_root_dir"])
    move = _Move(written.get("working_folder", os.getcwd()), old_root, run.path)
    is_edited = trainer["default_root_dir"] != old_root  # to start another run
    if not is_edited and Path(old_root).resolve() != run.path.resolve():
        trainer["default_root_dir"] = str(run.path)
    for section, key in _inputs(config):
        section[key] = move.of_input(section[key])
    for section, key in _outputs(config):
        section[key] = move.inside(section[key]) or section[key]
    model = config.get("model") or {}
    if _is_gone(model.get("name_or_path")):
        model |= kept_start(run)
    return config


def kept_start(run: RunFolder) -> dict[str, Any]:
    """The settings of `model` that name the run's own copy of what it started from. Empty if it has none."""
    for folder in (run.start, run.base):
        if RunFolder.holds_weights(folder):
            return {"name_or_path": str(folder), "merge_adapter": False, "revision": None, "base": None}
    return {}


class _Move:
    def __init__(self, working_folder: str, old_root: str, new_root: Path) -> None:
        self._working_folder = working_folder
        self._old_root = self._whole(old_root)
        self._new_root = new_root

    def inside(self, name: str) -> str | None:
        """The new place of what lay in the run's folder, if that has moved."""
        old = self._whole(name)
        if not old.is_relative_to(self._old_root):
            return None
        new = self._new_root / old.relative_to(self._old_root)
        return name if new.resolve() == Path(name).resolve() else str(new)

    def of_input(self, name: str) -> str:
        """The first that exists: inside the moved folder, as written, at its old distance from it, or where it was."""
        old = self._whole(name)
        beside = os.path.normpath(self._new_root.absolute() / os.path.relpath(old, self._old_root))
        return next((place for place in (self.inside(name), name, beside, str(old)) if place and _exists(place)), name)

    def _whole(self, name: str) -> Path:
        return Path(os.path.normpath(Path(self._working_folder, os.path.expanduser(name))))


def _exists(name: str) -> bool:
    """Of a glob, the folder before its first pattern."""
    fixed = re.split(r"[*?\[]", name)[0]
    return os.path.exists(os.path.expanduser(name)) or fixed != name and os.path.isdir(os.path.dirname(fixed) or ".")


def _is_gone(name: object) -> bool:
    return isinstance(name, str) and not _exists(name)


def _inputs(config: Config) -> Iterator[tuple[Any, Any]]:
    model = config.get("model") or {}
    data = config.get("data") or {}
    yield from _texts(model, "name_or_path", "base")
    if isinstance(objective := model.get("objective"), dict):
        yield from _texts(objective.get("init_args") or {}, "teacher", "teacher_base")
    yield from _texts(model.get("generation") or {}, "json_schema")
    yield from _texts(data, "processor_path")
    for split in _SPLITS:
        yield from _source_paths(data, split)


def _outputs(config: Config) -> Iterator[tuple[Any, Any]]:
    yield from _texts(config.get("model") or {}, "predictions_path")
    yield from _texts(config.get("data") or {}, "cache_dir")
    for key in ("logger", "callbacks"):
        given = config["trainer"].get(key)
        for item in given if isinstance(given, list) else [given]:
            if isinstance(item, dict):
                yield from _texts(item.get("init_args") or {}, "save_dir", "dirpath")


def _source_paths(owner: Any, key: str | int) -> Iterator[tuple[Any, Any]]:
    value = owner[key] if isinstance(key, int) else owner.get(key)
    if isinstance(value, str) and value != "synthetic":
        yield owner, key
    elif isinstance(value, dict) and "path" in value:
        yield from _source_paths(value, "path")
        yield from _texts(value, "media_root")
    elif isinstance(value, dict | list):
        for inner in list(value) if isinstance(value, dict) else range(len(value)):
            yield from _source_paths(value, inner)


def _texts(section: Config, *keys: str) -> Iterator[tuple[Any, Any]]:
    return ((section, key) for key in keys if isinstance(section.get(key), str))

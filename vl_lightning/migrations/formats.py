"""Descriptions, checkpoint states and configs of version 1, in the present form. The stored files stay as they are.

Two releases wrote version 1. The first stored no objective, settings, media fingerprint or rule of the hold-out.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from vl_lightning.errors import UserError
from vl_lightning.files import read_json

FORMAT_VERSION = 2
FIRST_FORMAT = "first_format"
"""The key under which a description or state keeps what only the run's data can settle."""

LATER_GENERATION = {"stop": [], "answers": 1}
"""The settings that version 1 lacked, as it behaved."""

_SFT = {"class_path": "vl_lightning.objectives.SFT", "init_args": {}}
_DEFAULT_ANSWER_TOKENS = 256
_CONFIG_HEADER = "# vl_lightning config, format version 1\n"
_OUTPUT_BEGINNINGS = re.compile(
    "|".join(
        [
            re.escape(_CONFIG_HEADER),
            r'\{"after_step": ',
            r"step(\n|,.*train/tokens_per_s|,(val|test)/(loss|reward),\"?(val|test)/)",
            r'\{\s*"first": \{\s*"step": ',
            r'\{"split": "\w+", "(weights|where)": ',
            r'\{\s*"train": \{\s*"rows": \d+,\s*"tokens": ',
            r'\{\s*"step": \d+,\s*"total": ',
            r'\{"row": \d+, "id": ',
            r'\{\s*"selftest": ',
            r'<!DOCTYPE html>[\s\S]*<p class="muted">vl_lightning (run report|comparison)',
        ]
    ).encode()
)


class NewerFormat(UserError):
    """A later release wrote the file, so it is not to be taken for damaged."""


def version_of(version: object, path: Path) -> int:
    if not isinstance(version, int) or version < 1:
        raise UserError(f"{path} is damaged: it has no format_version.")
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return version


def is_unrecorded_output(path: Path) -> bool:
    """Version 1 kept no record, so its files are known by how they begin. None of them is ever removed."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_OUTPUT_BEGINNINGS.match(file.read(1 << 16)))


def upgraded_description(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    is_of_version_1 = version_of(stored.get("format_version"), path) == 1
    try:
        if "calibration" not in stored:  # also the first release of version 2
            stored = _with_stop_texts(stored) | {"calibration": {}}
        return _description_of_version_1(stored, path.parent) if is_of_version_1 else stored
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error!r}.") from error


def _with_stop_texts(stored: dict[str, Any]) -> dict[str, Any]:
    """Validation fell back on those of the objective, which the generation settings did not name."""
    settings = stored.get("settings", {})
    stop = settings.get("objective", _SFT).get("init_args", {}).get("stop")
    if not (stop and isinstance(stop, list)) or settings["generation"].get("stop"):
        return stored
    return stored | {"settings": settings | {"generation": settings["generation"] | {"stop": stop}}}


def _description_of_version_1(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    settings = dict(stored["settings"])
    rule = settings.pop("split_rule", 1)
    run = run_around(folder)
    config = _config_in(run) if run else {}
    model = config.get("model", {})
    sampled = settings.get("objective", _SFT)["init_args"].get("max_new_tokens")
    if sampled and settings["generation"]["max_new_tokens"] == _DEFAULT_ANSWER_TOKENS:
        settings["generation"] = settings["generation"] | {"max_new_tokens": sampled}
    added = {
        "settings": settings,
        # A merged model's weights are whole, however its adapter was trained.
        "quantization": stored["quantization"] if stored["base"] else "",
        "base_nearby": _base_nearby(stored["base"]),
        "base_digest": "",
        "base_is_quantized": _is_stored_quantized(stored["base"]),
        "family": {},
        "run": "",
        "hash": "",
        "run_steps": stored["step"],
        "parent": {} if model.get("merge_adapter") else {"folder": model.get("name_or_path")},
        "templates": _templates(config.get("data", {})),
        "rows": {FIRST_FORMAT: rule, "skips_bad_rows": True} if settings else {},
        "arguments": {"metrics": model["metrics"]} if "metrics" in model else {},
    }
    return stored | added


def upgraded_state(state: dict[str, Any], path: Path) -> dict[str, Any]:
    if version_of(state.get("format_version"), path) == FORMAT_VERSION:
        return state
    added = {
        "identity": {"model.objective": _SFT} | state["identity"],
        "best": _best_checkpoint(state["callbacks"]),
        FIRST_FORMAT: True,
    }
    if "model" in state.get("settings", {}):
        model = state["settings"]["model"]
        model = model | {"generation": model["generation"] | LATER_GENERATION}
        added["settings"] = state["settings"] | {"model": model}
    return {"settings": {}, "scored_on": None, "plateau_schedulers": []} | state | added


def upgraded_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    """Version 1 wrote the default length of an answer as if the user had chosen it."""
    generation = (config.get("model") or {}).get("generation")
    if version == 1 and isinstance(generation, dict) and generation.get("max_new_tokens") == _DEFAULT_ANSWER_TOKENS:
        del generation["max_new_tokens"]
    return config


def _best_checkpoint(callbacks: dict[str, Any]) -> str | None:
    if step := callbacks.get("Checkpointer", {}).get("best", {}).get("step"):
        return f"step-{step:06d}"
    stock = (state for key, state in callbacks.items() if key.startswith("ModelCheckpoint") and state["monitor"])
    return next((Path(state["best_model_path"]).name for state in stock if state["best_model_path"]), None)


def run_around(folder: Path) -> Path | None:
    folder = folder.absolute()
    if folder.parent.name == "checkpoints":
        return folder.parents[1]
    return folder.parent if folder.name == "adapter" else None


def _config_in(run: Path) -> dict[str, Any]:
    """The description lacked what only the command's config.yaml had."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        text = (run / "config.yaml").read_text(encoding="utf-8")
        if text.startswith("# vl_lightning config") and isinstance(config := yaml.safe_load(text), dict):
            return config
    return {}


def _base_nearby(base: str) -> str:
    """These two were made inside the run's folder."""
    return next((name for name in ("base", "demo/model") if Path(base).is_absolute() and Path(base).match(name)), "")


def _is_stored_quantized(base: str) -> bool:
    with suppress(UserError):
        return "quantization_config" in read_json(Path(base) / "config.json")
    return "bnb" in base.lower()


def _templates(data: dict[str, Any]) -> dict[str, dict[str, Any]]:
    templates = {}
    for place, source in enumerate(_sources(data.get("val") or data.get("train"))):
        texts = {key: source.get(key) or data.get(key) for key in ("system", "prompt")}
        templates[source.get("name") or f"source-{place + 1}"] = texts | {"columns": source.get("columns") or {}}
    return templates


def _sources(value: object) -> list[dict[str, Any]]:
    if isinstance(value, list):
        return [source for item in value for source in _sources(item)]
    if isinstance(value, dict) and "path" not in value:
        return [source | {"name": name} for name, item in value.items() for source in _sources(item)]
    if isinstance(value, dict):
        return [value]
    return [{}] if value else []

"""The settings that were in effect in a run."""

from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from vl_lightning.report.records import RunRecords

_NO_MATTER = (
    "trainer.default_root_dir",
    "model.predictions_path",
    "data.predict",
    "ckpt_path",
    "weights_only",
)
_OF_THE_MODEL = ("lora", "train", "objective", "optimizer", "scheduler", "generation")
_OBJECTIVE = "model.objective.init_args"


def differing_settings(runs: Mapping[str, RunRecords]) -> dict[str, list[str | None]]:
    """With None for a run in which the setting had no effect. One that had it in a single run is left out."""
    # A run that was started from Python has no config, so then only the adapters' descriptions can be compared.
    have_configs = all(run.config.get("settings") for run in runs.values())
    flat = [in_effect(run, have_configs) for run in runs.values()]
    differing = {}
    for key in dict.fromkeys(key for settings in flat for key in settings):
        values = [settings.get(key) for settings in flat]
        if len(set(values) - {None}) > 1:
            differing[key] = values
    return differing


def in_effect(run: RunRecords, with_config: bool = True) -> dict[str, str]:
    """A config has what was asked for. The adapter has what was used, such as the pixel limits that it inherited."""
    description = run.description
    used = description.get("settings") or {}
    config = (run.config.get("settings") if with_config else None) or {}
    model = {"name_or_path": description.get("base"), "objective": {"class_path": "SFT"}}
    model |= {key: value for key, value in _section(config, "model").items() if value != "null" or key != "objective"}
    model |= {key: used[key] for key in (*_OF_THE_MODEL, "token_loss_weight", "router_loss_weight") if key in used}
    model |= {key: description[key] or None for key in ("quantization", "heads") if key in description}
    data = _section(config, "data") | (description.get("preprocessing") or {})
    data |= {key: used[key] for key in ("global_batch_size",) if key in used}
    sections = config | {"model": model, "data": data}
    if not config:
        sections["steps"] = description.get("run_steps") or description.get("step")
    flat = dict(_flattened(sections, ""))
    flat["model.objective.class_path"] = flat.get("model.objective.class_path", "SFT").rpartition(".")[2]
    idle = tuple(_idle(flat))
    return {key: value for key, value in flat.items() if not key.startswith((*_NO_MATTER, *idle))}


def _section(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    return dict(config[name]) if isinstance(config.get(name), dict) else {}


def _idle(settings: Mapping[str, str]) -> Iterator[str]:
    """The settings that another one switches off."""

    def is_off(key: str) -> bool:
        return settings.get(key, "null") in ("null", "0", "[]", "false")

    if settings.get("model.scheduler.name") != "plateau":
        yield from (f"model.scheduler.{key}" for key in ("monitor", "mode", "patience", "factor"))
    if settings.get("model.optimizer.name") == "sgd":
        yield from ("model.optimizer.betas", "model.optimizer.eps")
    else:
        yield "model.optimizer.momentum"
    if is_off("model.lora"):
        yield "model.optimizer.lora_lr"
    if is_off("model.heads"):
        yield "model.optimizer.head_lr"
    if is_off("model.generation.temperature"):
        yield from ("model.generation.top_p", "model.generation.top_k")
    if settings.get(f"{_OBJECTIVE}.updates") == "1":
        yield f"{_OBJECTIVE}.clip"
    if is_off("checkpoint.monitor"):
        yield from ("checkpoint.mode", "checkpoint.use_best")
    if is_off("hub.repo_id"):
        yield "hub."
    if not is_off("data.val"):
        yield "data.val_fraction"


def _flattened(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """A group of settings is also there under its own name, so that it differs from a null or a plain value."""
    if not isinstance(value, dict) or not value:
        yield key, _written(value)
        return
    if key.count(".") and not key.endswith("init_args"):
        yield key, "set"
    for name, inner in value.items():
        yield from _flattened(inner, f"{key}.{name}".lstrip("."))


def _written(value: Any) -> str:
    """Alike for a config's texts and a description's values."""
    if isinstance(value, list):
        return f"[{', '.join(map(_written, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_written(inner)}" for key, inner in value.items()) + "}"
    if value is None or isinstance(value, bool):
        return yaml.safe_dump(value).partition("\n")[0]
    try:
        return f"{float(value):.12g}"
    except ValueError:
        return str(value)

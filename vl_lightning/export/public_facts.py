"""What may be told of a run. Each function picks what it knows to be public, so that a new setting stays private."""

import os
import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from vl_lightning.errors import UserError
from vl_lightning.hub import is_hub_id
from vl_lightning.metrics import retrieval
from vl_lightning.metrics.built_in import built_in
from vl_lightning.rollouts.tools import BUILT_IN
from vl_lightning.run_folder import STEP_FOLDER
from vl_lightning.tuning.adapter import Description

_PRIVATE_NAME = re.compile(r"(?i)(^|_)(api_?key|token|secret|password|credentials?|auth\w*)$|(api|access|secret)_key")
_PLACE = re.compile(r"^(/|~/|\.\.?/)\w|://")
_OUR_SCORES = ("loss", "token_accuracy", "reward", "accuracy", "margin", "truncated", *retrieval.SCORES)
_HEAD_SCORES = ("loss", "accuracy", "f1", "mae", "mse", "rmse", "miou")
_TEXTS_OF_OUR_OBJECTIVES = ("loss", "ratio", "stop")
_SETTINGS_TO_ANSWER_WITH = ("lora", "train", "generation", "base_revision")
_PLAIN_IDENTITY = re.compile(r"model\.(lora.*|train|new_tokens|heads|quantization|optimizer\.name)|the .*")  # digests


def public_description(description: Description) -> Description:
    """All that answering needs, and the numbers of the training."""
    require_public_arguments(description.heads)
    require_public_arguments({"family": description.family})
    sources = enumerate(description.templates.values(), 1)  # by default a source has its file's name
    return Description(
        base=description.base if is_hub_id(description.base) else "",
        base_fingerprint=description.base_fingerprint,
        base_digest=description.base_digest,
        base_is_quantized=description.base_is_quantized,
        family=description.family,
        config_overrides=description.config_overrides,
        random_weights=description.random_weights,
        quantization=description.quantization,
        new_tokens=description.new_tokens,
        heads=description.heads,
        preprocessing=_public_preprocessing(description.preprocessing),
        settings=public_settings(description.settings),
        templates={f"source-{number}": texts for number, texts in sources},
        rows=_numbers(description.rows),
        run=description.run,
        step=description.step,
        hash=description.hash,
        run_steps=description.run_steps,
        parent=_public_parent(description.parent),
        metrics=public_metrics(description),
        calibration=description.calibration,
    )


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    public = _numbers(settings, texts=_SETTINGS_TO_ANSWER_WITH)
    for group in ("optimizer", "scheduler"):
        if group in settings:
            public[group] = _numbers(settings[group], texts=("name", "mode"))
    if objective := settings.get("objective"):
        given = objective["init_args"]
        is_ours = objective["class_path"].startswith("vl_lightning.")
        arguments = _numbers(given, _TEXTS_OF_OUR_OBJECTIVES) | _public_agent(given) if is_ours else _numbers(given)
        public["objective"] = objective | {"init_args": arguments}
    return public


def _public_agent(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`ask` offers the built-in tools by itself. Of the others it needs to know only that there were some."""
    public: dict[str, Any] = {"environment": True} if arguments.get("environment") else {}
    if tools := arguments.get("tools"):
        public["tools"] = [tool if isinstance(tool, str) and tool in BUILT_IN else "private" for tool in tools]
    return public


def public_metrics(description: Description) -> dict[str, float]:
    return {name: value for name, value in description.metrics.items() if _is_public_metric(name, description)}


def public_state(state: Mapping[str, Any], description: Description) -> dict[str, Any]:
    """Of a checkpoint's state.json: enough to resume. That compares only the keys of the identity that it finds."""
    public = _numbers(state, texts=("scored_on", "plateau_schedulers", "optimizer_numbers"))
    plain_keys = [key for key in state["identity"] if _PLAIN_IDENTITY.fullmatch(key)]
    public["identity"] = _numbers(state["identity"], plain_keys)
    public["best"] = state["best"] if STEP_FOLDER.fullmatch(state["best"] or "") else None
    public["settings"] = {}
    public["callbacks"] = {}
    if saved := state["callbacks"].get("Checkpointer"):
        metric = saved["best"]["metric"]
        best = _numbers(saved["best"]) | {"metric": metric if _is_public_metric(metric, description) else ""}
        public["callbacks"]["Checkpointer"] = _numbers(saved) | {"best": best}
    return public


def require_public_arguments(classes: Mapping[str, Mapping[str, Any]]) -> None:
    """Loading makes these objects again, so their arguments cannot be left out."""
    for name, described in classes.items():
        is_ours = str(described.get("class_path")).startswith("vl_lightning.")
        if not is_ours and (key := _private_argument(described.get("init_args") or described.get("settings"), "")):
            raise UserError(
                f"The argument `{key}` of {name!r} looks like a path, a URL or a key, and would be uploaded. Let the "
                "class read it from an environment variable, or upload nothing."
            )


def _private_argument(value: object, key: str) -> str | None:
    if isinstance(value, Mapping):
        return next(filter(None, (_private_argument(item, str(name)) for name, item in value.items())), None)
    if isinstance(value, list | tuple):
        return next(filter(None, (_private_argument(item, key) for item in value)), None)
    if not (isinstance(value, str) and value):
        return None
    is_token = value.startswith("<")  # of the vocabulary
    is_file = os.path.isfile(value) or len(Path(value).parts) > 1 and os.path.exists(value)
    return key if _PRIVATE_NAME.search(key) and not is_token or _PLACE.search(value) or is_file else None


def _public_parent(parent: Mapping[str, Any]) -> dict[str, Any]:
    is_on_the_hub = parent.get("revision")
    return _numbers(parent, texts=("folder", "revision") if is_on_the_hub else ("run", "hash"))


def _public_preprocessing(preprocessing: Mapping[str, Any]) -> dict[str, Any]:
    if is_hub_id(preprocessing.get("processor_path") or ""):
        return dict(preprocessing)
    return {key: None if key == "processor_path" else value for key, value in preprocessing.items()}


def _is_public_metric(name: str, description: Description) -> bool:
    """Any other name may hold a source, a class, a field or a value of `score_by`."""
    match name.split("/"):
        case ["val" | "test", head, score] if head in description.heads:
            return score in _HEAD_SCORES or _is_built_in(score)
        case ["val" | "test", score]:
            return score in _OUR_SCORES or _is_built_in(score)
    return False


def _is_built_in(score: str) -> bool:
    try:
        built_in(score)
    except UserError:
        return False
    return True


def _numbers(values: Mapping[str, Any], texts: Container[str] = ()) -> dict[str, Any]:
    """The entries that hold only numbers and flags, and those that `texts` names."""
    return {key: value for key, value in values.items() if key in texts or _has_no_text(value)}


def _has_no_text(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(map(_has_no_text, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_has_no_text, value))
    return not isinstance(value, str)

"""The model card of a result. It is made to be uploaded, so it holds public facts only."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData

from vl_lightning.export.public_facts import public_metrics, public_settings
from vl_lightning.export.serving import LOCAL_BASE, Instructions
from vl_lightning.tuning.adapter import Adapter

_CARD = "README.md"
_SERVE = "## Serve"
_LOAD_MERGED = """\
from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained(folder)
processor = AutoProcessor.from_pretrained(folder)"""

_LOAD_ADAPTER = """\
import vl_lightning

model = vl_lightning.load(folder)"""

_LOAD_EMBEDDER = """\
from sentence_transformers import SentenceTransformer

model = SentenceTransformer(folder)"""


def write_card(folder: Path, adapter: Adapter, base: str, merged: bool, serving: Instructions) -> None:
    """`base` is a Hub id or an absolute folder."""
    description = adapter.description
    is_lora = adapter.peft_config is not None
    is_local = Path(base).is_absolute()  # the Hub refuses a base_model that is not a Hub id
    embeds = description.settings.get("embeds")
    data = ModelCardData(
        base_model=None if is_local else base,
        base_model_relation=None if is_local else "adapter" if is_lora and not merged else "finetune",
        library_name="transformers" if merged else "peft" if is_lora else None,
        pipeline_tag="sentence-similarity" if embeds else "image-text-to-text",
        tags=["vl-lightning", "lora"] if is_lora else ["vl-lightning"],
    )
    name = "a local model" if is_local else _plain(base)
    kind = "A whole model, fine-tuned from" if merged else "A LoRA adapter for" if is_lora else "Trained tensors for"
    steps = f" It was trained for {description.step} steps with vl_lightning." if description.step else ""
    parts = ["# Fine-tuned model" if is_local else f"# Fine-tuned {name}", f"{kind} {name}.{steps}"]
    parts += ["## Use", "`folder` is this folder or its Hub id."]
    load_whole = _LOAD_EMBEDDER if embeds else _LOAD_MERGED
    parts.append(_fenced(load_whole if merged else _LOAD_ADAPTER, "python"))
    if is_local and not merged:
        parts.append("Unless this comes with a folder `base`, also give the base model, as `base=`.")
    if description.heads:
        parts.append("The task heads are in `heads.safetensors`. Only `vl_lightning.load` reads them.")
    parts += _serving_parts(serving)
    if serving.commands and is_local and not merged:
        parts.append(f"`{LOCAL_BASE}` is the base model's folder.")
    if metrics := public_metrics(description):
        rows = [f"| {_plain(key)} | {_number(value)} |" for key, value in sorted(metrics.items())]
        parts += ["## Metrics", "\n".join(["| Metric | Value |", "|---|---|", *rows])]
    if settings := _settings(adapter):
        parts += ["## Settings", _fenced(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), "yaml")]
    ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(parts) + "\n").save(folder / _CARD)


def add_serving(folder: Path, serving: Instructions) -> None:
    """To a card that does not say how to serve the model."""
    card = (folder / _CARD).read_text(encoding="utf-8").rstrip()
    if _SERVE not in card.splitlines():
        (folder / _CARD).write_text("\n\n".join([card, *_serving_parts(serving)]) + "\n", encoding="utf-8")


def _serving_parts(serving: Instructions) -> list[str]:
    parts = []
    if serving.commands:
        parts.append("Run these in this folder, for the answers that the model gave in validation.")
    for words, command in serving.commands.items():
        parts += [f"{words}:", _fenced(command, "sh")]
    if serving.requests:
        parts.append(f"{serving.before_requests}:")
    parts += [_fenced(json.dumps(request, indent=2, ensure_ascii=False), "json") for request in serving.requests]
    parts += map(_plain, serving.notes)
    return [_SERVE, *parts] if parts else []


def _settings(adapter: Adapter) -> dict[str, Any]:
    description = adapter.description
    config = adapter.peft_config or {}
    keys = ("r", "lora_alpha", "lora_dropout", "bias", "use_dora", "use_rslora", "target_modules", "modules_to_save")
    settings = {
        "lora": {key: config[key] for key in keys if config.get(key)},
        "quantization": description.quantization,
        "new_tokens": list(description.new_tokens),
        "heads": list(description.heads),
        "preprocessing": {key: value for key, value in description.preprocessing.items() if key != "processor_path"},
    }
    return {key: value for key, value in (settings | public_settings(description.settings)).items() if value}


def _number(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, int | float) else _plain(str(value))


def _plain(text: str) -> str:
    """One line that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~#$!:])", r"\\\1", " ".join(text.split()))


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"

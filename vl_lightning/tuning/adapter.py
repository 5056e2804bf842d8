"""The adapter folder: PEFT's two files, head weights, and a description of how they were trained."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from vl_lightning.errors import UserError, require
from vl_lightning.families.registry import present_name
from vl_lightning.files import digest, file_digest, read_json, write_json
from vl_lightning.migrations import FORMAT_VERSION, upgraded_description
from vl_lightning.run_folder import DESCRIPTION

PEFT_CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
HEADS = "heads.safetensors"
OWN = "module.safetensors"

PEFT_PREFIX = "base_model.model."
HEAD_PREFIX = "heads."
OWN_PREFIX = "module."
"""Of what a subclass of the LightningModule holds beside the network."""
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"


@dataclass
class Description:
    """What PEFT's config has no place for. A stock PEFT adapter gets the defaults."""

    base: str = ""
    """The base model's Hub id or absolute folder."""
    base_nearby: str = ""
    """A local base's path from the run's folder, by which it is found once both have moved."""
    base_fingerprint: str = ""
    base_digest: str = ""
    """Of the base: from pieces of its weights, and from all of them."""
    base_is_quantized: bool = False
    family: dict[str, Any] = field(default_factory=dict)
    """{class_path, settings}."""
    config_overrides: dict[str, Any] = field(default_factory=dict)
    random_weights: bool = False
    quantization: str = ""
    new_tokens: dict[str, int] = field(default_factory=dict)
    """Token: id, in the order of their ids."""
    heads: dict[str, Any] = field(default_factory=dict)
    """Name: {class_path, init_args}."""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """The data module's pixel and frame settings, and `processor_path`."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The training options by group (lora, train, optimizer, generation, ...)."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The further arguments of the module, and those of a subclass."""
    templates: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By source of the validation rows: its system, prompt and columns."""
    rows: dict[str, Any] = field(default_factory=dict)
    """Which rows the run holds out or leaves out, where the data and settings alone would not tell."""
    run: str = ""
    step: int = 0
    hash: str = ""
    """The identity of the weights. A merged model keeps its adapter's."""
    run_steps: int = 0
    """How far the run had come. Above `step` in a result that is an earlier, better checkpoint."""
    parent: dict[str, Any] = field(default_factory=dict)
    """The folder, run, step and hash of the trained weights that the run started from."""
    metrics: dict[str, float] = field(default_factory=dict)
    calibration: dict[str, Any] = field(default_factory=dict)
    """Of the confidence of exactly these weights, by the settings that they were validated with."""


@dataclass
class Adapter:
    """An adapter or checkpoint folder, ours or stock PEFT's."""

    folder: Path
    peft_config: dict[str, Any] | None
    """None after training without LoRA."""
    description: Description

    @staticmethod
    def is_at(folder: Path) -> bool:
        return (folder / PEFT_CONFIG).is_file() or (folder / DESCRIPTION).is_file() and (folder / WEIGHTS).is_file()

    @classmethod
    def open(cls, folder: Path) -> "Adapter":
        require(
            cls.is_at(folder),
            f"{folder} is not an adapter or checkpoint folder: it has no {PEFT_CONFIG}. "
            "Give a run's adapter/ folder or one of its checkpoints/step-* folders.",
        )
        require(
            (folder / WEIGHTS).is_file(),
            f"{folder} has no {WEIGHTS}. Pickled adapters (.bin) are not read; save it again with current PEFT.",
        )
        peft_config = read_json(folder / PEFT_CONFIG) if (folder / PEFT_CONFIG).is_file() else None
        if peft_config is not None:
            kind = peft_config.get("peft_type")
            require(kind == "LORA", f"{folder} is a {kind} adapter; only LoRA adapters can be used.")
            _check_lora_values(peft_config, folder / PEFT_CONFIG)
        if (folder / DESCRIPTION).is_file():
            description = read_description(folder / DESCRIPTION)
            if description.calibration and description.hash != weights_hash(folder):  # another tool has changed them
                description.calibration = {}
            return cls(folder, peft_config, description)
        return cls(folder, peft_config, Description(base=str((peft_config or {}).get("base_model_name_or_path") or "")))

    def tensors(self) -> dict[str, Tensor]:
        """All weights: the model's under PEFT's present names, and each head's under heads.<name>."""
        stored = read_tensors(self.folder / WEIGHTS)
        tensors = {PEFT_PREFIX + present_name(name.removeprefix(PEFT_PREFIX)): item for name, item in stored.items()}
        if self.description.heads:
            tensors |= {HEAD_PREFIX + name: tensor for name, tensor in read_tensors(self.folder / HEADS).items()}
        return tensors


def description_in(folder: Path) -> Description:
    """Also of a whole model."""
    if Adapter.is_at(folder):
        return Adapter.open(folder).description
    return read_description(folder / DESCRIPTION) if (folder / DESCRIPTION).is_file() else Description()


def weights_hash(folder: Path) -> str:
    """Of an adapter's weights as they are now."""
    return digest([file_digest(folder / name) for name in (WEIGHTS, HEADS, OWN) if (folder / name).is_file()])[:16]


def own_tensors(folder: Path) -> dict[str, Tensor]:
    return read_tensors(folder / OWN) if (folder / OWN).is_file() else {}


def _check_lora_values(config: dict[str, Any], path: Path) -> None:
    """PEFT takes these on trust."""

    def is_number(value: Any, kinds: tuple[type, ...] = (int, float)) -> bool:
        return type(value) in kinds and value > 0

    checks: dict[str, Any] = {
        "r": lambda value: is_number(value, (int,)),
        "lora_alpha": is_number,
        "lora_dropout": lambda value: value == 0 or is_number(value) and value < 1,
        "bias": lambda value: value in ("none", "all", "lora_only"),
        "rank_pattern": lambda value: isinstance(value, dict) and all(is_number(r, (int,)) for r in value.values()),
        "alpha_pattern": lambda value: isinstance(value, dict) and all(map(is_number, value.values())),
    }
    for key, is_sound in checks.items():
        require(key not in config or is_sound(config[key]), f"{path} is damaged: {key} is {config.get(key)!r}.")


def write_adapter(
    folder: Path, tensors: dict[str, Tensor], peft_config: dict[str, Any] | None, description: Description
) -> None:
    heads = {name.removeprefix(HEAD_PREFIX): value for name, value in tensors.items() if name.startswith(HEAD_PREFIX)}
    weights = {name: value for name, value in tensors.items() if not name.startswith((HEAD_PREFIX, OWN_PREFIX))}
    write_tensors(folder / WEIGHTS, weights)
    if of_subclass := {name: value for name, value in tensors.items() if name.startswith(OWN_PREFIX)}:
        write_tensors(folder / OWN, of_subclass)
    if description.heads:
        write_tensors(folder / HEADS, heads)
    if peft_config is not None:
        write_json(folder / PEFT_CONFIG, peft_config)
    write_description(folder, replace(description, hash=weights_hash(folder)))


def write_description(folder: Path, description: Description) -> None:
    write_json(folder / DESCRIPTION, stored_description(description))


def stored_description(description: Description) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **asdict(description)}


def read_description(path: Path) -> Description:
    stored = upgraded_description(read_json(path), path)
    values = asdict(Description())
    for key, default in values.items():
        require(type(stored.get(key)) is type(default), f"{path} is damaged: {key!r} is missing or of the wrong type.")
        values[key] = stored[key]
    return Description(**values)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    try:
        save_file({name: value.contiguous() for name, value in tensors.items()}, path, {"format": "pt", **metadata})
    except SafetensorError as error:  # how safetensors reports a full disk
        raise OSError(str(error)) from error

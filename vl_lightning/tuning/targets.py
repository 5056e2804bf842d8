"""What trains: where LoRA goes, and which modules and token rows train in full."""

from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Any

from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from transformers import PreTrainedModel

from vl_lightning.errors import did_you_mean, require
from vl_lightning.families.backbone import OUTPUT_MATRIX
from vl_lightning.families.registry import backbone_of
from vl_lightning.options import LoRA
from vl_lightning.tuning.adapter import PEFT_PREFIX, TOKEN_ROWS, Adapter

OUTPUT_ROWS = f"{PEFT_PREFIX}{OUTPUT_MATRIX}.{TOKEN_ROWS}"
_UNSUPPORTED = ("lora_bias", "alora_invocation_tokens", "layer_replication", "use_qalora", "megatron_config")


@dataclass
class Targets:
    lora: dict[str, Any] | None = None
    """Arguments of PEFT's LoraConfig."""
    full_modules: list[str] = field(default_factory=list)
    """They train in place, and are saved as PEFT's `modules_to_save`."""
    full_tensors: list[str] = field(default_factory=list)
    """Further tensors that the adapter to continue holds."""
    token_ids: list[int] = field(default_factory=list)
    """The embedding rows that train alone."""
    output_rows: bool = False
    """Whether an untied output matrix has such rows too."""

    def apply(self, model: PreTrainedModel, adapter_name: str = "default") -> None:
        if self.lora:
            inject_adapter_in_model(LoraConfig(**self.lora), model, adapter_name)
        idle = backbone_of(model).idle_modules()
        for name in self.full_modules:
            for module in model.get_submodule(name).modules():
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad_(module not in idle)
        for name in self.full_tensors:
            model.get_parameter(name).requires_grad_(True)

    def peft_config(self, base: str, revision: str | None = None) -> dict[str, Any] | None:
        """The content of adapter_config.json."""
        if self.lora is None:
            return None
        rows = dict.fromkeys(["embed_tokens", "lm_head"], self.token_ids) if self.output_rows else self.token_ids
        saved = list(dict.fromkeys([*(self.lora.get("modules_to_save") or []), *self.full_modules]))
        settings = self.lora | {"modules_to_save": saved or None, "trainable_token_indices": rows or None}
        config = LoraConfig(**settings, base_model_name_or_path=base, revision=revision, inference_mode=True).to_dict()
        return {key: sorted(value) if isinstance(value, set) else value for key, value in config.items()}


def find_targets(
    model: PreTrainedModel, lora: LoRA | None, train: list[str], new_ids: list[int], start: Adapter | None
) -> Targets:
    """Needs only the model's structure, so a wrong setting is found before the weights load."""
    if start:
        targets = _adapter_targets(model, start, start.tensors())
    else:
        targets = Targets(_lora_arguments(model, lora) if lora else None)
    parts = backbone_of(model).part_modules()
    targets.full_modules = list(
        dict.fromkeys([*targets.full_modules, *(name for part in train for name in parts[part])])
    )
    adapted = (targets.lora or {}).get("target_modules") or []
    for part in train:
        require(
            not any(target.startswith(f"{name}.") for name in parts[part] for target in adapted),
            f"The {part} part cannot both train in full and have LoRA. Take it out of model.train or model.lora.parts.",
        )
    if new_ids and backbone_of(model).input_matrix not in targets.full_modules:
        targets.output_rows = targets.output_rows if targets.token_ids else not is_tied(model)
        targets.token_ids = list(dict.fromkeys([*targets.token_ids, *new_ids]))
    return targets


def input_rows_name(model: PreTrainedModel) -> str:
    return f"{PEFT_PREFIX}{backbone_of(model).input_matrix}.{TOKEN_ROWS}"


def is_tied(model: PreTrainedModel) -> bool:
    return model.lm_head.weight is model.get_input_embeddings().weight


def _lora_arguments(model: PreTrainedModel, lora: LoRA) -> dict[str, Any]:
    backbone = backbone_of(model)
    parts = backbone.part_modules()
    idle = backbone.idle_modules()
    linears = {
        part: [
            name
            for outer, parent in parts[part].items()
            for name, module in parent.named_modules(prefix=outer)
            if isinstance(module, nn.Linear) and module not in idle
        ]
        for part in lora.parts
    }
    candidates = [name for names in linears.values() for name in names]
    if lora.modules is None:
        chosen = {name for name in candidates if not any(small in name for small in backbone.small_layers)}
    else:
        chosen = _matching(lora.modules, candidates, "model.lora.modules")
    chosen -= _matching(lora.exclude, candidates, "model.lora.exclude")
    for part, names in linears.items():
        require(
            chosen.intersection(names) or part == "language" and lora.experts,
            f"model.lora.modules and .exclude leave no layer in the {part} part. Change them or model.lora.parts.",
        )
    return {
        "r": lora.r,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": lora.bias,
        "use_dora": lora.dora,
        "use_rslora": lora.rslora,
        "target_modules": sorted(chosen),
        "target_parameters": list(backbone.expert_weights) if lora.experts else None,
    }


def _matching(patterns: list[str], names: list[str], key: str) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if fnmatchcase(f".{name}", f"*.{pattern}")}
        leaves = sorted({name.rpartition(".")[2] for name in names})
        require(
            found,
            f"{key}: {pattern!r} matches no linear layer in model.lora.parts.{did_you_mean(pattern, leaves)} "
            f"Their names end in: {', '.join(leaves)}.",
        )
        matched |= found
    return matched


def _adapter_targets(model: PreTrainedModel, adapter: Adapter, tensors: dict[str, Tensor]) -> Targets:
    """Read from the adapter's tensors, whose names are up to date, rather than from patterns in its config."""
    config = adapter.peft_config or {}
    where = adapter.folder
    embeddings = (backbone_of(model).input_matrix, OUTPUT_MATRIX)
    for key in _UNSUPPORTED:
        require(
            not config.get(key),
            f"The adapter in {where} uses PEFT's {key}, which is not supported. Merge it with PEFT.",
        )
    names = [name.removeprefix(PEFT_PREFIX) for name in tensors if name.startswith(PEFT_PREFIX)]
    modules = {name.replace(".base_layer", ""): module for name, module in model.named_modules()}
    parameters = {name.replace(".base_layer", "") for name, _ in model.named_parameters(remove_duplicate=False)}
    adapted = {name.partition(".lora_")[0].replace(".base_layer", "") for name in names if ".lora_" in name}
    whole = [name for name in names if ".lora_" not in name and not name.endswith(TOKEN_ROWS)]
    unknown = [name for name in adapted if name not in modules or name in embeddings]
    unknown += [name for name in adapted if isinstance(modules.get(name), nn.Conv2d | nn.Conv3d)]
    unknown += [name for name in whole if name.replace(".base_layer", "") not in parameters]
    require(
        not unknown,
        f"The adapter in {where} has weights for {sorted(unknown)[:3]}, which this model lacks or which cannot have "
        "LoRA here. Check its base model, or merge it with PEFT.",
    )
    matrices = [tensors.get(f"{PEFT_PREFIX}{name}.weight") for name in embeddings]
    if is_tied(model) and matrices != [None, None]:
        require(
            all(matrix is not None and matrix.equal(matrices[0]) for matrix in matrices[::-1]),  # type: ignore[arg-type]
            f"The adapter in {where} unties the model's input and output embeddings. Merge it with PEFT first.",
        )
    targets = Targets(full_tensors=whole, full_modules=[name for name in embeddings if f"{name}.weight" in whole])
    if config:
        known = {item.name for item in fields(LoraConfig) if item.init}
        kept = ("r", "lora_alpha", "lora_dropout", "bias", "use_dora", "use_rslora", "rank_pattern", "alpha_pattern")
        targets.lora = {key: config[key] for key in (*kept, "target_parameters") if key in config and key in known}
        targets.lora["target_modules"] = sorted(name for name in adapted if not name.endswith(".experts"))
        saved = config.get("modules_to_save") or []
        targets.full_modules += [
            name for name in modules if any(f".{name}".endswith(f".{end}") for end in saved) and name not in embeddings
        ]
    if input_rows_name(model) in tensors:
        ids = config.get("trainable_token_indices") or list(adapter.description.new_tokens.values())
        lists = list(ids.values()) if isinstance(ids, dict) else [ids]
        require(
            all(item == lists[0] for item in lists), f"{where} trains other input than output rows. Merge it first."
        )
        targets.token_ids = lists[0]
        targets.output_rows = OUTPUT_ROWS in tensors and not is_tied(model)
    return targets

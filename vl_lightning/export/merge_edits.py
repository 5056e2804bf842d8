"""What an adapter does to each parameter. Every edit works row by row, so no tensor has to be whole in memory."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from peft.utils.other import get_pattern_key
from torch import Tensor
from transformers import PreTrainedModel

from vl_lightning.errors import UserError, require
from vl_lightning.export.merge_files import Stored, list_tensors
from vl_lightning.export.merge_places import Place
from vl_lightning.families.backbone import OUTPUT_MATRIX
from vl_lightning.families.registry import backbone_of, present_name
from vl_lightning.tuning.adapter import PEFT_PREFIX, TOKEN_ROWS, WEIGHTS, Adapter

OUTPUT_WEIGHT = f"{OUTPUT_MATRIX}.weight"

_LORA = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.|$)")
# LoRA variants that are not the base's weight plus a low-rank product.
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_qalora", "use_bdlora", "arrow_config", "kasa_config")
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "corda", "astra", "olora", "loftq", "lora_ga")


@dataclass
class Edit:
    whole: Stored | None = None
    """A trained tensor that takes the place of the base's."""
    factors: tuple[Tensor, Tensor] | None = None
    """([experts,] rows, r) and ([experts,] r, columns). Their product is added."""
    magnitude: Tensor | None = None
    token_rows: dict[int, Tensor] = field(default_factory=dict)

    def apply(self, base: Stored, place: Place, rows: slice) -> Tensor:
        """These rows of the stored tensor `base`, edited, in its own layout and not yet rounded."""
        span = slice(place.first_row + rows.start, place.first_row + rows.stop)
        if self.whole is None:
            block = base.read(rows).mT if place.transposed else base.read(rows)
        elif place.expert is None:
            block = self.whole.read(span)
        else:
            block = self.whole.read(slice(place.expert, place.expert + 1))[0, span]
        if self.factors is not None:
            left, right = self.factors
            if place.expert is not None:
                left = left[place.expert]
                right = right[place.expert]
            update = left[span].float() @ (right[span] if right.ndim == 3 else right).float()
            block = block.float() + update.view(block.shape)
        if self.magnitude is not None:
            flat = block.flatten(1)
            block = (flat * (self.magnitude[span] / flat.norm(dim=1))[:, None]).view(block.shape)
        block = block.to(torch.promote_types(block.dtype, torch.float32))
        for token, row in self.token_rows.items():
            if span.start <= token < span.stop:
                block[token - span.start] = row
        return block.mT if place.transposed else block

    def equals(self, other: "Edit") -> bool:
        if self.factors or other.factors or self.token_rows.keys() != other.token_rows.keys():
            return False
        if not all(torch.equal(row, other.token_rows[token]) for token, row in self.token_rows.items()):
            return False
        mine = self.whole
        theirs = other.whole
        if mine is None or theirs is None:
            return mine is theirs
        return mine.shape == theirs.shape and all(torch.equal(mine.read(r), theirs.read(r)) for r in mine.blocks())


def adapter_tensors(adapter: Adapter) -> dict[str, Stored]:
    """The adapter's tensors, unread, under their names in the loaded model."""
    stored = list_tensors(adapter.folder / WEIGHTS)
    return {present_name(name.removeprefix(PEFT_PREFIX)): tensor for name, tensor in stored.items()}


def input_weight(model: PreTrainedModel) -> str:
    return f"{backbone_of(model).input_matrix}.weight"


def read_edits(adapter: Adapter, model: PreTrainedModel) -> dict[str, Edit]:
    """The edits by parameter name. `model` only gives names and shapes."""
    config = adapter.peft_config or {}
    _refuse_variants(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    edits: dict[str, Edit] = defaultdict(Edit)
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in adapter_tensors(adapter).items():
        if ".original_module." in name or ".modules_to_save." in name:  # strays; the plain name has the value
            continue
        if match := _LORA.fullmatch(name):
            layers[match[1]][match[2]] = tensor.read()
        elif name.endswith(TOKEN_ROWS):
            parameter = name.removesuffix(TOKEN_ROWS) + "weight"
            ids = _token_ids(adapter, parameter)
            _require_fit(name, parameter in shapes and tensor.shape == (len(ids), *shapes[parameter][1:]))
            edits[parameter].token_rows = dict(zip(ids, tensor.read(), strict=True))
        else:
            parameter = _WRAPPERS.sub("", name)
            free = int(parameter in (input_weight(model), OUTPUT_WEIGHT))  # the vocabulary may have been resized
            _require_fit(name, parameter in shapes and tensor.shape[free:] == shapes[parameter][free:])
            edits[parameter].whole = tensor
    shapes |= {name: edit.whole.shape for name, edit in edits.items() if edit.whole}
    for layer, tensors in layers.items():
        _add_lora(edits, layer, tensors, config, shapes)
    return dict(edits)


def _add_lora(
    edits: dict[str, Edit], layer: str, tensors: dict[str, Tensor], config: dict[str, Any], shapes: dict[str, Any]
) -> None:
    module = _WRAPPERS.sub("", layer)
    # PEFT wraps a module once per targeted parameter, so the last one has the outermost wrapper.
    endings = tuple(f".{target}" for target in config.get("target_parameters") or [])
    targeted = [name for name in shapes if f".{name}".endswith(endings) and name.rpartition(".")[0] == module]
    depth = layer.count(".base_layer")
    parameter = targeted[-1 - depth] if depth < len(targeted) else f"{layer}.weight"
    _require_fit(f"{layer}.lora_*", parameter in shapes)
    shape = shapes[parameter]
    magnitude = tensors.pop("magnitude_vector", None)
    bias = tensors.pop("B.bias", None)

    if tensors.keys() == {"embedding_A", "embedding_B"}:
        require(magnitude is None, f"DoRA on the embedding {layer} cannot be merged. Export it without --merge.")
        left = tensors["embedding_A"].mT
        right = tensors["embedding_B"].mT
    else:
        require(tensors.keys() == {"A.weight", "B.weight"}, f"The adapter is damaged: {layer} lacks lora_A or lora_B.")
        left = tensors["B.weight"].flatten(1)
        right = tensors["A.weight"].flatten(1)
    fused = bool(targeted) and len(shape) == 3
    experts = shape[0] if fused else 1
    matrix = shape[1:] if fused else (shape[0], math.prod(shape[1:]))
    rank = len(right) // experts
    _require_fit(f"{layer}.lora_*", (*left.shape, *right.shape) == (matrix[0], *[rank * experts] * 2, matrix[1]))
    if fused:  # B is (rows, r, experts) and A is (experts, r, columns), both flattened
        left = left.view(-1, rank, experts).permute(2, 0, 1)
        right = right.view(experts, rank, -1)

    require("lora_alpha" in config, f"The adapter holds {layer}.lora_*, but no adapter_config.json with lora_alpha.")
    alphas = config.get("alpha_pattern") or {}
    alpha = alphas.get(get_pattern_key(alphas, parameter if targeted else module), config["lora_alpha"])
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    edits[parameter].factors = (left.float() * scale, right)
    if magnitude is not None:
        _require_fit(f"{layer}.lora_magnitude_vector", magnitude.numel() == shape[0])
        edits[parameter].magnitude = magnitude.flatten().float()
    if bias is not None:
        _require_fit(f"{layer}.lora_B.bias", shapes.get(f"{module}.bias") == bias.shape)
        edits[f"{module}.bias"].factors = (bias[:, None], torch.full((1, 1), scale))


def _token_ids(adapter: Adapter, parameter: str) -> list[int]:
    if adapter.peft_config is None:
        return list(adapter.description.new_tokens.values())
    ids = adapter.peft_config.get("trainable_token_indices") or []
    if not isinstance(ids, dict):
        return ids
    named = [rows for module, rows in ids.items() if parameter.endswith(f"{module}.weight")]
    return (named or [*ids.values()])[0]  # a tied head is not named, and follows the embedding


def _refuse_variants(config: dict[str, Any]) -> None:
    for key in _VARIANTS:
        require(not config.get(key), f"An adapter with {key} cannot be merged. Export it without --merge.")
    init = str(config.get("init_lora_weights"))
    require(
        not init.lower().startswith(_INITS_THAT_CHANGE_THE_BASE),
        f"This adapter belongs to a base that init_lora_weights={init!r} has changed. Convert it to plain LoRA "
        "with PEFT (save_pretrained's path_initial_model_for_weight_conversion), or export it without --merge.",
    )


def _require_fit(name: str, fits: bool) -> None:
    if not fits:
        raise UserError(
            f"The adapter's tensor {name} fits nothing in the base model, by name or by shape. "
            "Give the model that it was trained on with --base."
        )

"""Adapters that were trained apart, side by side on one base."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from vl_lightning.heads.runner import Heads
from vl_lightning.model.expert_lora import route_expert_lora
from vl_lightning.model.network import Network
from vl_lightning.tuning.adapter import HEAD_PREFIX, PEFT_PREFIX
from vl_lightning.tuning.assembly import built_heads, load_tensors, stored_name
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.targets import OUTPUT_ROWS, Targets, input_rows_name

Undo = Callable[[], object]


class SwitchedAdapter:
    """PEFT holds its LoRA weights under `key`. What it trained in full is swapped into the base while it is on."""

    def __init__(self, network: Network, tuning: Tuning, key: str) -> None:
        model = network.model
        adapter = tuning.spec.adapter
        tensors = tuning.start_tensors()
        trained = tuning.targets if adapter else Targets()
        self.network = network
        self.key = key
        self._token_ids = trained.token_ids
        if trained.lora:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Already found a `peft_config`")
                inject_adapter_in_model(LoraConfig(**trained.lora | {"bias": "none"}), model, key)
            route_expert_lora(model)
        self.heads = Heads(built_heads(tuning.heads, model)).to(model.device)
        targets = {stored_name(name, key): item for name, item in model.named_parameters() if f".{key}." in name}
        targets |= self.heads.state_dict(prefix=HEAD_PREFIX, keep_vars=True)
        of_adapter = {
            name: value for name, value in tensors.items() if ".lora_" in name or name.startswith(HEAD_PREFIX)
        }
        load_tensors(targets, of_adapter, _fill, adapter.folder if adapter else tuning.spec.folder)

        base = {_plain(name): item for name, item in model.named_parameters(remove_duplicate=False)}
        whole = {base[_plain(name)]: tensors[PEFT_PREFIX + name] for name in trained.full_tensors}
        self._whole = {parameter: value.to(parameter) for parameter, value in whole.items()}
        matrices = {input_rows_name(model): model.get_input_embeddings().weight, OUTPUT_ROWS: model.lm_head.weight}
        self._rows = {matrix: tensors[name].to(matrix) for name, matrix in matrices.items() if name in tensors}
        self.heads.requires_grad_(False).eval()

    def switch_on(self) -> list[Undo]:
        """Returns the steps that restore the base, to be taken from the last to the first."""
        model = self.network.model
        undo: list[Undo] = [
            partial(setattr, self.network, "heads", self.network.heads),
            partial(select_lora, model, []),
        ]
        self.network.heads = self.heads
        select_lora(model, [self.key])
        for parameter, value in self._whole.items():
            undo.append(_swap(parameter, value))
        for matrix, rows in self._rows.items():
            if (lacking := max(self._token_ids) + 1 - len(matrix)) > 0:
                undo.append(_swap(matrix, nn.functional.pad(matrix.data, (0, 0, 0, lacking))))
            ids = torch.tensor(self._token_ids, device=matrix.device)
            undo.append(partial(matrix.data.index_copy_, 0, ids, matrix.data[ids]))
            matrix.data.index_copy_(0, ids, rows)
        return undo


def select_lora(model: PreTrainedModel, keys: list[str]) -> None:
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            module.set_adapter(keys, inference_mode=True)
    model.eval()


def _swap(parameter: nn.Parameter, value: Tensor) -> Undo:
    undo = partial(setattr, parameter, "data", parameter.data)
    parameter.data = value
    return undo


def _fill(target: Tensor, value: Tensor) -> None:
    target.detach().copy_(value)


def _plain(name: str) -> str:
    """Another adapter's LoRA may have wrapped the layer."""
    return name.replace(".base_layer", "")

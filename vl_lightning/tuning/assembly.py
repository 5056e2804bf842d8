"""Builds the network from a base model, and names its weights as an adapter folder does."""

import copy
from collections.abc import Callable, Container, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vl_lightning.errors import require
from vl_lightning.families.backbone import OUTPUT_MATRIX
from vl_lightning.heads.base import Head
from vl_lightning.model.memory import full_shape
from vl_lightning.model.network import Network
from vl_lightning.model.token_rows import TokenRows
from vl_lightning.tuning.adapter import HEAD_PREFIX, OWN_PREFIX, PEFT_PREFIX
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.targets import OUTPUT_ROWS, input_rows_name, is_tied

_OUTPUT_WEIGHT = f"{PEFT_PREFIX}{OUTPUT_MATRIX}.weight"


def assemble(model: PreTrainedModel, tuning: Tuning, gather: Callable[[Tensor], Tensor], **options: bool) -> Network:
    """A new token's row starts as the mean of the rows of the tokens that its text was before."""
    targets = tuning.targets
    token_pieces = tuning.token_pieces
    needed = max([*token_pieces, *targets.token_ids], default=0) + 1
    if needed > model.config.text_config.vocab_size:
        model.resize_token_embeddings(needed, mean_resizing=False)
        model.requires_grad_(False)
    targets.apply(model)

    def rows_of(matrix: Tensor) -> TokenRows:
        whole = gather(matrix)
        rows = [whole[token_pieces.get(token, [token])].float().mean(dim=0) for token in targets.token_ids]
        return TokenRows(targets.token_ids, torch.stack(rows))

    input_rows = rows_of(model.get_input_embeddings().weight) if targets.token_ids else None
    tied_rows = input_rows if is_tied(model) else None
    output_rows = rows_of(model.lm_head.weight) if targets.output_rows else tied_rows
    heads = built_heads(tuning.heads, model)
    return Network(model, tuning.spec.family, heads, input_rows, output_rows, **options).train()


def built_heads(heads: Mapping[str, Head], model: PreTrainedModel) -> dict[str, Head]:
    """Copies, so that the originals stay light enough to send to loader workers."""
    built = {name: copy.deepcopy(head) for name, head in heads.items()}
    for head in built.values():
        head.build(model.config.text_config.hidden_size)
    return built


def stored_name(name: str, adapter_name: str = "default") -> str:
    return PEFT_PREFIX + name.replace(f".{adapter_name}.", ".").replace(
        "lora_magnitude_vector.weight", "lora_magnitude_vector"
    )


def stored_tensors(network: Network, also: Container[str] = ()) -> dict[str, Tensor]:
    """What an adapter holds: the parameters that train or that `also` names, and all that the heads have."""
    named = ((stored_name(name), parameter) for name, parameter in network.model.named_parameters())
    tensors: dict[str, Tensor] = {name: item for name, item in named if item.requires_grad or name in also}
    if network.input_rows:
        tensors[input_rows_name(network.model)] = network.input_rows.rows
    if network.output_rows and network.output_rows is not network.input_rows:
        tensors[OUTPUT_ROWS] = network.output_rows.rows
    return tensors | network.heads.state_dict(prefix=HEAD_PREFIX, keep_vars=True)


def subclass_tensors(module: nn.Module, network: Network, also: Container[str] = ()) -> dict[str, Tensor]:
    """Of a subclass of the LightningModule: parameters that train or that `also` names, and persistent buffers."""
    of_network = {*network.parameters(), *network.buffers()}
    tensors: list[tuple[str, Tensor]] = [
        (name, item) for name, item in module.named_parameters() if item.requires_grad or OWN_PREFIX + name in also
    ]
    for prefix, owner in module.named_modules():
        buffers = owner.named_buffers(prefix, recurse=False)
        tensors += [item for item in buffers if item[0].rpartition(".")[2] not in owner._non_persistent_buffers_set]
    return {OWN_PREFIX + name: tensor for name, tensor in tensors if tensor not in of_network}


def with_tied_copy(network: Network, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """PEFT wants a tied matrix under both of its names."""
    input_weight = f"{PEFT_PREFIX}{network.backbone.input_matrix}.weight"
    if input_weight in tensors and is_tied(network.model):
        return tensors | {_OUTPUT_WEIGHT: tensors[input_weight].clone()}
    return tensors


def load_start(
    network: Network, tuning: Tuning, gather: Callable[[Tensor], Tensor], scatter: Callable[[Tensor, Tensor], None]
) -> None:
    """Loads the adapter to continue. What the tuning adds to it keeps its fresh values."""
    values = tuning.start_tensors()
    inherited = tuning.spec.inherited

    def is_expected(name: str) -> bool:
        if name.startswith(HEAD_PREFIX):
            return name.split(".")[1] in inherited.heads
        return name in values or tuning.spec.adapter is not None and ".lora_" in name

    targets = {name: tensor for name, tensor in stored_tensors(network).items() if is_expected(name)}
    for name in (input_rows_name(network.model), OUTPUT_ROWS):
        if name in targets and len(values[name]) < full_shape(targets[name])[0]:
            values[name] = torch.cat([values[name], gather(targets[name])[len(values[name]) :].to(values[name])])
    load_tensors(targets, values, scatter, tuning.spec.weights_folder)


def load_tensors(
    targets: Mapping[str, Tensor],
    values: Mapping[str, Tensor],
    scatter: Callable[[Tensor, Tensor], None],
    where: object,
) -> None:
    """Every target must have a value of its shape, and every value a target."""
    missing = [name for name in targets if name not in values]
    require(not missing, f"{where} lacks {len(missing)} of the tensors that this model trains, such as {missing[:3]}.")
    tied_copies = [
        f"{PEFT_PREFIX}{OUTPUT_MATRIX}.{end}" for name in targets for end in name.split(".embed_tokens.")[1:]
    ]
    unused = [name for name in values if name not in targets and name not in tied_copies]
    require(not unused, f"{where} has {len(unused)} tensors that this model has no place for, such as {unused[:3]}.")
    for name, target in targets.items():
        require(
            values[name].shape == full_shape(target),
            f"{where} has {name} with shape {list(values[name].shape)}, but this model needs "
            f"{list(full_shape(target))}. Use the base model and LoRA settings that it was trained with.",
        )
        scatter(target, values[name])

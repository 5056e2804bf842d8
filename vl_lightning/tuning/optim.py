"""Parameter groups and the optimizer."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vl_lightning.errors import UserError, import_class, require, require_extra
from vl_lightning.model.memory import full_shape
from vl_lightning.model.network import Network
from vl_lightning.options import Optimizer
from vl_lightning.tuning.loading import import_bitsandbytes_offline

GROUPS = ("base", "lora", "head", "vision", "merger")


def group_name(group: dict[str, Any], place: int) -> str:
    """A user's own groups may have none."""
    return group.get("name", f"group{place}")


def parameter_groups(network: Network, options: Optimizer, of_subclass: Sequence[Tensor] = ()) -> list[dict[str, Any]]:
    """base, lora, head, vision and merger, each with and without decay. A subclass's count as heads."""
    rates = {group: getattr(options, f"{group}_lr", None) for group in GROUPS}
    parts: dict[Any, str] = network.backbone.parameter_parts()
    heads = {*network.heads.parameters(), *of_subclass}
    lora = {
        parameter
        for module in network.model.modules()
        for name in getattr(module, "adapter_layer_names", ())
        for parameter in getattr(module, name).parameters()
    }
    members: dict[tuple[str, bool], list[Tensor]] = {}
    for parameter in dict.fromkeys([*network.parameters(), *of_subclass]):
        if not parameter.requires_grad:
            continue
        part = parts.get(parameter, "")
        if parameter in heads:
            group = "head"
        elif part in rates and (rates[part] is not None or parameter not in lora):
            group = part
        else:
            group = "lora" if parameter in lora else "base"
        members.setdefault((group, len(full_shape(parameter)) >= 2), []).append(parameter)
    return [
        {
            "name": group if decays else f"{group}_no_decay",
            "params": members[group, decays],
            "lr": options.lr if rates[group] is None else rates[group],
            "weight_decay": options.weight_decay if decays else 0.0,
        }
        for group in GROUPS
        for decays in (True, False)
        if (group, decays) in members
    ]


def optimizer_class(options: Optimizer) -> Callable[..., torch.optim.Optimizer]:
    if options.name == "adamw_8bit":
        require_extra("bitsandbytes", "model.optimizer.name adamw_8bit")
        import_bitsandbytes_offline()
    names = {
        "adamw": "torch.optim.AdamW",
        "adam": "torch.optim.Adam",
        "sgd": "torch.optim.SGD",
        "adamw_8bit": "bitsandbytes.optim.AdamW8bit",
    }
    kind = import_class(names.get(options.name, options.name), "model.optimizer.name")
    require(
        isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer),
        f"model.optimizer.name: {options.name} is not a torch.optim.Optimizer.",
    )
    try:
        inspect.signature(kind).bind([], lr=options.lr, **options.init_args)
    except TypeError as error:
        raise UserError(f"model.optimizer.init_args do not suit {kind.__name__}: {error}.") from error
    return kind


def make_optimizer(
    network: Network, options: Optimizer, may_fuse: bool, of_subclass: Sequence[Tensor] = ()
) -> torch.optim.Optimizer:
    adam = {"betas": tuple(options.betas), "eps": options.eps}
    fused = {"fused": may_fuse or None}
    arguments: dict[str, Any] = {
        "adamw": adam | fused,
        "adam": adam | fused,
        "adamw_8bit": adam,
        "sgd": {"momentum": options.momentum},
    }.get(options.name, {})  # type: ignore[assignment]
    groups = parameter_groups(network, options, of_subclass)
    optimizer = optimizer_class(options)(groups, lr=options.lr, **arguments | options.init_args)
    # Otherwise a fused step would unscale fp16 gradients by itself, and Lightning could neither clip nor measure them.
    optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
    if hasattr(optimizer, "mng"):  # bitsandbytes: the sparse gradients of embeddings are unstable with 8-bit state
        owners: list[Any] = [(module, "weight") for module in network.modules() if isinstance(module, nn.Embedding)]
        owners += [(network.model.lm_head, "weight"), (network.input_rows, "rows"), (network.output_rows, "rows")]
        for module, name in owners:
            if module is not None:
                optimizer.mng.register_module_override(module, name, {"optim_bits": 32})
    return optimizer

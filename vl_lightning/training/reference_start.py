"""The reference for scoring weights that were trained against one: the weights that their run started from."""

from pathlib import Path

import torch

from vl_lightning.errors import UserError, require
from vl_lightning.model.network import Network
from vl_lightning.options import LoRA
from vl_lightning.run_folder import RunFolder
from vl_lightning.strategies.placement import Placement
from vl_lightning.strategies.reference import StartingWeights
from vl_lightning.tuning.adapter import Adapter, weights_hash
from vl_lightning.tuning.assembly import load_start
from vl_lightning.tuning.loading import load_base
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.spec import ModelSpec


def present_reference(network: Network, placement: Placement) -> StartingWeights:
    return StartingWeights((parameter for parameter in network.parameters() if parameter.requires_grad), placement)


def starting_adapter(spec: ModelSpec) -> Path | None:
    """The one that the run of these weights continued. None if it began from its base."""
    parent = spec.inherited.parent
    if not parent or parent.get("is_base"):
        return None
    run = RunFolder.around(spec.weights_folder)
    named = parent.get("folder")
    places = [*([run.start] if run else []), *([Path(named)] if named else [])]
    for folder in places:
        if Adapter.is_at(folder) and parent.get("hash") in (None, weights_hash(folder)):
            return folder
    if named and "hash" not in parent and (named == spec.inherited.base or (Path(named) / "config.json").is_file()):
        return None
    raise UserError(
        f"{spec.weights_folder} is scored against the weights that its run started from ({named or 'not recorded'}), "
        "and those are not here. Give the whole run folder, or score it with model.objective SFT."
    )


def reference_of_run(network: Network, tuning: Tuning, placement: Placement) -> StartingWeights:
    """`network` must be as it is before its adapter is loaded."""
    spec = tuning.spec
    start = starting_adapter(spec)
    if spec.adapter is None:
        require(start is None, f"{spec.name} is merged, and its reference is not. Give one of its run's checkpoints.")
        return _of_whole_model(network, spec, placement)
    if start:
        parent = Tuning(ModelSpec(str(start), base=spec.name), LoRA(), [], [], tuning.heads, None, False)
        load_start(network, parent, placement.gather, placement.scatter)
    return present_reference(network, placement)


def _of_whole_model(network: Network, spec: ModelSpec, placement: Placement) -> StartingWeights:
    advice = "Give one of its run's checkpoints."
    require(not placement.shards_weights, f"The reference of the whole model {spec.name} cannot be sharded. {advice}")
    parent = spec.inherited.parent
    run = RunFolder.around(spec.folder)
    name = str(run.base) if run and (run.base / "config.json").is_file() else parent.get("folder")
    require(name, f"{spec.name} does not say which weights its run started from. {advice}")
    start = ModelSpec(str(name), revision=parent.get("revision"))
    values = load_base(start, network.model.dtype, torch.device("cpu"), None).state_dict()
    parameters = {name.replace(".base_layer", ""): item for name, item in network.model.named_parameters()}
    changed = {parameter: values[name] for name, parameter in parameters.items() if name in values}
    require(all(value.shape == item.shape for item, value in changed.items()), f"{spec.name} has more tokens. {advice}")
    reference = StartingWeights(changed, placement)
    for parameter, value in changed.items():
        placement.scatter(parameter, value)
    reference.swap(placement)
    return reference

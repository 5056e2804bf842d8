"""Where each tensor on disk lies in the loaded model, according to transformers' own conversion mapping."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from vl_lightning.errors import require
from vl_lightning.export.merge_files import Stored


@dataclass(frozen=True)
class Place:
    """A stored tensor is `parameter[expert, first_row:]`, or `parameter[first_row:]` if it is no single expert's."""

    parameter: str
    expert: int | None = None
    first_row: int = 0
    transposed: bool = False
    """Its last two dimensions are swapped on disk."""


def find_places(model: PreTrainedModel, stored: dict[str, Stored]) -> dict[str, Place]:
    """Tensors that transformers doesn't load get no place."""
    loaded = model.state_dict()
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    places = {}
    sources: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # parameter: pattern: names
    for name in sorted(stored, key=dot_natural_key):
        parameter, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, loaded)
        if parameter not in loaded and name in loaded:
            parameter = name
            pattern = None
        if parameter in loaded and pattern is None:
            places[name] = Place(parameter)
        elif parameter in loaded:
            sources[parameter][pattern].append(name)

    for parameter, names in sources.items():
        converter = by_pattern[next(iter(names))]
        groups = [names[pattern] for pattern in converter.source_patterns if pattern in names]
        places |= _converted(parameter, tuple(loaded[parameter].shape), converter.operations, groups, stored)
    return places


def _converted(
    parameter: str, shape: tuple[int, ...], operations: list[Any], groups: list[list[str]], stored: dict[str, Stored]
) -> dict[str, Place]:
    steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in operations]
    if steps == [("Transpose", None)]:
        name = groups[0][0]
        return {name: Place(parameter, transposed=stored[name].shape != shape)}

    per_expert = steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
    require(
        per_expert or steps == [("Concatenate", 0)],
        f"This version of transformers converts {parameter} in a way that merging does not know. Upgrade vl_lightning.",
    )
    places = {}
    filled: dict[int | None, int] = defaultdict(int)
    for group in groups:
        for number, name in enumerate(group):
            expert = number if per_expert else None
            places[name] = Place(parameter, expert, filled[expert])
            filled[expert] += stored[name].length
    return places

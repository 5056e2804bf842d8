"""The families, by the type that a model's config names."""

from dataclasses import asdict, is_dataclass, replace
from typing import Any

from transformers import PreTrainedModel

from vl_lightning.errors import UserError, require
from vl_lightning.families import qwen, smolvlm
from vl_lightning.families.backbone import Backbone
from vl_lightning.families.family import Family

FAMILIES: dict[str, Family] = {**qwen.FAMILIES, **smolvlm.FAMILIES}
USUAL_FAMILY = "qwen3_vl"


def family_of(model_type: object, name: str) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(f"{name} is a {model_type!r} model. vl_lightning trains these types: {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]


def describe_family(family: Family) -> dict[str, Any]:
    """What sets it apart from those that we ship, which a later release may correct. Empty for one of these."""
    if family in (*qwen.FAMILIES.values(), *smolvlm.FAMILIES.values()):
        return {}
    kind = type(family)
    settings: dict[str, Any] = asdict(family) if is_dataclass(family) else {}
    return {"class_path": f"{kind.__module__}.{kind.__qualname__}", "settings": settings}


def family_as_trained(model_type: object, name: str, described: dict[str, Any]) -> Family:
    family = family_of(model_type, name)
    if not described:
        return family
    class_path = str(described.get("class_path"))
    require(
        class_path.rpartition(".")[2] == type(family).__name__,  # a script's class is in __main__ only while it trains
        f"These weights were trained with the family {class_path}. Put it into FAMILIES[{model_type!r}] first, "
        "as in training.",
    )
    try:
        return replace(family, **described["settings"]) if is_dataclass(family) else family
    except (KeyError, TypeError) as error:
        raise UserError(f"The stored settings of the family {class_path} do not suit it: {error}.") from error


def backbone_of(model: PreTrainedModel) -> Backbone:
    return FAMILIES[model.config.model_type].backbone(model)


def present_name(name: str) -> str:
    """What a parameter that an old adapter names is called today."""
    for old, new in qwen.OLD_NAMES:
        name = old.sub(new, name)
    return name

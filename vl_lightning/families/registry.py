"""The families, by the type that a model's config names."""

from transformers import PreTrainedModel

from vl_lightning.errors import UserError
from vl_lightning.families import qwen, smolvlm
from vl_lightning.families.backbone import Backbone
from vl_lightning.families.family import Family

FAMILIES: dict[str, Family] = {**qwen.FAMILIES, **smolvlm.FAMILIES}
USUAL_FAMILY = "qwen3_vl"


def family_of(model_type: object, name: str) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(f"{name} is a {model_type!r} model. vl_lightning trains these types: {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]


def backbone_of(model: PreTrainedModel) -> Backbone:
    return FAMILIES[model.config.model_type].backbone(model)


def present_name(name: str) -> str:
    """What a parameter that an old adapter names is called today."""
    for old, new in qwen.OLD_NAMES:
        name = old.sub(new, name)
    return name

"""Small real models with the real chat templates."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from vl_lightning.families import smolvlm
from vl_lightning.families.qwen.small import make_model
from vl_lightning.families.smolvlm.small import make_model as make_smolvlm

TEMPLATES = {"qwen2_vl": "qwen2_5_vl", "qwen2_5_vl": "qwen2_5_vl", "qwen3_vl": "qwen3_vl", "qwen3_vl_moe": "qwen3_vl"}


def template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@cache
def tiny_model(root, model_type="qwen3_vl", tied=False):
    folder = root / f"{model_type}{'-tied' * tied}"
    with FileLock(f"{folder}.lock"):
        # At the default range the loss hardly reacts to pixels or positions.
        if not folder.exists() and model_type in smolvlm.FAMILIES:
            make_smolvlm(folder, model_type, width=32, tied=tied, initializer_range=0.15)
        elif not folder.exists():
            chat = template(TEMPLATES.get(model_type, "qwen3_5_think"))
            make_model(folder, model_type, width=32, tied=tied, initializer_range=0.15, chat_template=chat)
    return folder

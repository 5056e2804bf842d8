"""The slow imports of a run, for the server that ranks fork from."""

from importlib import import_module
from importlib.util import find_spec

from vl_lightning.families.registry import FAMILIES
from vl_lightning.tuning.loading import import_bitsandbytes_offline

import_bitsandbytes_offline()
for name in ("module", "datamodule", "strategies.fsdp", "strategies.zero"):
    import_module(f"vl_lightning.{name}")
for name in FAMILIES:
    import_module(f"transformers.models.{name}.modeling_{name}")
for name in ("pytest", "transformers.models.qwen3_vl.processing_qwen3_vl"):
    import_module(name)
if find_spec("deepspeed"):
    import_module("vl_lightning.strategies.zero_placement")

"""Loads the base model."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig, PreTrainedModel

from vl_lightning.errors import UserError, require
from vl_lightning.families.backbone import OUTPUT_MATRIX
from vl_lightning.tuning.spec import ModelSpec


def load_base(
    spec: ModelSpec, dtype: torch.dtype, device: torch.device, quantization: str | None, **options: Any
) -> PreTrainedModel:
    """Frozen, with SDPA attention. `options` go to `from_pretrained`."""
    import_bitsandbytes_offline()
    if spec.random_weights:
        with seeded_on_the_host(0, device):  # an adapter must find the same base again
            return _from_config(spec, dtype).requires_grad_(False)
    if spec.stored_quantization:
        options["device_map"] = {"": device}
    elif quantization:
        options["device_map"] = {"": device}
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=quantization == "nf4",
            load_in_8bit=quantization == "int8",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=[*spec.family.vision_modules, OUTPUT_MATRIX],
        )
    folder = spec.weight_files()[0].parent
    try:
        with spec.family.loading(spec.config, spec.weight_files()), _without_sampling_warnings():
            model, report = AutoModelForImageTextToText.from_pretrained(
                folder,
                config=spec.new_config(),
                dtype=dtype,
                attn_implementation="sdpa",
                use_safetensors=True,
                use_kernels=False,  # by default it runs code from the Hub, and undoes our `forward` wrappers
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **options,
            )
    except (SafetensorError, OSError) as error:
        raise UserError(f"The weights in {folder} cannot be read: {error}. Download them again.") from error
    # transformers would fill these with random numbers and go on.
    absent = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
    require(
        not absent,
        f"{len(absent)} tensors in {folder} are missing or of another shape than the config says, such as "
        f"{absent[:3]}. Download it again; for a shape changed by model.config_overrides, set model.random_weights.",
    )
    for module in model.modules():
        # On such a CPU, bitsandbytes would repack its weights at the first validation, for inference alone.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model.requires_grad_(False)


@contextmanager
def _without_sampling_warnings() -> Iterator[None]:
    """transformers frowns on the temperature of 0 that a greedy export has for servers. We never read that file."""
    log = logging.getLogger("transformers.generation.configuration_utils")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def seeded_on_the_host(seed: int, device: torch.device) -> Iterator[None]:
    """Lightning builds a model on its GPU, whose generator draws other numbers. ZeRO-3 does in any case."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


def import_bitsandbytes_offline() -> None:
    """PEFT imports bitsandbytes if it is installed, and on some CPUs that fetches and runs a kernel from the Hub."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    installed = {"kernels": import_module("kernels")} if find_spec("kernels") else {}
    log = logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    log.disabled = True
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update(installed)
        log.disabled = False


def skeleton(spec: ModelSpec, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """The architecture with no memory behind its parameters."""
    import_bitsandbytes_offline()
    with init_empty_weights(include_buffers=False):
        model = _from_config(spec, dtype)
    model.tie_weights()
    return model.requires_grad_(False)


def _from_config(spec: ModelSpec, dtype: torch.dtype) -> PreTrainedModel:
    return AutoModelForImageTextToText.from_config(spec.new_config(), dtype=dtype, attn_implementation="sdpa")

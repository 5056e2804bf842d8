"""Which adapters vLLM loads whole."""

from collections.abc import Iterable, Mapping
from typing import Any


def refused_parts(config: Mapping[str, Any], has_whole_modules: bool = False, has_rows: bool = False) -> list[str]:
    """What makes its loader refuse an adapter with this PEFT config. The flags are for what only the tensors tell."""
    parts = {
        "DoRA": config.get("use_dora"),
        "trained biases": config.get("bias", "none") != "none" or config.get("lora_bias"),
        "modules trained in full": config.get("modules_to_save") or has_whole_modules,
        "trained token rows": config.get("trainable_token_indices") or has_rows,
    }
    return [part for part, is_present in parts.items() if is_present]


def adapts_vision(names: Iterable[str], vision_modules: tuple[str, ...]) -> bool:
    """vLLM drops that part of an adapter without an error."""
    return any(name.startswith(vision_modules) for name in names)

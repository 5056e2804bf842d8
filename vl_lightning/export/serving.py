"""The commands and the request with which servers answer as validation did."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vl_lightning.export.asking import Asking
from vl_lightning.export.merge_edits import adapter_tensors
from vl_lightning.export.processor_files import CHAT_TEMPLATE
from vl_lightning.families.serving import Flags
from vl_lightning.rollouts.vllm.adapters import adapts_vision, refused_parts
from vl_lightning.tuning.adapter import TOKEN_ROWS, Adapter, Description
from vl_lightning.tuning.spec import ModelSpec

LOCAL_BASE = "BASE"
_ADAPTER_NAME = "tuned"
_WITH_VLLM = "To serve it with vLLM"
_WITH_LLAMA_CPP = "With llama.cpp, once it is converted to GGUF"
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)
_VLLM_STOP_TEXTS = 4


@dataclass
class Instructions:
    commands: dict[str, str] = field(default_factory=dict)
    """By the words that introduce each."""
    requests: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def before_requests(self) -> str:
        which = "this" if len(self.requests) == 1 else "the request of the row's source"
        return f"Post {which} to /v1/chat/completions, with your media, and each {{field}} filled in"

    def lines(self) -> list[str]:
        lines = [f"{words}:\n  {command}" for words, command in self.commands.items()]
        if self.requests:
            bodies = [f"  {json.dumps(request, ensure_ascii=False)}" for request in self.requests]
            lines.append("\n".join([f"{self.before_requests}:", *bodies]))
        return lines + self.notes


class Serving:
    """Of a result: a whole model, or else `spec.adapter`."""

    def __init__(self, spec: ModelSpec, description: Description, asking: Asking, is_whole: bool) -> None:
        self._spec = spec
        self._description = description
        self._asking = asking
        self._adapter = None if is_whole else spec.adapter
        self._flags = spec.family.server_flags(spec.config, asking.processor, is_adapter=not is_whole)

    def instructions(self, folder: Path) -> Instructions:
        looks_like_a_flag = str(folder).startswith("-")
        return self._instructions(f"./{folder}" if looks_like_a_flag else str(folder), self._spec.name)

    def public_instructions(self) -> Instructions:
        """With no path of this machine: they are run in the folder."""
        return self._instructions(".", self._spec.name if self._spec.revision else LOCAL_BASE)

    def _instructions(self, folder: str, base: str) -> Instructions:
        if self._spec.random_weights or not self._asking.writes_text:
            return Instructions()
        if self._adapter and (fault := self._why_not_served(self._adapter)):
            return Instructions(notes=[f"{fault} To serve it, export with --merge."])
        if self._adapter:
            vllm = self._vllm(base, self._adapter_flags(self._adapter, folder))
            return Instructions({_WITH_VLLM: vllm}, self._asking.requests(_ADAPTER_NAME), self._notes())
        commands = {_WITH_VLLM: self._vllm(folder, {}), _WITH_LLAMA_CPP: self._llama_server()}
        return Instructions(commands, self._asking.requests(folder), self._notes())

    def _vllm(self, model: str, of_adapter: Flags) -> str:
        asking = self._asking
        flags = of_adapter | self._flags.vllm
        if asking.reasons and self._flags.reasoning_parser:
            flags["--reasoning-parser"] = self._flags.reasoning_parser
        if asking.generation.schema is not None:
            flags["--structured-outputs-config"] = {"backend": "guidance"}
        if asking.banned:
            flags["--masked-token-ids"] = asking.banned
        stops = len(asking.generation.stop)
        environment = f"VLLM_MAX_STOP_STRINGS={stops} " if stops > _VLLM_STOP_TEXTS else ""
        return environment + _command(["vllm", "serve", model], flags)

    def _adapter_flags(self, adapter: Adapter, folder: str) -> Flags:
        """vLLM reads nothing but the weights from an adapter's folder, unless it is told to."""
        flags: Flags = {"--revision": self._spec.revision} if self._spec.revision else {}
        flags["--enable-lora"] = True
        named = {"name": _ADAPTER_NAME, "path": folder}
        flags["--lora-modules"] = named if "," in folder else f"{_ADAPTER_NAME}={folder}"
        if (rank := _highest_rank(adapter)) > _VLLM_RANKS[0]:
            flags["--max-lora-rank"] = next(allowed for allowed in _VLLM_RANKS if allowed >= rank)
        if adapts_vision(adapter_tensors(adapter), self._spec.family.vision_modules):
            flags["--enable-tower-connector-lora"] = True
        if self._description.preprocessing.get("processor_path"):
            flags["--tokenizer"] = folder
        if self._asking.chat_template:
            flags["--chat-template"] = f"{folder}/{CHAT_TEMPLATE}"
        flags["--generation-config"] = folder
        return flags

    def _llama_server(self) -> str:
        options = self._asking.generation
        flags: Flags = {"--model": "model.gguf", "--mmproj": "mmproj.gguf"}
        flags |= self._flags.llama_cpp
        if self._asking.can_think:
            flags["--reasoning"] = "on" if options.thinking else "off"  # it never leaves this to the template
        if options.repetition_penalty != 1:
            flags["--repeat-last-n"] = -1
        if options.temperature:
            flags["--samplers"] = "penalties;temperature;top_k;top_p"  # by default the temperature comes last
        return _command(["llama-server"], flags)

    def _why_not_served(self, adapter: Adapter) -> str | None:
        if adapter.peft_config is None:
            return "This was trained without LoRA, so only vl_lightning loads it."
        names = list(adapter_tensors(adapter))
        has_whole_modules = any(".lora_" not in name and not name.endswith((TOKEN_ROWS, ".bias")) for name in names)
        refused = refused_parts(adapter.peft_config, has_whole_modules, any(n.endswith(TOKEN_ROWS) for n in names))
        if _highest_rank(adapter) > _VLLM_RANKS[-1]:
            refused.append(f"a rank above {_VLLM_RANKS[-1]}")
        if refused:
            return f"vLLM refuses adapters with {', '.join(refused)}."
        if self._spec.config_overrides:
            return "This was trained with model.config_overrides, which a server of its base lacks."
        return None

    def _notes(self) -> list[str]:
        notes = self._asking.notes()
        if room := self._description.preprocessing.get("fit_tokens"):
            notes.append(f"Rows above {room:,} tokens had their media shrunk to fit. A server does not shrink them.")
        if self._adapter and self._description.quantization:
            notes.append(f"This was trained on a base in {self._description.quantization}, so evaluate it as served.")
        if self._adapter and (self._adapter.peft_config or {}).get("target_parameters"):
            notes.append("vLLM takes LoRA on fused experts for some models only. For the others, export with --merge.")
        return notes


def _highest_rank(adapter: Adapter) -> int:
    config = adapter.peft_config or {}
    return max([config.get("r", 0), *(config.get("rank_pattern") or {}).values()])


def _command(start: list[str], flags: Flags) -> str:
    words = list(start)
    for name, value in flags.items():
        words.append(name)
        if isinstance(value, dict):
            words.append(json.dumps(value, ensure_ascii=False))
        elif isinstance(value, list):
            words += map(str, value)
        elif value is not True:
            words.append(str(value))
    return shlex.join(words)

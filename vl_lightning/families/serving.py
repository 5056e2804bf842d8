"""What servers must be told of a family's model, as they do not read it from its folder."""

from dataclasses import dataclass, field

Flags = dict[str, object]
"""By name, with the dashes. A dict is given as JSON, a list as several words, and True as the name alone."""


@dataclass(frozen=True)
class ServerFlags:
    vllm: Flags = field(default_factory=dict)
    llama_cpp: Flags = field(default_factory=dict)
    reasoning_parser: str = ""
    """The parser with which vLLM tells the model's reasoning from its answer."""

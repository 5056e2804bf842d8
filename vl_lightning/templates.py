"""The system turn and prompt that weights were validated with, so that they are asked in the same way later."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vl_lightning.data.layouts.templates import Learned, field_names, is_filled
from vl_lightning.errors import did_you_mean, require
from vl_lightning.options import Source, as_options

BySource = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Templates:
    system: str | None = None
    prompt: str | None = None
    columns: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_source(cls, stored: BySource, name: str) -> "Templates":
        require(name in stored, f"The run had no source {name!r}.{did_you_mean(name, stored)} It had: {list(stored)}.")
        return as_options(cls, stored[name], "The adapter's templates")

    @classmethod
    def common_to(cls, stored: BySource) -> "Templates":
        """What all sources agree on."""
        each = [vars(cls.of_source(stored, name)) for name in stored]
        first = each[0] if each else {}
        return cls(**{key: value for key, value in first.items() if all(other[key] == value for other in each)})

    def as_fallback(self) -> "Templates":
        """For other rows than the run's, which may bring a question of their own."""
        return replace(self, system=self.system and Learned(self.system), prompt=self.prompt and Learned(self.prompt))

    def record_for(self, question: str) -> dict[str, str]:
        """It goes into the prompt's one field. Otherwise, or if it has the prompt's wording already, it is whole."""
        fields = field_names(self.prompt)
        fills = self.prompt and len(fields) == 1 and not is_filled(self.prompt, question)
        return {fields[0] if fills else "question": question}

    def under(self, source: Source) -> Source:
        """The source, with these texts where it sets none."""
        system = self.system if source.system is None else source.system
        prompt = self.prompt if source.prompt is None else source.prompt
        return replace(source, system=system, prompt=prompt)

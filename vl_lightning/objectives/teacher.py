"""How an objective names its teacher."""

from dataclasses import dataclass, field

from vl_lightning.data.layouts.templates import field_names
from vl_lightning.errors import require, require_choice, require_extra
from vl_lightning.options import require_positive

_OF_THE_ROW = ("question", "answer")


@dataclass(frozen=True)
class Teacher:
    """Another model that scores a run's samples, and what it is shown of their rows. `Distill` explains each field."""

    path: str
    base: str | None = None
    quantization: str | None = None
    prompt: str | None = None
    system: str | None = None
    limits: dict[str, float | None] = field(default_factory=dict)
    """Of pixels and frames, under the data module's names."""

    def __post_init__(self) -> None:
        require(self.path.strip(), "model.objective.teacher is empty. Give a Hub id, or a model's or run's folder.")
        require_positive("model.objective", **{f"teacher_{name}": value for name, value in self.limits.items()})
        if self.quantization is not None:
            require_choice("model.objective.teacher_quantization", self.quantization, ("nf4", "int8"))
            require_extra("bitsandbytes", "model.objective.teacher_quantization")
        for name, text in (("prompt", self.prompt), ("system", self.system)):
            remedy = 'Quote it, as in "{question} Hint: {hint}".'
            require(isinstance(text, str | None), f"model.objective.teacher_{name} must be a text. {remedy}")
        require(self.prompt is None or self.prompt.strip(), "model.objective.teacher_prompt is empty. Remove it.")

    @property
    def columns(self) -> tuple[str, ...]:
        """The keys of a record that only the teacher is shown."""
        names = [name for name in field_names(self.prompt) + field_names(self.system) if name not in _OF_THE_ROW]
        return tuple(dict.fromkeys(key for name in names for key in (name, name.partition(".")[0])))

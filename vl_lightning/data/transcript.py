"""What happened in an episode after its row's own prompt."""

import io
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import PIL.Image

from vl_lightning.data.media import load_image
from vl_lightning.data.row import Image, Part, Turn

Ending = Literal["done", "answered", "max_turns", "cut", "length", "timeout", "error"]
ENDINGS: tuple[Ending, ...] = get_args(Ending)

_THUMBNAIL = (256, 256)


@dataclass
class Transcript:
    turns: list[Turn] = field(default_factory=list)
    """The model's turns with all that it wrote, the tools' results, and the environment's observations."""
    opening: tuple[Part, ...] = ()
    """What the environment's `reset` has added to the prompt."""
    ending: Ending = "answered"
    failure: str = ""
    """With a timeout or an error: what happened."""
    tool_calls: int = 0
    tool_errors: int = 0
    reward: float | None = None
    """The environment's."""
    environment: object = None

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The turns as transformers and TRL write them. Pictures are PIL images."""
        messages = []
        names: list[str] = []  # of the calls that await their results
        for turn in self.turns:
            message: dict[str, Any] = {"role": turn.role, "content": _content(turn.parts)}
            if turn.tool_calls:
                names = [call["name"] for call in turn.tool_calls]
                message["content"] = message["content"].partition("<tool_call>")[0].strip()
                message["tool_calls"] = [{"type": "function", "function": call} for call in turn.tool_calls]
            if turn.role == "tool" and names:
                message["name"] = names.pop(0)
            messages.append(message)
        return messages

    @property
    def shown_turns(self) -> list[Turn]:
        return [Turn("user", self.opening), *self.turns] if self.opening else self.turns

    def figures(self) -> dict[str, float]:
        counts = {
            "turns": sum(turn.role == "assistant" for turn in self.turns),
            "tool_calls": self.tool_calls,
            "tool_errors": self.tool_errors,
        }
        endings = {f"ending/{name}": name == self.ending for name in ENDINGS}
        return {name: float(value) for name, value in (counts | endings).items()}

    def record(self) -> dict[str, Any]:
        """For a line of predictions."""
        turns = []
        for turn in self.shown_turns:
            text = "".join(part if isinstance(part, str) else "<image>" for part in turn.parts)
            turns.append({"role": turn.role, "content": text})
        return {"turns": turns, "ending": self.ending} | ({"failure": self.failure} if self.failure else {})

    def portable(self, with_pictures: bool) -> "Transcript":
        """Small enough to go to other ranks: without the environment, and with thumbnails or no pictures."""

        def lighter(parts: tuple[Part, ...]) -> tuple[Part, ...]:
            if not with_pictures:
                return tuple(part if isinstance(part, str) else "<image>" for part in parts)
            return tuple(_thumbnail(part) if isinstance(part, Image) else part for part in parts)

        turns = [Turn(turn.role, lighter(turn.parts)) for turn in self.turns]
        return replace(self, turns=turns, opening=lighter(self.opening), environment=None)


def _content(parts: tuple[Part, ...]) -> str | list[dict[str, Any]]:
    if not any(isinstance(part, Image) for part in parts):
        return "".join(map(str, parts))
    return [
        {"type": "image", "image": PIL.Image.fromarray(load_image(part))}
        if isinstance(part, Image)
        else {"type": "text", "text": part}
        for part in parts
    ]


def _thumbnail(image: Image) -> Image:
    picture = PIL.Image.fromarray(load_image(image))
    picture.thumbnail(_THUMBNAIL)
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90)
    return Image(file.getvalue())

"""An agent's demo: a closed box. What colour is in it shows only once it is open."""

import json
import random
from pathlib import Path

import PIL.Image

from vl_lightning.demo.shapes import COLOURS, SHAPES, picture_of
from vl_lightning.rollouts import Environment

_QUESTION = "Colour?"
_OPEN = "open"
_IN_VAIN = "tap"


class ClosedBox(Environment):
    def reset(self, answer: str, case: int) -> None:  # type: ignore[override]
        self.answer = answer
        self.content = _content(answer, case)
        self.is_open = False

    def step(self, action: str) -> tuple[PIL.Image.Image | None, float, bool]:
        if action == _OPEN and not self.is_open:
            self.is_open = True
            return self.content, 0.0, False
        return None, float(action == self.answer), True


def make_boxes(folder: Path) -> None:
    """The guesses teach the words of the game alone: they tap the box, or open it and name any colour."""
    generator = random.Random(0)
    cases = [{"question": _QUESTION, "answer": generator.choice(list(COLOURS)), "case": case} for case in range(1124)]
    guesses = []
    for case in range(1024):
        turns = [_QUESTION, _IN_VAIN]
        images = []
        if case % 4:
            turns[1:] = [_OPEN, "<image>", generator.choice(list(COLOURS))]
            images.append(f"{case}.png")
            _content(generator.choice(list(COLOURS)), case).save(folder / images[0])
        messages = [{"role": "assistant" if place % 2 else "user", "content": text} for place, text in enumerate(turns)]
        guesses.append({"messages": messages, "images": images})
    for name, rows in {"train": cases[:1024], "val": cases[1024:], "train_guesses": guesses}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _content(colour: str, case: int) -> PIL.Image.Image:
    generator = random.Random(case)
    return picture_of(colour, generator.choice(SHAPES), generator)

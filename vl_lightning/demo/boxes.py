"""The agent's demo: a closed box, whose content can be known only by looking."""

import json
import random
from pathlib import Path

import PIL.Image

from vl_lightning.demo.shapes import COLOURS, SHAPES, picture_of
from vl_lightning.rollouts import Environment

_QUESTION = "Colour?"
_LOOK = "look"


class ClosedBox(Environment):
    def reset(self, answer: str, case: int) -> None:  # type: ignore[override]
        self.colour = answer
        self.content = _content(answer, case)

    def step(self, action: str) -> tuple[PIL.Image.Image | None, float, bool]:
        if action == _LOOK:
            return self.content, 0.0, False
        return None, float(action == self.colour), True


def make_boxes(folder: Path) -> None:
    """The guesses teach the words of the game alone: they look one time in three, and name a colour at random."""
    generator = random.Random(0)
    cases = [{"question": _QUESTION, "answer": generator.choice(list(COLOURS)), "case": case} for case in range(1124)]
    guesses = []
    for case in range(1024):
        turns = [_QUESTION, generator.choice(list(COLOURS))]
        images = []
        if case % 3 == 0:
            turns[1:1] = [_LOOK, "<image>"]
            images.append(f"{case}.png")
            _content(generator.choice(list(COLOURS)), case).save(folder / images[0])
        messages = [{"role": "assistant" if place % 2 else "user", "content": text} for place, text in enumerate(turns)]
        guesses.append({"messages": messages, "images": images})
    for name, rows in {"train": cases[:1024], "val": cases[1024:], "train_guesses": guesses}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _content(colour: str, case: int) -> PIL.Image.Image:
    generator = random.Random(case)
    return picture_of(colour, generator.choice(SHAPES), generator)

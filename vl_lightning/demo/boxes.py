"""An agent's demo: two closed boxes. The model may open one, and is to name the colour in the one that is asked for."""

import json
import random
from pathlib import Path

import PIL.Image

from vl_lightning.demo.shapes import COLOURS, SHAPES, picture_of
from vl_lightning.rollouts import Environment

_BOXES = ("A", "B")


class Boxes(Environment):
    def reset(self, box: str, answer: str) -> None:  # type: ignore[override]
        self.answer = answer
        self.colours = {name: self.random.choice(list(COLOURS)) for name in _BOXES} | {box: answer}
        self.is_open = False

    def step(self, action: str) -> tuple[PIL.Image.Image | None, float, bool]:
        if self.is_open or action not in _BOXES:
            return None, float(self.is_open and action == self.answer), True
        self.is_open = True
        return _content(self.colours[action], self.random), 0.0, False


def make_boxes(folder: Path) -> None:
    """The guesses teach the words of the game alone: they open any box, and name any colour."""
    generator = random.Random(0)
    cases = []
    guesses = []
    for number in range(1124):
        box = generator.choice(_BOXES)
        question = f"Colour in {box}"
        cases.append({"question": question, "box": box, "answer": generator.choice(list(COLOURS))})
        _content(generator.choice(list(COLOURS)), generator).save(folder / f"{number}.png")
        turns = [question, generator.choice(_BOXES), "<image>", generator.choice(list(COLOURS))]
        messages = [{"role": "assistant" if place % 2 else "user", "content": text} for place, text in enumerate(turns)]
        guesses.append({"messages": messages, "images": [f"{number}.png"]})
    for name, rows in {"train": cases[:1024], "val": cases[1024:], "train_guesses": guesses}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _content(colour: str, generator: random.Random) -> PIL.Image.Image:
    return picture_of(colour, generator.choice(SHAPES), generator)

"""Pictures of one coloured shape each, with questions about them."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {"red": (220, 50, 47), "green": (60, 180, 75), "blue": (50, 110, 230), "yellow": (240, 210, 40)}
SHAPES = ("ring", "cross", "square")
_SIDE = 64


def make_shapes(folder: Path) -> None:
    for split, count in {"train": 1024, "val": 100}.items():
        generator = random.Random(split)
        rows = []
        (folder / split).mkdir()
        for number in range(count):
            colour = generator.choice(list(COLOURS))
            shape = generator.choice(SHAPES)
            path = f"{split}/{number}.png"
            picture_of(colour, shape, generator).save(folder / path)
            rows.append({"image": path, "question": "What is it?", "answer": f"{colour} {shape}"})
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def picture_of(colour: str, shape: str, generator: random.Random) -> Image.Image:
    image = Image.new("RGB", (_SIDE, _SIDE), (generator.randrange(60),) * 3)
    draw = ImageDraw.Draw(image)
    radius = generator.randint(16, 24)
    x, y = (_SIDE // 2 + generator.randint(-6, 6) for _ in "xy")
    fill = tuple(channel + generator.randint(-15, 15) for channel in COLOURS[colour])
    left = x - radius
    top = y - radius
    right = x + radius
    bottom = y + radius
    if shape == "ring":
        draw.ellipse((left, top, right, bottom), outline=fill, width=7)
    elif shape == "square":
        draw.rectangle((left, top, right, bottom), fill)
    else:
        draw.line((left, y, right, y), fill, width=9)
        draw.line((x, top, x, bottom), fill, width=9)
    return image

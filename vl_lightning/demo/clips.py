"""Short clips with two events each, so that only the query says which span is meant."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

from vl_lightning.demo.shapes import COLOURS

_SIDE = 32
_FPS = 2


def make_clips(folder: Path) -> None:
    for split, count in {"train": 512, "val": 50}.items():
        generator = random.Random(split)
        rows = []
        (folder / split).mkdir()
        for number in range(count):
            seconds = generator.randint(10, 14)
            cut = generator.randint(4, seconds - 4)
            spans = [_span(0, cut, generator), _span(cut, seconds, generator)]
            events = dict(zip(generator.sample(list(COLOURS), 2), spans, strict=True))
            path = f"{split}/{number}.mp4"
            _write_clip(folder / path, seconds, events, generator)
            rows += [{"video": path, "query": f"{colour} ball", "spans": [span]} for colour, span in events.items()]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _span(first: int, last: int, generator: random.Random) -> tuple[int, int]:
    length = generator.randint(2, min(5, last - first))
    start = generator.randint(first, last - length)
    return start, start + length


def _write_clip(path: Path, seconds: int, events: dict[str, tuple[int, int]], generator: random.Random) -> None:
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=_FPS)
        stream.width = stream.height = _SIDE
        for frame in range(seconds * _FPS):
            image = Image.new("RGB", (_SIDE, _SIDE), (generator.randrange(50),) * 3)
            for colour, (start, end) in events.items():
                if start <= frame / _FPS < end:
                    centre = [_SIDE // 2 + generator.randint(-4, 4) for _ in "xy"]
                    ImageDraw.Draw(image).circle(centre, 11, COLOURS[colour])
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())

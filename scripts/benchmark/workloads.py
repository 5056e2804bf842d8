"""The rows that every trainer gets, and the random images and clips that they ask about."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import av
import numpy as np
from PIL import Image

IMAGE_SIDE = 512
# A clip holds only the frames that are sampled, since each trainer would pick others from a longer one.
FRAME_SIDE = 256
FRAMES = 8
FPS = 2
# Each is one token, with or without a space before it.
WORDS = ("red", "green", "blue", "left", "right", "top", "small", "large", "one", "two", "box", "line", "cat", "dog")


@dataclass(frozen=True)
class Workload:
    title: str
    epochs: int = 1
    questions: int = 1
    """Rows about each image or clip."""
    media: str = "image"
    question_words: int = 5
    answer_words: int = 2
    memory_rows: int = 0
    """A memory workload is one step of this many rows."""
    recompute: bool = False

    @property
    def labels(self) -> int:
        return self.answer_words + 2  # <|im_end|> and a newline

    @property
    def tokens(self) -> int:
        """The length of a row with an image, of which the chat template adds 12."""
        return (IMAGE_SIDE // 32) ** 2 + 12 + self.question_words + self.answer_words


_SHORT = Workload("275-token rows", memory_rows=2)
_LONG = Workload("4k-token rows", question_words=3572, answer_words=256, memory_rows=1)
WORKLOADS = {
    "distinct": Workload("every image different, 1 epoch"),
    "distinct3": Workload("every image different, 3 epochs", epochs=3),
    "questions": Workload("4 questions an image, 3 epochs", epochs=3, questions=4),
    "video": Workload("video, 3 questions a clip, 3 epochs", epochs=3, questions=3, media="video"),
    "memory_short:off": _SHORT,
    "memory_short:on": replace(_SHORT, recompute=True),
    "memory_4k:off": _LONG,
    "memory_4k:on": replace(_LONG, recompute=True),
}


def picture(random: np.random.Generator, side: int) -> Image.Image:
    colours = random.integers(256, size=(side // 16, side // 16, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((side, side), Image.Resampling.BICUBIC)


def write_clip(path: Path, random: np.random.Generator) -> None:
    with av.open(path, "w") as container:
        # RGB, because FFmpeg versions round differently when they convert colours.
        stream = container.add_stream("libx264rgb", rate=FPS, width=FRAME_SIDE, height=FRAME_SIDE, pix_fmt="rgb24")
        for _ in range(FRAMES):
            container.mux(stream.encode(av.VideoFrame.from_image(picture(random, FRAME_SIDE))))
        container.mux(stream.encode())


def write_rows(folder: Path, workload: Workload, rows: int) -> Path:
    random = np.random.default_rng(0)
    records = []
    for number in range(rows // workload.questions):
        if workload.media == "image":
            path = folder / f"{number}.jpg"
            picture(random, IMAGE_SIDE).save(path, quality=90)
        else:
            path = folder / f"{number}.mp4"
            write_clip(path, random)
        # Questions differ from their first word on: the media is all that they share.
        for first_word in WORDS[: workload.questions]:
            question = " ".join([first_word, *random.choice(WORDS, workload.question_words - 1)])
            messages = [
                {"role": "user", "content": f"<{workload.media}>{question}"},
                {"role": "assistant", "content": " ".join(random.choice(WORDS, workload.answer_words))},
            ]
            records.append({"messages": messages, f"{workload.media}s": [str(path)]})
    (folder / "train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "train.jsonl"

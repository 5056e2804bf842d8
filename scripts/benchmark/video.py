"""CPU seconds to take 2 frames from each second of 1080p H.264, beside a loop that decodes every frame."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from workloads import picture

from vl_lightning.data.media import load_frames
from vl_lightning.data.row import Video

SECONDS = 10
FPS = 30
WIDTH = 1920
HEIGHT = 1080


def write_pan(path: Path) -> None:
    scene = np.array(picture(np.random.default_rng(0), 2880))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=FPS, width=WIDTH, height=HEIGHT, options={"preset": "veryfast"})
        for number in range(SECONDS * FPS):
            pixels = scene[number : number + HEIGHT, 3 * number : 3 * number + WIDTH]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.copy(), "rgb24")))
        container.mux(stream.encode())


def plain(path: Path, indices: list[int]) -> list[np.ndarray]:
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = enumerate(container.decode(video=0))
        return [frame.to_ndarray(format="rgb24") for number, frame in frames if number in indices]


def ours(path: Path, indices: list[int]) -> list[np.ndarray]:
    return list(load_frames(Video(str(path)), indices))


def main() -> None:
    indices = np.linspace(0, SECONDS * FPS - 1, 2 * SECONDS).round().astype(int).tolist()
    with TemporaryDirectory() as folder:
        write_pan(path := Path(folder) / "pan.mp4")
        assert np.array_equal(ours(path, indices), plain(path, indices))
        for way in (plain, ours):
            costs = []
            for _ in range(5):
                started = time.process_time()
                way(path, indices)
                costs.append((time.process_time() - started) / SECONDS)
            print(f"{way.__name__}: {min(costs):.3f} to {max(costs):.3f} CPU seconds for each second")


if __name__ == "__main__":
    main()

"""Measures the data index and video loading, each in a fresh process. Exits with 1 if a target is missed.

    python scripts/benchmark_data.py [--rows 1000000] [--model FOLDER]
    python scripts/benchmark_data.py --rank-memory [ROWS ...]

Every row names an image path of its own. The files are hard links, so they need little disk and are read from memory.
--rank-memory measures only what a rank holds for itself, on an index of random entries: 400 bytes of disk a row.
"""

import argparse
import json
import math
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# The kit is imported in the measuring processes only: a child starts from its parent's peak memory.

ROWS_IN_A_FOLDER = 10_000
CLIPS = 50  # more than the reader remembers


def make_inputs(root: Path, rows: int, coco_images: int, model: str | None) -> str:
    import av
    import numpy as np
    import PIL.Image

    from vl_lightning.families.qwen.small import make_model

    pixels = np.random.default_rng(0).integers(0, 256, (240, 320, 3), dtype=np.uint8)
    with (root / "large.jsonl").open("w") as large, (root / "small.jsonl").open("w") as small:
        for number in range(rows):
            name = f"{number // ROWS_IN_A_FOLDER}/{number}.jpg"
            if number % ROWS_IN_A_FOLDER == 0:
                (first := root / name).parent.mkdir()
                PIL.Image.fromarray(pixels).save(first)
            else:
                os.link(first, root / name)
            line = chat(f"<image>What is written on sign {number}?", f"It says platform {number}.", images=[name])
            large.write(line)
            small.write(line * (number < rows // 10))
    with av.open(str(root / "0.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=8)
        stream.width, stream.height = 160, 120
        for shift in range(32):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels[:120, shift : shift + 160].copy(), "rgb24")))
        container.mux(stream.encode())
    for number in range(1, CLIPS):
        os.link(root / "0.mp4", root / f"{number}.mp4")
    (root / "videos.jsonl").write_text("".join(chat("What?", "A pan.", videos=[f"{n}.mp4"]) for n in range(CLIPS)))
    for name, count in (("coco_small", coco_images // 10), ("coco_large", coco_images)):
        write_coco(root / f"{name}.json", count)
    trl = find_spec("trl")  # it has Qwen3-VL's real template, which takes longer to render than the demo's
    template = (Path(trl.origin).parent / "chat_templates/qwen3_vl.jinja").read_text() if trl and trl.origin else None
    return model or str(make_model(root / "model", chat_template=template))


def write_coco(path: Path, count: int) -> None:
    """Eight boxes an image, each with an outline of 24 points."""
    names = (f"{number // ROWS_IN_A_FOLDER}/{number}.jpg" for number in range(count))
    images = [{"id": number, "file_name": name, "width": 320, "height": 240} for number, name in enumerate(names)]
    shared = {"segmentation": [[100.25 + point for point in range(48)]], "area": 2400.0, "iscrowd": 0}
    annotations = [
        {"id": number, "image_id": number % count, "category_id": number % 80, "bbox": [number % 199, 20, 60, 40]}
        | shared
        for number in range(8 * count)
    ]
    categories = [{"id": number, "name": f"class {number}"} for number in range(80)]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def chat(question: str, answer: str, **media: list[str]) -> str:
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return json.dumps({"messages": messages, **media}) + "\n"


def data_module(model: str, path: Path) -> Any:
    from vl_lightning import VLDataModule, VLModule

    data = VLDataModule(str(path), cache_dir=str(path.parent / "cache"))
    data.serve(VLModule(model).data_needs(is_fit=True))
    data.encoder  # noqa: B018 (loads the processor before the clock starts)
    return data


def open_index(model: str, path: Path) -> tuple[int, float, float]:
    """Rows, seconds, and the peak GB of the largest process."""
    data, started = data_module(model, path), time.perf_counter()
    data.ready("fit")
    seconds = time.perf_counter() - started
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return len(data.dataset("train")), seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def load_videos(model: str, path: Path, loads: int) -> tuple[float, int]:
    """The growth in MB and in open files over `loads` loads, after one of each clip."""
    import psutil

    dataset, process, readings = data_module(model, path).dataset("train"), psutil.Process(), []
    for count in (CLIPS, loads):
        for number in range(count):
            dataset.sample(number % CLIPS).media[0].load()
        readings.append((process.memory_info().rss, process.num_fds()))
    return (readings[1][0] - readings[0][0]) / 1e6, readings[1][1] - readings[0][1]


def make_index(root: Path, rows: int) -> None:
    """Two files of image rows, with four rows to an image."""
    import numpy as np

    from vl_lightning.data.mapped import blocks
    from vl_lightning.data.scanning import COLUMNS, ORIGINS

    random = np.random.default_rng(0)
    for name in "ab":
        with (root / f"{name}.rows").open("wb") as rows_file, (root / f"{name}.origins").open("wb") as origins_file:
            for block in blocks(rows // 2):
                table = np.zeros(block.stop - block.start, COLUMNS)
                images = random.integers(1, 2**64, len(table), np.uint64).repeat(4)[: len(table)]
                table["tokens"] = table["longest"] = random.integers(300, 900, len(table))
                table["labels"] = 20
                table["modality"] = 1
                table["media_key"] = table["prefix_key"] = table["media_content"] = images
                table.tofile(rows_file)
                np.rec.fromarrays([np.arange(block.start, block.stop), images], ORIGINS).tofile(origins_file)
    start_a_rank(root, rows)


def start_a_rank(root: Path, rows: int) -> tuple[float, float]:
    """MB from the index to the first pack: what stays of memory that no file backs, and the peak of allocations.

    One row in 10,000 is bad, a source has a weight, and 1% is held out. The first caller writes what all share.
    """
    import psutil

    from vl_lightning.batching.sampler import GroupBatchSampler
    from vl_lightning.data.dataset import Dataset, IndexedFile
    from vl_lightning.data.index import Index
    from vl_lightning.data.scanning import Findings
    from vl_lightning.pack import Problem

    def private() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    before = private()
    tracemalloc.start()
    source: Any = range(rows // 2)  # only its length is asked for
    problems = {number: Problem(f"line {number}", "missing file", "", "") for number in source[::10_000]}
    files = [
        IndexedFile(
            name, weight, None, source, Index(root / f"{name}.rows", root / f"{name}.origins", Findings(problems))
        )
        for name, weight in (("a", 1.0), ("b", 0.9))
    ]
    train, held = Dataset(files, 8192).split(0.01)
    assert train.fingerprint != held.fingerprint
    sampler = GroupBatchSampler(train.columns, 32, types=train.types, weights=train.weights, world_size=8)
    sampler.fit_accumulation(math.inf)
    packs = iter(sampler)
    next(packs)
    return (private() - before) / 1e6, tracemalloc.get_traced_memory()[1] / 1e6


def report_rank_memory(counts: list[int]) -> None:
    print("| Rows | The index | A rank's private memory | Its peak allocations |\n|---|---|---|---|")
    for rows in counts:
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            in_fresh_process(make_index, root, rows)
            held, peak = in_fresh_process(start_a_rank, root, rows)
            index = sum(path.stat().st_size for path in root.glob("[ab].*")) / 1e6
        print(f"| {rows:,} | {index:,.0f} MB | {held:,.0f} MB | {peak:,.0f} MB |")


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000, help="Rows in the large set; the small has a tenth.")
    parser.add_argument("--coco-images", type=int, default=100_000, help="Likewise, in COCO files; at most --rows.")
    parser.add_argument("--video-loads", type=int, default=1000)
    parser.add_argument("--model", help="Take this model's processor. Default: Qwen3-VL's, with a byte vocabulary.")
    parser.add_argument("--rank-memory", type=int, nargs="*", metavar="ROWS", help="Default: 1 and 10 million.")
    options = parser.parse_args()
    if options.rank_memory is not None:
        report_rank_memory(options.rank_memory or [1_000_000, 10_000_000])
        return
    if min(options.rows, options.coco_images) < 10:
        parser.error("--rows and --coco-images must be 10 or more")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        model = in_fresh_process(make_inputs, root, options.rows, min(options.rows, options.coco_images), options.model)
        runs = [in_fresh_process(open_index, model, root / f"{name}.jsonl") for name in ("small", "large", "large")]
        coco = [in_fresh_process(open_index, model, root / f"coco_{size}.json") for size in ("small", "large")]
        growth, files = in_fresh_process(load_videos, model, root / "videos.jsonl", options.video_loads)
    (few, short, _), (many, long, built_peak), (_, cached, cached_peak) = runs
    slowdown, loads = (long / many) / (short / few), f"{options.video_loads:,} video loads"
    (few_images, coco_short, _), (images, coco_long, coco_peak) = coco
    coco_slowdown = (coco_long / images) / (coco_short / few_images)
    results = [
        (f"Index {few:,} rows", f"{few / short:,.0f} rows/s", "4,000 or more", few / short >= 4000),
        (f"Index {many:,} rows", f"{many / long:,.0f} rows/s", "4,000 or more", many / long >= 4000),
        ("Time per row, large over small", f"{slowdown:.2f}", "under 1.25", slowdown < 1.25),
        (f"Open the cached index of {many:,} rows", f"{cached:.2f} s", "under 5 s", cached < 5),
        ("Peak memory of a process, indexing", f"{built_peak:.2f} GB", "under 1 GB", built_peak < 1),
        ("Peak memory of a process, cached", f"{cached_peak:.2f} GB", "under 1 GB", cached_peak < 1),
        (f"COCO, {images:,} images, in {coco_long:.0f} s", f"{coco_peak:.2f} GB", "under 3 GB", coco_peak < 3),
        ("COCO, time per image, large over small", f"{coco_slowdown:.2f}", "under 1.25", coco_slowdown < 1.25),
        (f"Memory growth over {loads}", f"{growth:.1f} MB", "under 20 MB", growth < 20),
        (f"Open files gained over {loads}", str(files), "0", files <= 0),
    ]
    print("| Measure | Result | Target | Met |\n|---|---|---|---|")
    for name, result, target, met in results:
        print(f"| {name} | {result} | {target} | {'yes' if met else 'no'} |")
    sys.exit(not all(met for *_, met in results))


if __name__ == "__main__":
    main()

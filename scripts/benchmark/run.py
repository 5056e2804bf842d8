"""Runs vl_lightning beside ms-swift, TRL and LLaMA-Factory on the same rows, model and LoRA. Needs Linux.

Results are merged into a results.json in WORK, so a later call can add or redo some of them.
On a CPU, take the memory workloads at the quarter shape: memory_4k:off at 2b needs tens of GiB.
"""

import argparse
import csv
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
import torch
from environments import python_of
from model import LINEAR_TARGETS, LORA_ALPHA, LORA_RANK, LORA_TARGETS, SHAPES, build_model, matmul_rate
from tables import TRAINERS, disagreements, markdown
from workloads import FPS, FRAME_SIDE, FRAMES, WORKLOADS, Workload, write_rows

HERE = Path(__file__).resolve().parent


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", choices=SHAPES, required=True, help="Qwen3-VL-2B's, a quarter of its width, or a toy")
    add("--workloads", nargs="+", default=list(WORKLOADS), help=f"{', '.join(WORKLOADS)}; without :on or :off, both")
    add("--trainers", nargs="+", default=TRAINERS, help=", ".join(TRAINERS))
    add("--work", type=Path, default=Path("runs/benchmark"), help="for environments, models, logs and results")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="float32 on a CPU without bf16 units")
    add("--family", choices=["qwen3_vl", "qwen3_5"], default="qwen3_vl")
    add("--compile", action="store_true", help="every trainer compiles; the first step is then timed apart")
    add("--rows", type=int, help="rows in a timed workload, rounded down to whole steps (default: by shape)")
    add("--batch-size", type=int, help="rows in a step, rounded down to whole images or clips (default: all rows)")
    add("--peer-micro-batch", type=int, default=1, help="rows in a peer's forward pass; try more on a GPU")
    add("--report", action="store_true", help="run nothing: print the results so far")
    args = parser.parse_args()
    for option, known in {"workloads": WORKLOADS, "trainers": TRAINERS}.items():
        chosen = []
        for word in ",".join(getattr(args, option)).split(","):
            matches = [name for name in known if word in (name, name.partition(":")[0])]
            chosen += matches or parser.error(f"--{option} has {word!r}; choose from {', '.join(known)}")
        setattr(args, option, chosen)
    if any(value is not None and value < 1 for value in (args.rows, args.batch_size, args.peer_micro_batch)):
        parser.error("--rows, --batch-size and --peer-micro-batch must be 1 or more")
    args.work = args.work.resolve()
    return args


def hardware(device: str) -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    host = f"{found[1] if found else platform.machine()}, {torch.get_num_threads()} threads"
    host += f", {psutil.virtual_memory().total / 2**30:.0f} GiB"
    return f"{torch.cuda.get_device_name()} with {host}" if device == "cuda" else host


def in_new_process(function: Any, *arguments: Any) -> Any:
    """So that this process holds no memory while the trainers run."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def empty_folder(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def size_of(workload: Workload, args: argparse.Namespace) -> dict[str, int]:
    if workload.memory_rows:
        return {"rows": workload.memory_rows, "batch_size": workload.memory_rows, "micro_batch": 1}
    rows = args.rows or max(SHAPES[args.shape].rows, args.batch_size or 0)
    batch_size = max(1, min(args.batch_size or rows, rows) // workload.questions) * workload.questions
    micro_batch = max(count for count in range(1, args.peer_micro_batch + 1) if batch_size % count == 0)
    return {"rows": max(1, rows // batch_size) * batch_size, "batch_size": batch_size, "micro_batch": micro_batch}


def our_arguments(job: dict[str, Any], workload: Workload) -> list[str]:
    options = {
        "model.name_or_path": job["model"],
        "model.lora.r": LORA_RANK,
        "model.lora.alpha": LORA_ALPHA,
        "model.activation_checkpointing": str(workload.recompute).lower(),
        "model.compile": str(job["compile"]).lower(),
        "data.train": job["data"],
        "data.global_batch_size": job["batch_size"],
        "data.media_group_size": workload.questions,
        "trainer.max_epochs": workload.epochs,
        "trainer.default_root_dir": "output",
        "trainer.accelerator": job["device"],
        "trainer.devices": 1,
        "trainer.precision": "32-true" if job["dtype"] == "float32" else "bf16-mixed",
        "trainer.callbacks+": "lightning_meter.LightningMeter",
    }
    if job["rows"] > job["batch_size"]:  # The first step must hold the rows that the peers' does.
        options["data.shuffle"] = "false"
    if workload.media == "video":
        options |= {"data.video_fps": FPS, "data.video_max_frames": FRAMES, "data.video_max_pixels": FRAME_SIDE**2}
    if workload.memory_rows:  # One row a pass, as in the peers, and no loader process for memory to hide in.
        options |= {"data.max_pack_tokens": workload.tokens, "data.num_workers": 0}
    return ["-m", "vl_lightning", "fit", *(f"--{key}={value}" for key, value in options.items())]


def environment(folder: Path, workload: Workload, device: str) -> dict[str, str]:
    variables = os.environ | {
        "PYTHONPATH": str(HERE),
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if device == "cuda" else "",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
        "GRADIO_ANALYTICS_ENABLED": "False",
    }
    # Empty caches, so that indexing and cache filling count.
    variables |= {name: str(folder / "cache" / name) for name in ("VL_LIGHTNING_CACHE", "HF_HOME", "MODELSCOPE_CACHE")}
    if workload.memory_rows:  # Freed tensors go back to the system at once: the peak is then one of live memory.
        variables["MALLOC_MMAP_THRESHOLD_"] = str(2**16)
    return variables


def measure(trainer: str, job: dict[str, Any], workload: Workload, folder: Path, work: Path) -> dict[str, Any]:
    arguments = our_arguments(job, workload) if trainer == "ours" else [str(HERE / "peer.py"), trainer]
    command = [str(python_of(trainer, work)), *arguments]
    (folder / "job.json").write_text(json.dumps(job))
    for path in Path(job["model"]).iterdir():  # Whoever runs first should not pay for the disk.
        with path.open("rb") as file:
            while file.read(2**24):
                pass
    variables = environment(folder, workload, job["device"])
    with (folder / "log.txt").open("w") as log:
        start = time.time()
        subprocess.run(command, cwd=folder, env=variables, stdout=log, stderr=log, check=True)
        end = time.time()
    record = json.loads((folder / "meter.json").read_text())
    if trainer == "ours":
        with (folder / "output" / "metrics.csv").open() as file:
            lines = [line for line in csv.DictReader(file) if line["step"] == "1" and line["train/loss"]]
        record["losses"] = [float(line["train/loss"]) for line in lines]
    return {
        "startup_s": record["starts"][0] - start,
        "training_s": record["ends"][-1] - record["starts"][0],
        "warm_s": record["ends"][-1] - record["ends"][0],
        "total_s": end - start,
        "peak_mib": record["peak_bytes"] / 2**20,
        "loss": record["losses"][0],
        "steps": len(record["ends"]),
        "trainable": record["trainable"],
        "versions": record["versions"],
    }


def run_workload(name: str, args: argparse.Namespace, results: dict[str, Any], home: Path) -> list[str]:
    """Runs the chosen trainers, saves the results after each, and returns the failures."""
    workload = WORKLOADS[name]
    shape = SHAPES[args.shape]
    dtype = args.dtype
    model = args.work / "models" / f"{args.family}-{args.shape}-{dtype}"
    if not model.exists():
        in_new_process(build_model, model, shape, args.family, dtype, args.work)
    size = size_of(workload, args)
    entry = results["workloads"].setdefault(name, {"size": size, "runs": {}})
    if entry["size"] != size:
        print(f"{name}: dropping the results for {entry['size']}, which do not compare with {size}")
        entry |= {"size": size, "runs": {}}
    folder = home / name.replace(":", "_")
    data = write_rows(empty_folder(folder / "data"), workload, size["rows"])
    job = {**size, "model": str(model), "data": str(data), "device": args.device, "dtype": dtype}
    job |= {key: getattr(workload, key) for key in ("epochs", "recompute", "media", "labels")}
    job |= {
        "lora_rank": LORA_RANK,
        "lora_alpha": LORA_ALPHA,
        "lora_targets": LORA_TARGETS + LINEAR_TARGETS * (args.family == "qwen3_5"),
    }
    job |= {"family": args.family, "compile": args.compile}
    job |= {"fps": FPS, "frame_pixels": FRAME_SIDE**2}
    job["workers"] = 4 if args.device == "cuda" and not workload.memory_rows else 0
    failures = []
    for trainer in args.trainers:
        entry["runs"].pop(trainer, None)
        python_of(trainer, args.work)
        try:
            run = entry["runs"][trainer] = measure(trainer, job, workload, empty_folder(folder / trainer), args.work)
        except subprocess.CalledProcessError as error:
            failures.append(f"{name}: {trainer} exited with {error.returncode}; see {folder / trainer / 'log.txt'}")
            print(failures[-1], flush=True)
        else:
            print(f"{name}: {trainer} trained in {run['training_s']:.1f} s, first loss {run['loss']:.5f}", flush=True)
            if (name, trainer) == ("distinct", "ours"):
                tokens = size["batch_size"] * workload.tokens
                run["matmul_flops"] = in_new_process(matmul_rate, shape, tokens, args.device, dtype)
        (home / "results.json").write_text(json.dumps(results, indent=2))
    return failures


def main() -> None:
    args = parse_arguments()
    home = args.work / f"{args.family}-{args.shape}-{args.device}-{args.dtype}{'-compiled' * args.compile}"
    saved = home / "results.json"
    results: dict[str, Any] = {"shape": args.shape, "device": args.device, "dtype": args.dtype}
    results |= {"hardware": hardware(args.device), "workloads": {}}
    if saved.exists():
        results = json.loads(saved.read_text())
    problems = []
    if not args.report:
        if results["hardware"] != hardware(args.device):
            sys.exit(f"{saved} is from {results['hardware']}, not {hardware(args.device)}. Delete it to start anew.")
        for name in args.workloads:
            problems += run_workload(name, args, results, home)
    print(f"\n{markdown(results)}")
    if problems := problems + disagreements(results):
        sys.exit("\n".join(["\nFAILED", *problems]))


if __name__ == "__main__":
    main()

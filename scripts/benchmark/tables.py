"""Checks that the trainers did the same work, and writes the results as Markdown."""

from typing import Any

from model import SHAPES, needed_flops
from workloads import IMAGE_SIDE, WORKLOADS

TRAINERS = ("ours", "ms-swift", "trl", "llama-factory")
LOSS_TOLERANCE = {"float32": 2e-4, "bfloat16": 5e-2}  # losses are logged to four places

Runs = dict[str, dict[str, Any]]  # trainer: measurements


def disagreements(results: dict[str, Any]) -> list[str]:
    problems = []
    for name, entry in results["workloads"].items():
        for key, tolerance in {"loss": LOSS_TOLERANCE[results["dtype"]], "trainable": 0, "steps": 0}.items():
            values = {trainer: run[key] for trainer, run in entry["runs"].items()}
            if not all(abs(a - b) <= tolerance for a in values.values() for b in values.values()):
                problems.append(f"{name}: the trainers disagree on {key}: {values}")
    return problems


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def cells(runs: Runs, key: str, form: str) -> list[str]:
    return [format(runs[trainer][key], form) if trainer in runs else "-" for trainer in TRAINERS]


def comparison(label: str, runs: Runs, key: str) -> list[str]:
    """A table row. Times are set against the fastest peer as a speed-up, memory against the leanest as a share."""
    memory = key == "peak_mib"
    peers = [run[key] for trainer, run in runs.items() if trainer != "ours"]
    ratio = "-"
    if peers and "ours" in runs:
        value = runs["ours"][key] / min(peers) if memory else min(peers) / runs["ours"][key]
        ratio = f"{value:.2f}x"
    return [label, *cells(runs, key, ".0f" if memory else ".1f"), ratio]


def matmul_share(results: dict[str, Any]) -> str:
    entry = results["workloads"]["distinct"]
    workload = WORKLOADS["distinct"]
    run = entry["runs"]["ours"]
    row_flops = needed_flops(SHAPES[results["shape"]], workload.tokens, workload.labels, (IMAGE_SIDE // 16) ** 2)
    rate = entry["size"]["rows"] * row_flops / run["training_s"]
    share = rate / run["matmul_flops"]
    return (
        f"With {workload.title}, ours does {rate / 1e9:.0f} GFLOP/s of needed work: {share:.0%} of the machine's "
        f"matmul rate of {run['matmul_flops'] / 1e9:.0f} GFLOP/s."
    )


def markdown(results: dict[str, Any]) -> str:
    training = []
    warm = []
    startup = []
    total = []
    memory = []
    losses = []
    versions: dict[str, dict[str, str]] = {}
    for name, workload in WORKLOADS.items():
        if not (entry := results["workloads"].get(name)):
            continue
        runs = entry["runs"]
        if workload.memory_rows:
            label = f"{workload.title}, recompute {'on' if workload.recompute else 'off'}"
            memory.append(comparison(label, runs, "peak_mib"))
        else:
            label = f"{workload.title} ({entry['size']['rows']} rows, {entry['size']['batch_size']} a step)"
            training.append(comparison(label, runs, "training_s"))
            if all(run["steps"] > 1 for run in runs.values()):
                warm.append(comparison(label, runs, "warm_s"))
            startup.append(comparison(label, runs, "startup_s"))
            total.append(comparison(label, runs, "total_s"))
        losses.append([label, *cells(runs, "loss", ".4f")])
        versions |= {trainer: run["versions"] for trainer, run in runs.items()}

    speed = [*TRAINERS, "Speed-up over the fastest peer"]
    tables = [
        (["Training, seconds", *speed], training),
        (["Steps after the first, seconds", *speed], warm),
        (["Command to first step, seconds", *speed], startup),
        (["Whole command, seconds", *speed], total),
        (["Peak above the weights, MiB", *TRAINERS, "Share of the leanest peer"], memory),
        (["First-step loss", *TRAINERS], losses),
    ]
    blocks = [f"Shape {results['shape']}, {results['dtype']}, on {results['hardware']}."]
    blocks += [table(header, rows) for header, rows in tables if rows]
    if "ours" in results["workloads"].get("distinct", {}).get("runs", {}):
        blocks.append(matmul_share(results))
    lines = (", ".join(f"{name} {number}" for name, number in packages.items()) for packages in versions.values())
    return "\n\n".join([*blocks, "\n".join(f"- {line}" for line in lines)])

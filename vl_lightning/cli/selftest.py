"""selftest: a user's first minutes on a new machine."""

import gc
import io
import math
import os
import platform
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING

from vl_lightning.cli.hardware import hardware_arguments, sound_precision
from vl_lightning.cli.quiet import silence_loading_bars
from vl_lightning.console import printable
from vl_lightning.errors import require
from vl_lightning.families.registry import FAMILIES, USUAL_FAMILY
from vl_lightning.files import remove
from vl_lightning.record import Record
from vl_lightning.run_folder import claim
from vl_lightning.selftest.bench import Bench
from vl_lightning.selftest.checks import Check, checks, gradient
from vl_lightning.selftest.speed import race

_LIBRARIES = ("vl-lightning", "torch", "transformers", "peft", "lightning")


def run(command: str, arguments: list[str]) -> None:
    options = _parse(arguments)
    silence_loading_bars()
    torch.backends.cudnn.allow_tf32 = False  # or stock's convolutions would be the inexact side
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    usual = sound_precision("auto")
    bench = Bench(_work_folder(options.out), device)
    others = ["32-true", "16-mixed" if device.type == "cuda" else "bf16-mixed"]
    precisions = [*(precision for precision in others if precision != usual), usual]
    families = sorted((name for name in FAMILIES if name in CONFIG_MAPPING), key=lambda name: name != USUAL_FAMILY)

    results, is_first = _on_all_ranks(bench, usual, options)
    if not is_first:
        return
    versions = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    versions["device"] = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
    print(", ".join(f"{name} {value}" for name, value in versions.items()), flush=True)
    for result in results:
        _print(result)
    try:
        for check in checks(bench, families, precisions):
            if options.only in check.name:
                results.append(_print(_verdict(check)))
        speed = _speed(bench, usual) if options.only in "speed" else None
    finally:
        remove(bench.folder)
    require(results or speed, f"No check has {options.only!r} in its name.")
    failed = [result for result in results if not result["passed"]]
    Record(options.out.parent).write_json(
        options.out,
        {"selftest": "failed" if failed else "passed", "versions": versions, "checks": results, "speed": speed},
    )
    print(f"{len(results) - len(failed)} of {len(results)} checks passed. Wrote {options.out}.")
    sys.exit(1 if failed else 0)


def _parse(arguments: list[str]) -> Namespace:
    parser = ArgumentParser("vl-lightning selftest", description="Checks the fast paths against stock code, offline.")
    parser.add_argument("--out", type=Path, default=Path("selftest.json"), help="the results, as JSON")
    parser.add_argument("--only", default="", help="run the checks with this in their names, or `speed`")
    parser.add_argument("--devices", default="auto", help="ranks on each node for --strategy; under srun, its tasks")
    parser.add_argument("--strategy", help="also check this strategy; on several ranks the default is ddp")
    options = parser.parse_args(arguments)
    claim([options.out], [], "--out")
    return options


def _work_folder(out: Path) -> Path:
    """All ranks use it, and it is removed at the end. So it must be ours."""
    folder = out.resolve().with_name(".selftest-work")
    mark = folder / ".vl_lightning.selftest"
    is_taken = folder.is_file() or folder.is_dir() and any(folder.iterdir()) and not mark.exists()
    require(not is_taken, f"{folder} exists, and selftest has not made it. Move it, or give another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    mark.touch()
    return folder


def _on_all_ranks(bench: Bench, precision: str, options: Namespace) -> tuple[list[dict[str, Any]], bool]:
    """This comes first, since Lightning starts the other ranks by running the command again."""
    devices = int(options.devices) if options.devices.isdigit() else options.devices
    trainer = Namespace(devices=devices, num_nodes=-1, accelerator="auto", strategy=options.strategy or "ddp")
    hardware = {"strategy": trainer.strategy} | hardware_arguments(trainer)  # type: ignore[arg-type]
    if "WORLD_SIZE" in os.environ and "LOCAL_WORLD_SIZE" in os.environ:  # torchrun
        hardware["devices"] = int(os.environ["LOCAL_WORLD_SIZE"])
        hardware["num_nodes"] = int(os.environ["WORLD_SIZE"]) // hardware["devices"]
    if not options.strategy and hardware["devices"] in ("auto", 1) and hardware["num_nodes"] == 1:
        return [], True
    measure = partial(gradient, bench, USUAL_FAMILY, precision, data={"share_prefixes": True}, hardware=hardware)
    result = _verdict(Check(f"strategy {trainer.strategy}", measure, "Choose another trainer.strategy."))
    is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return [result], is_first


def _quietly(work: Callable[[], Any]) -> tuple[Any, str | None]:
    """Its result, or else its failure: one check must not stop the others."""
    try:
        with redirect_stdout(io.StringIO()):
            return work(), None
    except Exception as error:
        return None, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    finally:
        gc.collect()


def _verdict(check: Check) -> dict[str, Any]:
    measured, failure = _quietly(check.measure)
    error, allowed = measured or (math.nan, 0.0)
    passed = error <= allowed
    facts = {"name": check.name, "error": error if math.isfinite(error) else None, "allowed": allowed, "passed": passed}
    return facts if passed else facts | {"failure": failure, "remedy": check.remedy}


def _print(result: dict[str, Any]) -> dict[str, Any]:
    figures = (
        "not finite" if result["error"] is None else f"error {result['error']:.1e} (at most {result['allowed']:.1e})"
    )
    verdict = "ok" if result["passed"] else f"FAILED. {result['remedy']}"
    print(printable(f"  {result['name']:<40} {result.get('failure') or figures}  {verdict}"), flush=True)
    return result


def _speed(bench: Bench, precision: str) -> dict[str, Any]:
    speed, failure = _quietly(partial(race, bench, precision, at_2b=bench.device.type == "cuda"))
    if failure:
        print(printable(f"The speed could not be measured. {failure}"))
        return {"failure": failure}
    print(f"LoRA at the {speed['shape']} shape, in {precision}, uncompiled and with nothing to share:")
    for name in ("vl_lightning", "stock"):
        peak = "" if speed[name]["peak_gb"] is None else f", at most {speed[name]['peak_gb']:.1f} GB"
        sampled = f"; samples {speed['sampled_tokens_per_s'][name]:,.0f} tokens/s"
        print(f"  {name:<13} {speed[name]['tokens_per_s']:>9,.0f} tokens/s{peak}{sampled}")
    return speed

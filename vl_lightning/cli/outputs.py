"""export, report and ask: the commands that work on what a run has left."""

import json
import sys
from argparse import ArgumentParser
from pathlib import Path

from vl_lightning.errors import require


def run(command: str, arguments: list[str]) -> None:
    {"export": _export, "report": _report, "ask": _ask}[command](ArgumentParser(f"vl-lightning {command}"), arguments)


def _export(parser: ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("source", type=Path, help="an adapter, a checkpoint, or a run, whose result is taken")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--merge", action="store_true", help="write a whole model that stock transformers loads")
    parser.add_argument(
        "--float32", action="store_true", help="with --merge: write float32, so that nothing is rounded"
    )
    parser.add_argument("--base", help="the base model, if it is not where the adapter says")
    parser.add_argument("--push", metavar="REPO_ID", help="also upload it to this Hub repository")
    parser.add_argument("--public", action="store_true", help="create that repository as public")
    options = parser.parse_args(arguments)
    require(options.push or not options.public, "--public needs --push.")

    from vl_lightning.export.folder import export
    from vl_lightning.export.upload import Uploader
    from vl_lightning.options import Hub

    uploader = Uploader(Hub(options.push, private=not options.public))
    if options.push:
        uploader.check()
    notes = export(options.source, options.out, options.merge, options.base, options.float32, bool(options.push))
    print("\n".join([*notes, f"Wrote {options.out}."]))
    if options.push:
        uploader.finish(options.out)


def _report(parser: ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("run", type=Path, nargs="+", help="a run's folder; several are compared")
    parser.add_argument("--out", type=Path, help="for several runs: the page to write (default: comparison.html)")
    options = parser.parse_args(arguments)
    require(len(options.run) > 1 or not options.out, "--out is for comparing runs. One run's report is in its folder.")

    from vl_lightning.report import write_report

    if len(options.run) == 1:
        print(f"Wrote {write_report(options.run[0])}.")
        return

    from vl_lightning.report.comparison import write_comparison
    from vl_lightning.report.ranking import ranking

    page = write_comparison(options.run, options.out or Path("comparison.html"))
    print(f"{ranking(options.run)}\nWrote {page}.")


def _ask(parser: ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("source", help="a run, an adapter, a checkpoint, or a whole model's folder or Hub id")
    parser.add_argument("question", nargs="?", help="without one, the prompt of the run's source is asked")
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="may be given several times")
    parser.add_argument("--video", metavar="FILE")
    parser.add_argument("--system", help='the system turn (default: as in validation; "": none)')
    parser.add_argument("--as_source", metavar="NAME", help="ask as this one of the run's several sources does")
    parser.add_argument("--max_new_tokens", type=int, help="the longest answer (default: as in training)")
    parser.add_argument("--json_schema", metavar="FILE", help="the answer is JSON that fits it (default: the run's)")
    parser.add_argument("--tool", action="append", metavar="NAME", help="zoom or module.function; may be given again")
    parser.add_argument("--json", action="store_true", help="print the line of `predict`, with its confidences")
    parser.add_argument("--base", help="the base model, if it is not where the adapter says")
    parser.add_argument("--trust_heads", action="store_true", help="import the head classes that the adapter names")
    options = parser.parse_intermixed_args(arguments)
    for name in filter(None, [*options.image, options.video]):
        require(Path(name).expanduser().is_file(), f"There is no file {name}. Check the path.")

    from vl_lightning.checkpoint.weights import find_weights
    from vl_lightning.cli.quiet import silence_loading_bars
    from vl_lightning.console import printable
    from vl_lightning.inference import load
    from vl_lightning.inference.acting import Acting
    from vl_lightning.json_schema import as_schema

    silence_loading_bars()
    folder = Path(options.source).expanduser()
    weights = find_weights(folder) if folder.is_dir() else None
    notes = list(weights.notes) if weights else []
    generation = {} if options.max_new_tokens is None else {"max_new_tokens": options.max_new_tokens}
    if options.json_schema is not None:
        generation["json_schema"] = as_schema(options.json_schema)  # a mistake shows before the weights load
    assistant = load(weights.folder if weights else options.source, base=options.base, trust_heads=options.trust_heads)
    acting = Acting(options.tool)
    answer = assistant.line_for(
        options.question, options.image, options.video, options.system, options.as_source, generation, acting
    )
    require(options.json or "failure" not in answer, answer.get("failure", ""))
    if answer.get("truncated"):
        notes.append("The answer was cut off. Raise --max_new_tokens.")
    if options.json:
        print(json.dumps(answer))
    elif answer["prediction"] is not None:
        print(printable(answer["prediction"]))
    if "heads" in answer and not options.json:
        print(json.dumps(answer["heads"]))
    for note in notes:
        print(note, file=sys.stderr)

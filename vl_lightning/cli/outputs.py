"""export and report: the commands that work on what a run has left."""

from argparse import ArgumentParser
from pathlib import Path

from vl_lightning.errors import require


def run(command: str, arguments: list[str]) -> None:
    {"export": _export, "report": _report}[command](ArgumentParser(f"vl-lightning {command}"), arguments)


def _export(parser: ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("source", type=Path, help="an adapter, checkpoint or run folder")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--merge", action="store_true", help="write a whole model that stock transformers loads")
    parser.add_argument("--base", help="the base model, if it is not where the adapter says")
    parser.add_argument("--push", metavar="REPO_ID", help="also upload it to this Hub repository")
    parser.add_argument("--public", action="store_true", help="create that repository as public")
    options = parser.parse_args(arguments)
    require(options.push or not options.public, "--public needs --push.")

    from vl_lightning.export.folder import export
    from vl_lightning.export.upload import Uploader
    from vl_lightning.options import Hub

    print("\n".join([*export(options.source, options.out, options.merge, options.base), f"Wrote {options.out}."]))
    if options.push:
        uploader = Uploader(Hub(options.push, private=not options.public))
        uploader.push(options.out)
        require(uploader.wait(), f"The upload failed. {options.out} is whole; `hf upload` can send it later.")
        print(f"Pushed it to {options.push}.")


def _report(parser: ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("run", type=Path, help="the run's folder")
    folder = parser.parse_args(arguments).run

    from vl_lightning.report import write_report

    print(f"Wrote {write_report(folder)}.")

"""continue: a new run from a finished one's result and settings, as for more or corrected data."""

from argparse import ArgumentParser
from pathlib import Path

import yaml

from vl_lightning.cli.saved_config import read_config
from vl_lightning.errors import UserError, require
from vl_lightning.run_folder import RunFolder


def continued(arguments: list[str]) -> list[str]:
    """The arguments of the `fit` that does it."""
    parser = ArgumentParser(
        "vl-lightning continue",
        description="Trains on from a run's result, in a new folder. The same command resumes.",
        epilog="Further flags are those of `fit`, such as --data.train. They change the parent's settings.",
    )
    parser.add_argument("parent", type=Path, help="the folder of a run")
    parser.add_argument("out", type=Path, help="the folder of the new run")
    options = parser.parse_args(arguments[:2])
    parent = RunFolder(options.parent)
    out = RunFolder(options.out)
    require(parent.path.resolve() != out.path.resolve(), "Give the new run another folder than its parent's.")
    resumes = out.checkpoint_folders() and out.config.is_file()
    config = read_config(out.config if resumes and not parent.config.is_file() else parent.config)
    if config is None:
        raise UserError(
            f"{parent.path} has no {parent.config.name} of a run. For a run from Python, use `vl-lightning fit` with "
            f"--model.name_or_path {parent.path}, which does the same with your settings."
        )
    from_result = {"merge_adapter": False, "base": None, "revision": None, "predictions_path": None}
    config["model"] |= from_result
    if parent.config.is_file():
        config["model"]["name_or_path"] = str(parent.path)
    config["trainer"]["default_root_dir"] = str(out.path)
    config.pop("hub", None)  # that repository is the parent's
    return ["--config", yaml.safe_dump(config, default_flow_style=True), *arguments[2:]]

"""The settings of every command that takes a config."""

import re
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import SUPPRESS, ArgumentParser, Namespace, set_parsing_settings
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from vl_lightning import demo
from vl_lightning.cli.quiet import silence_loading_bars
from vl_lightning.cli.recipes import shipped
from vl_lightning.cli.saved_config import read_config
from vl_lightning.cli.subclasses import flattened
from vl_lightning.datamodule import VLDataModule
from vl_lightning.errors import UserError, did_you_mean, require
from vl_lightning.module import VLModule
from vl_lightning.options import Checkpointing, Generation, Hub, LoRA, Source
from vl_lightning.run_folder import RunFolder

_TRAINER_DEFAULTS = {
    "default_root_dir": "runs/default",
    "num_nodes": -1,  # from the SLURM allocation, else 1
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 1,
    "enable_model_summary": False,
}
_UNION_TALK = ("Does not validate", "Subtypes:", "Errors:", "Given value", "- Expected a <class 'NoneType'>")


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """One line that names the key, in place of the whole usage text."""
        lines = [line.strip() for line in message.splitlines() if line.strip()]
        text = " ".join(dict.fromkeys(line.removeprefix("- ") for line in lines if not line.startswith(_UNION_TALK)))
        text = re.sub(r"""Parser key "([\w.]+)":\s+(?:Option ')?(\w+)[':]""", r"\1.\2:", text)
        text = re.sub(r'Parser key "([\w.]+)"|<class .(\w+).>|typing\.Literal', r"\1\2", text)[:600].replace(
            "a int", "an int"
        )
        if unknown := re.search(r"(?:arguments: --|does not accept option '|Option ')([\w.]+)", text):
            parsers = [self, *getattr(self._subcommands_action, "choices", {}).values()]
            known = {action.dest for parser in parsers for action in parser._actions}
            text += "." + did_you_mean(unknown[1], known) if unknown[1] not in known else ""
        raise UserError(text) from ex

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        """The parser leaves out the keys of a group that may be null or a string, so they are added here."""
        text = super().format_help(*args, **kwargs)
        if "--model.lora" not in text:
            return text
        groups = ArgumentParser(usage=SUPPRESS, add_help=False)
        groups.add_class_arguments(LoRA, "model.lora")
        groups.add_class_arguments(Generation, "model.generation")
        groups.add_class_arguments(Source, "data.train")
        return f"{text}\n{groups.format_help()}"


class KitCLI(LightningCLI):
    model: VLModule
    datamodule: VLDataModule

    def __init__(self, arguments: list[str], run: bool, **parser_kwargs: Any) -> None:
        silence_loading_bars()
        set_parsing_settings(docstring_parse_attribute_docstrings=True)
        arguments, self._templates = _without_templates(_with_configs_found(arguments))
        arguments, classes = flattened(arguments, {"model": VLModule, "data": VLDataModule})
        super().__init__(
            classes["model"],
            classes["data"],
            args=arguments,
            run=run,
            save_config_callback=None,
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=42,
            parser_class=_Parser,
            parser_kwargs={"prog": "vl-lightning"} | parser_kwargs,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(Checkpointing, "checkpoint")
        parser.add_class_arguments(Hub, "hub")
        parser.add_argument("--test_after_fit", type=bool, default=False, help="End `fit` by scoring data.test.")
        for section, kind in (("model", "VLModule"), ("data", "VLDataModule")):
            text = f"The class path of your subclass of {kind}. {section}.class_path and --{section} take it too."
            parser.add_argument(f"--{section}_class", type=str | None, default=None, help=text)

    @property
    def settings(self) -> Namespace:
        return self.config[self.subcommand] if self.subcommand else self.config

    @property
    def run_folder(self) -> RunFolder:
        return RunFolder(self.settings.trainer.default_root_dir or ".")

    def _set_seed(self) -> None:
        seed = self.settings.seed_everything
        require(0 <= seed < 2**32, f"seed_everything is {seed}; it must be from 0 to {2**32 - 1}.")
        super()._set_seed()

    def _parse_ckpt_path(self) -> None:
        """Lightning would unpickle a file here."""

    def before_instantiate_classes(self) -> None:
        for section, key in [
            ("model", "name_or_path"),
            *(("data", split) for split in ("train", "val", "test", "predict")),
        ]:
            value = self.settings[section].get(key)
            if isinstance(value, str) and value.startswith(demo.PREFIX):
                self.settings[section][key] = str(demo.made_path(value, self.run_folder.demo))
        for (split, key), text in self._templates.items():
            source = self.settings.data[split]
            source = {"path": source} if isinstance(source, str) else source
            is_one = isinstance(source, dict) and "path" in source
            require(is_one, f"--data.{split}.{key} needs one source in data.{split}. Else set `{key}` in each source.")
            self.settings.data[split] = source | {key: text}


def _without_templates(arguments: list[str]) -> tuple[list[str], dict[tuple[str, str], str]]:
    """Takes out flags such as --data.train.prompt, whose text the parser would read as YAML."""
    others = []
    templates = {}
    remaining = iter(arguments)
    for item in remaining:
        if flag := re.fullmatch(r"(?s)--data\.(train|val|test|predict)\.(prompt|system|answer)(?:=(.*))?", item):
            text = next(remaining, None) if flag[3] is None else flag[3]
            if text is None:
                raise UserError(f"{item} needs a text.")
            templates[flag[1], flag[2]] = text
        else:
            others.append(item)
    return others, templates


def _with_configs_found(arguments: list[str]) -> list[str]:
    """`--config NAME` is a recipe inside the package, unless a file has that name. A run's own gets today's paths."""
    split = [piece for item in arguments for piece in (item.split("=", 1) if item.startswith("--config=") else [item])]
    for place, (flag, name) in enumerate(list(zip(split, split[1:], strict=False)), 1):
        if flag not in ("--config", "-c") or name.lstrip().startswith("{"):
            continue
        if Path(name).is_file():
            saved = read_config(Path(name))
            split[place] = name if saved is None else yaml.safe_dump(saved, default_flow_style=True, sort_keys=False)
        else:
            recipes = {key: file for key, file in shipped().items() if file.name.endswith(".yaml")}
            advice = f"Check the path.{did_you_mean(Path(name).stem, recipes)} `vl-lightning recipes` lists ours."
            require(name in recipes, f"There is no config file {name}. {advice}")
            split[place] = str(recipes[name])
    return split

"""check and preset: the commands that need the data, and not the weights."""

import sys
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from vl_lightning.batching import summary
from vl_lightning.cli.parsing import KitCLI
from vl_lightning.cli.sheet import write_sheet
from vl_lightning.console import printable, say
from vl_lightning.data.dataset import Dataset
from vl_lightning.data.presets import write_preset
from vl_lightning.errors import RowError, UserError, require

_SPLITS = ("train", "val", "test", "predict")


def run(command: str, arguments: list[str]) -> None:
    kind = {"check": _Check, "preset": _Preset}[command]
    cli = kind(arguments, run=False, prog=f"vl-lightning {command}", description=kind.__doc__)
    cli.datamodule.attach(cli.model)
    cli.perform()


class _DataCLI(KitCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        for key in ("--ckpt_path", "--weights_only"):
            parser.add_argument(key, type=Any, default=None, help="Ignored here; a saved config.yaml has it.")

    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        self.config.model.merge_adapter = False
        self.config.trainer.logger, self.config.trainer.strategy = False, "auto"

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        return None

    def perform(self) -> None:
        raise NotImplementedError


class _Check(_DataCLI):
    """Lists every problem in the data, with its file, line and remedy. Exits with 1 if a row is bad."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--show", type=int, default=0, help="Print this many rows as the model sees them.")
        parser.add_argument("--deep", action="store_true", help="Also decode every image and sampled frame.")
        parser.add_argument("--sheet", type=str, help="Save the first rows' pictures, with boxes, as this new PNG.")

    def perform(self) -> None:
        data = self.datamodule
        splits = [split for split in _SPLITS if data.has(split)]
        require(splits, "There is nothing to check. Give --data.train, or a --config that has data.")
        require(self.config.show >= 0, f"--show is {self.config.show}; it must be 0 or more.")
        sheet = self.config.sheet and Path(self.config.sheet)
        require(not (sheet and sheet.exists()), f"{sheet} exists. Remove it, or give another --sheet.")
        bad = 0
        for split in splits:
            dataset = data.dataset(split, self.config.deep)
            self._describe(split, dataset)
            bad += len(dataset.problems)
        if sheet:
            say(f"Wrote {write_sheet(data, splits[0], sheet)} pictures of data.{splits[0]} to {sheet}.")
        if bad:
            say(f"{bad:,} bad row(s).")
            sys.exit(1)
        for split in splits:
            data.verify_split(split)
        say("No problems.")

    def _describe(self, split: str, dataset: Dataset) -> None:
        data, stats = self.datamodule, summary.statistics(dataset)
        say(summary.headline(split, stats))
        if len(dataset):
            say(summary.histogram(stats))
        train = data.dataset("train") if data.has("train") else None
        for line in summary.warnings_for(split, dataset, train, self.model.settings.generation.max_new_tokens):
            say(line)
        if split == "train" and len(dataset):
            plan = data.sampler().plan
            say(f"{plan.steps_per_epoch:,} steps per epoch, of up to {data.global_batch_size} rows each.")
            if data.shares_prefixes and (advice := summary.sharing_advice(dataset, plan)):
                say(advice)
        for number in range(min(self.config.show, len(dataset))):
            sample = dataset.sample(number)
            text = summary.as_the_model_sees(sample, data.frontend, data.encoder.chat.tokenizer if sample.row else None)
            say(f"--- {printable(dataset.where(number))}: {len(sample.input_ids)} tokens, labels in [[ ]]\n{text}")
        if dataset.problems:
            say(summary.problem_list(dataset.problems.values()))
        say("")


class _Preset(_DataCLI):
    """Writes a source's tokens and pixels as one safetensors file, which replays without a processor."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--out", type=str, required=True, help="The file to write, ending in .safetensors.")
        parser.add_argument("--split", choices=_SPLITS[:3], default="train", help="The data to write.")

    def perform(self) -> None:
        data, out, split = self.datamodule, Path(self.config.out), self.config.split
        require(out.suffix == ".safetensors", f"--out is {out}; a preset's name ends in .safetensors.")
        require(not out.exists(), f"{out} exists. Remove it, or give another --out.")
        require(not self.model.tuning.heads, "A preset holds no head targets. Remove model.heads.")
        data.verify_split(split)
        dataset = data.dataset(split)
        try:
            rows = write_preset(map(dataset.sample, range(len(dataset))), out, data.frontend)
        except RowError as error:
            raise UserError(f"{error} `vl-lightning check --deep` lists all such rows.") from error
        left_out = f", leaving out {len(dataset.problems):,} bad ones" if dataset.problems else ""
        say(f"Wrote {rows:,} rows to {out}{left_out}.")

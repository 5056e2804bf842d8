"""check and preset: the commands that need the data, and not the weights."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.cli import LightningArgumentParser

from vl_lightning.batching import summary
from vl_lightning.cli.hardware import planned_devices, sharding_of
from vl_lightning.cli.parsing import KitCLI
from vl_lightning.cli.sheet import write_sheet
from vl_lightning.console import printable, say
from vl_lightning.data.dataset import Dataset
from vl_lightning.data.presets import write_preset
from vl_lightning.data.teacher_view import TaughtEncoder
from vl_lightning.errors import RowError, UserError, require
from vl_lightning.training import reward_check
from vl_lightning.training.episode_check import check_episode
from vl_lightning.training.estimate import estimate
from vl_lightning.training.schema_check import check_schema

_SPLITS = ("train", "val", "test", "predict")


def run(command: str, arguments: list[str]) -> None:
    kind = {"check": _Check, "preset": _Preset}[command]
    cli = kind(arguments, run=False, prog=f"vl-lightning {command}", description=kind.__doc__)
    cli.perform()


class _DataCLI(KitCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        for key in ("--ckpt_path", "--weights_only"):
            parser.add_argument(key, type=Any, default=None, help="Ignored here; a saved config.yaml has it.")

    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        self.config.model.merge_adapter = False
        self.strategy = self.config.trainer.strategy
        self.config.trainer.logger = False
        self.config.trainer.strategy = "auto"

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
        parser.add_argument(
            "--device_memory_gb", type=float, help="Say whether training fits in a device of this size."
        )

    def perform(self) -> None:
        data = self.datamodule
        splits = [split for split in _SPLITS if data.has(split)]
        require(splits, "There is nothing to check. Give --data.train, or a --config that has data.")
        require(self.config.show >= 0, f"--show is {self.config.show}; it must be 0 or more.")
        sheet = self.config.sheet and Path(self.config.sheet)
        require(not (sheet and sheet.exists()), f"{sheet} exists. Remove it, or give another --sheet.")
        bad = 0
        data.serve(self.model.data_needs(is_fit="train" in splits))
        with suppress(UserError):  # raised again below, after the problems of the splits before it
            data.fit_media(splits)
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
        for line in data.advice:
            say(line)
        faults = self._try_scores(splits)
        if "train" in splits:
            faults += self._estimate_memory()
        if faults:
            sys.exit(1)
        say("No problems.")

    def _try_scores(self, splits: list[str]) -> list[str]:
        """The rewards on every split that they will score, the metrics likewise, and the schema."""
        settings = self.model.settings
        scored = [split for split in splits if split != "predict"]
        evaluated = [split for split in scored if split != "train"] or scored
        faults = []
        for split in scored:
            dataset = self.datamodule.dataset(split)
            found = []
            if settings.objective.rollouts and len(dataset):
                found.append(check_episode(settings.objective.rollouts, self.datamodule, split))
            if settings.objective.rollouts and settings.objective.rollouts.rewards.each and len(dataset):
                found.append(reward_check.check_rewards(settings.objective.rollouts, dataset))
            if split in evaluated and settings.scorer.names:
                found.append(reward_check.check_metrics(settings.scorer, dataset))
            if (schema := self.datamodule.generation.schema) is not None:
                found.append(check_schema(schema, dataset))
            if lines := [line for findings in found for line in findings.lines + findings.faults]:
                say(printable("\n".join([f"data.{split}: {lines[0]}", *lines[1:], ""])))
            faults += [fault for findings in found for fault in findings.faults]
        return faults

    def _estimate_memory(self) -> list[str]:
        trainer = self.config.trainer
        size = self.config.device_memory_gb
        require(size is None or size > 0, f"--device_memory_gb is {size}; it must be above 0.")
        devices = planned_devices(trainer)
        (stage, offload) = sharding_of(self.strategy)
        dtype = torch.float32 if str(trainer.precision).startswith("32") else torch.bfloat16
        needed = estimate(
            self.datamodule.needs.tuning, self.model.settings, self.datamodule, dtype, devices, stage, offload
        )
        text, fits = needed.describe(size and size * 1e9)
        say(f"Memory on each of {devices} device(s), in {8 * dtype.itemsize}-bit, by estimate:\n{text}\n")
        return [] if fits else [text]

    def _describe(self, split: str, dataset: Dataset) -> None:
        data = self.datamodule
        stats = summary.statistics(dataset)
        say(summary.headline(split, stats))
        if len(dataset):
            say(summary.histogram(stats))
        train = data.dataset("train") if data.has("train") else None
        for line in summary.warnings_for(split, dataset, train, data.generation.longest):
            say(line)
        if split == "train" and len(dataset):
            plan = data.sampler().plan
            say(f"{plan.steps_per_epoch:,} steps per epoch, of up to {data.global_batch_size} rows each.")
            if data.shares_prefixes and (advice := summary.sharing_advice(data.planned_rows(split), plan)):
                say(advice)
        for number in range(min(self.config.show, len(dataset))):
            sample = dataset.sample(number)
            text = summary.as_the_model_sees(sample, data.frontend, data.encoder.chat.tokenizer if sample.row else None)
            say(f"--- {printable(dataset.where(number))}: {len(sample.input_ids)} tokens, labels in [[ ]]\n{text}")
            for other in sample.others:
                role = "to find" if other.values.get("positive") else "against"
                say(f"--- {role}:\n{summary.as_the_model_sees(other, data.frontend, data.encoder.chat.tokenizer)}")
            if (shown := sample.for_teacher) and isinstance(data.encoder, TaughtEncoder):
                of_teacher = data.encoder.view.encoder
                text = summary.as_the_model_sees(shown, of_teacher.frontend, of_teacher.chat.tokenizer)
                say(f"--- for the teacher: {len(shown.input_ids)} tokens\n{text}")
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
        data = self.datamodule
        out = Path(self.config.out)
        split = self.config.split
        require(out.suffix == ".safetensors", f"--out is {out}; a preset's name ends in .safetensors.")
        require(not out.exists(), f"{out} exists. Remove it, or give another --out.")
        require(not self.model.tuning.heads, "A preset holds no head targets. Remove model.heads.")
        data.serve(self.model.data_needs(is_fit=split == "train"))
        require(not data.needs.reads_records, "A preset holds no pairs, thumbs or rewards. Use SFT.")
        data.fit_media([split])
        data.verify_split(split)
        dataset = data.dataset(split)
        try:
            rows = write_preset(map(dataset.sample, range(len(dataset))), out, data.frontend)
        except RowError as error:
            raise UserError(f"{error} `vl-lightning check --deep` lists all such rows.") from error
        left_out = f", leaving out {len(dataset.problems):,} bad ones" if dataset.problems else ""
        say(f"Wrote {rows:,} rows to {out}{left_out}.")

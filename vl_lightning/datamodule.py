"""The LightningDataModule."""

import glob
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, get_type_hints

import numpy as np
from lightning.pytorch import LightningDataModule, Trainer

from vl_lightning.augmentation import Augmentation
from vl_lightning.batching import costs
from vl_lightning.batching.feature_cache import FeatureCache
from vl_lightning.batching.loader import BatchMaker, PackLoader, TrainLoader, Workers, shared_memory_holds
from vl_lightning.batching.pace import Pace, run_seed
from vl_lightning.batching.packing import Packer
from vl_lightning.batching.sampler import GroupBatchSampler, PackRows, Splitter, evaluation_steps
from vl_lightning.console import say
from vl_lightning.data.dataset import Dataset
from vl_lightning.data.encoding import ChatSource, Encoder
from vl_lightning.data.fitting import fitting_limits
from vl_lightning.data.layouts.matches import HAS_NEGATIVES
from vl_lightning.data.parallel import usable_cpus
from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.data.sources import SourceOpener, as_sources, held_tables
from vl_lightning.data_needs import DataNeeds
from vl_lightning.errors import UserError, require, require_choice
from vl_lightning.files import cache_root
from vl_lightning.options import (
    USUAL_ANSWER_TOKENS,
    Generation,
    Source,
    Synthetic,
    as_options,
    as_plain,
    require_positive,
)
from vl_lightning.pack import StepTotals
from vl_lightning.templates import Templates

if TYPE_CHECKING:
    from vl_lightning.data.containers.held import Indexable

    Sources = str | Source | Indexable | dict[str, Any] | None
    Transform = Callable[..., Any] | str | dict[str, Any] | list[Any] | None
else:
    # Shown a dataclass here, the command line's parser would open the data file as a config. `as_sources` checks them.
    # It would also parse each text of a plain dict as YAML, and make a mapping of the prompt "Question: {question}".
    _KEYS = dict.fromkeys(get_type_hints(Source), Any) | dict.fromkeys(("prompt", "system", "answer"), str | Any)
    SourceKeys = TypedDict("SourceKeys", _KEYS, total=False)
    Sources = str | SourceKeys | dict[str, Any] | list[Any] | None
    Transform = str | dict[str, Any] | list[Any] | None
_MOST_BYTES_A_TOKEN = 1 << 15  # of patches or cached features
_PACKS_ANSWERED_TOGETHER = 8  # at most; the sampler takes fewer where memory is short
_SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class VLDataModule(LightningDataModule):
    """Serves chats, presets and synthetic rows as packs. Its processor comes from the model that it is used with.

    Args:
        train: A source or a list of sources: a file, folder, glob, Hub dataset id, preset file or "synthetic",
            or {path, media_root, weight, type, columns, name, split, subset, prompt, system, answer, score_by,
            records, ignore}. In Python also a list of records, a map-style Dataset or a datasets.Dataset.
        val: Likewise. Several sources are also scored one by one, under their names.
        test: Likewise.
        predict: Likewise. Its rows need no answers.
        global_batch_size: Rows in an optimizer step, over all devices.
        shuffle: Shuffle the training rows anew in each epoch.
        group_by_type: Each step holds rows of one data type.
        media_group_size: Keep up to this many rows about the same media in one step, where they share their prefix.
        val_fraction: Hold out this share of the training rows for validation. No image lands on both sides.
        max_length: The most tokens in a row. A longer row is an error.
        max_pack_tokens: The most tokens in one forward pass: the memory knob.
        min_pixels: Smaller images are enlarged to this area. Null: the adapter's, else the processor's; so too below.
        max_pixels: Larger images are shrunk to this area.
        video_fps: Frames to take from each second of video.
        video_max_frames: The most frames to take from a video.
        video_max_pixels: Larger frames are shrunk to this area.
        processor_path: Take the processor and chat template from this Hub id or folder instead of the model's.
        on_error: For a bad row: fail, or skip it and list it in skipped.jsonl.
        max_skipped: With skip, stop when more rows than this, or a quarter of all, break only in mid-run.
        allow_urls: Fetch media that rows name by http(s) URL.
        share_prefixes: Compute a prefix that rows of a pack have in common once.
        feature_cache: Keep a frozen vision tower's features on disk. auto: when media recur.
        feature_cache_gb: The disk budget of that cache.
        cache_dir: For indexes and features. Null: $VL_LIGHTNING_CACHE, else ~/.cache/vl_lightning.
        num_workers: Loader processes for each device.
        synthetic: The shape of the source "synthetic".
        prompt: The question for rows without turns, in sources that set none. {key} is filled from the record.
        system: Likewise the system turn. Null: in scoring and predicting, that of the weights. "": none.
        transform: Augments training pictures: a callable, or torchvision v2 transforms as {class_path, init_args}.
    """

    trainer: Trainer

    def __init__(
        self,
        train: Sources = None,
        val: Sources = None,
        test: Sources = None,
        predict: Sources = None,
        global_batch_size: int = 32,
        shuffle: bool = True,
        group_by_type: bool = False,
        media_group_size: int = 1,
        val_fraction: float = 0.0,
        max_length: int = 8192,
        max_pack_tokens: int = 8192,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        video_fps: float | None = None,
        video_max_frames: int | None = None,
        video_max_pixels: int | None = None,
        processor_path: str | None = None,
        on_error: Literal["fail", "skip"] = "fail",
        max_skipped: int = 100,
        allow_urls: bool = False,
        share_prefixes: bool = True,
        feature_cache: bool | Literal["auto"] = "auto",
        feature_cache_gb: float = 20.0,
        cache_dir: str | None = None,
        num_workers: int | Literal["auto"] = "auto",
        synthetic: Synthetic = Synthetic(),  # noqa: B008 (frozen)
        prompt: str | None = None,
        system: str | None = None,
        transform: Transform = None,
    ) -> None:
        super().__init__()
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        given = {"train": train, "val": val, "test": test, "predict": predict}
        self.sources = {
            split: [Templates(system, prompt).under(source) for source in as_sources(value, f"data.{split}")]
            for split, value in given.items()
        }
        self.transform = None if transform is None else Augmentation(transform)
        require_positive("data", global_batch_size=global_batch_size, media_group_size=media_group_size)
        require_positive(
            "data", max_length=max_length, max_pack_tokens=max_pack_tokens, feature_cache_gb=feature_cache_gb
        )
        require_choice("data.on_error", on_error, ("fail", "skip"))
        require(0 <= val_fraction < 1, f"data.val_fraction is {val_fraction}; it must be from 0 to below 1.")
        require(max_skipped >= 0, f"data.max_skipped is {max_skipped}; it must be 0 or more.")
        require(not (val_fraction and self.sources["val"]), "Give data.val or data.val_fraction, not both.")
        require(feature_cache in (True, False, "auto"), "data.feature_cache must be auto, true or false.")
        require(
            num_workers == "auto" or isinstance(num_workers, int) and num_workers >= 0,
            "data.num_workers must be auto, or 0 or more.",
        )
        self.global_batch_size = global_batch_size
        self.max_length = max_length
        self.max_pack_tokens = max_pack_tokens
        self.order = {"shuffle": shuffle, "group_by_type": group_by_type, "media_group_size": media_group_size}
        self.val_fraction = val_fraction
        self.on_error = on_error
        self.max_skipped = max_skipped
        self.share_prefixes = share_prefixes
        self.allow_urls = allow_urls
        self.num_workers = num_workers
        self.feature_cache = feature_cache
        self.feature_cache_gb = feature_cache_gb
        self.cache = cache_root(cache_dir)
        self.synthetic = as_options(Synthetic, synthetic, "data.synthetic")
        self._given_preprocessing = Preprocessing(
            min_pixels,
            max_pixels,
            video_fps,
            video_max_frames,
            video_max_pixels,
            processor_path and str(processor_path),
        )
        self.feature_caches: dict[str, FeatureCache] = {}
        """Of the splits that cache features, from when the weights are loaded. They share one."""
        self.teacher_caches: dict[str, FeatureCache] = {}
        self.advice: list[str] = []
        """The objective's, on the training rows."""
        self.kept_rows: dict[str, Any] = {}
        """What a checkpoint must hold for a resume to have the same rows."""
        self.predicted_rows: Callable[[], int] = int
        """How many input rows of `predict` are done already."""
        self._datasets: dict[str, Dataset] = {}
        self._loaders: dict[str, PackLoader] = {}
        self._chosen_limits: dict[str, int] = {}
        self._asked: tuple[DataNeeds, Preprocessing] | None = None
        arguments |= {split: [str(source.path) for source in sources] for split, sources in self.sources.items()}
        self.save_hyperparameters({"data": as_plain(arguments | {"transform": self.transform and self.transform.name})})

    def serve(self, needs: DataNeeds) -> None:
        """Takes what a module needs. The splits are indexed again if that has changed, or if held records have."""
        self._datasets = {
            split: dataset
            for split, dataset in self._datasets.items()
            if not any(table.has_changed for table in held_tables(dataset.files))
        }
        given = replace(self._given_preprocessing, **self._chosen_limits)  # type: ignore[arg-type]
        preprocessing = given.over(needs.preprocessing)
        if (needs, preprocessing) == self._asked:
            return
        self._asked = (needs, preprocessing)
        self.needs = replace(needs, tuning=needs.tuning.with_preprocessing(preprocessing))
        self.family = needs.tuning.spec.family
        self.frontend = needs.tuning.spec.frontend
        self._datasets = {}
        vars(self).pop("encoder", None)

    def fit_media(self, splits: Sequence[str]) -> None:
        """Chooses pixel limits, where the user gave none, under which the rows of these splits are short enough."""
        assert self._asked is not None
        datasets = [self.dataset(split) for split in splits if self.has(split)]
        tuning = self.needs.tuning
        room = self.max_length - self.needs.to_sample(splits[0])
        limits = fitting_limits(
            datasets, tuning.preprocessing, room, lambda tried: self.needs.encoder(tuning.with_preprocessing(tried))
        )
        if limits and "fit_tokens" not in limits:  # that one is noted with the rows that it shrinks
            chosen = " and ".join(f"data.{key} {value}" for key, value in limits.items())
            say(f"Some media would make rows longer than data.max_length, so this uses {chosen}. A fit saves that.")
        if limits:
            self._chosen_limits |= limits
            self.serve(self._asked[0])

    @cached_property
    def encoder(self) -> Encoder:
        return self.needs.encoder(self.needs.tuning)

    @property
    def generation(self) -> Generation:
        """With a limit that the rows' own answers fit in, where neither the user nor the weights set one."""
        given = self.needs.generation
        sampled = self.needs.to_sample("val")
        if given.max_new_tokens or sampled:
            return replace(given, max_new_tokens=given.max_new_tokens or sampled)
        longest = max(
            (int(rows.columns["answer_tokens"].max(initial=0)) for rows in self._datasets.values()), default=0
        )
        return replace(given, max_new_tokens=max(USUAL_ANSWER_TOKENS, longest + longest // 4))

    @property
    def templates(self) -> dict[str, dict[str, Any]]:
        """How the rows that score a fit are asked, by source."""
        sources = self.sources["val"] or self.sources["train"]
        return {
            source.name or f"source-{place + 1}": asdict(Templates(source.system, source.prompt, source.columns))
            for place, source in enumerate(sources)
        }

    def planned_rows(self, split: str) -> np.ndarray:
        """The index's table, with what each row takes of a pack."""
        copies = self.needs.copies if split == "train" else 1
        to_sample = self.most_added if split == "train" else 0
        columns = costs.with_text_prefixes(self.dataset(split).columns)
        return costs.with_variants(columns, copies, to_sample, self.prefix_cost)

    @property
    def most_added(self) -> int:
        """The tokens that rolling out may add to a training row, in all turns."""
        if self.needs.is_agent:
            return self.max_length - int(self.dataset("train").columns["tokens"].min())
        return self.needs.to_sample("train")

    @property
    def prefix_cost(self) -> float:
        return self.family.prefix_cost if self.shares_prefixes else 1.0

    @property
    def shares_prefixes(self) -> bool:
        return self.share_prefixes and self.family.shares_prefixes

    def has(self, split: str) -> bool:
        return bool(self.sources[split] or split == "val" and self.val_fraction and self.sources["train"])

    def dataset(self, split: str, deep: bool = False) -> Dataset:
        """Indexes the split on first use. Its problems are listed in it, not raised."""
        require(self.has(split), f"There is no {split} data. Give a file or another source as data.{split}.")
        if split not in self._datasets or deep and not (split == "val" and self.val_fraction):
            origin = "train" if split == "val" and self.val_fraction else split
            heads = list(self.needs.tuning.heads)
            guard = self.transform.refuse_boxes if self.transform and not self.transform.keeps_boxes else None
            opener = SourceOpener(
                self.frontend,
                lambda: self.encoder,
                heads,
                self.synthetic,
                self.cache,
                self.allow_urls,
                self.needs.knows_captions,
                guard,
            )
            sources = [self.needs.templates.as_fallback().under(source) for source in self.sources[origin]]
            earlier = self.needs.earlier
            files = opener.files(sources, origin, deep)
            whole = Dataset(files, self.max_length, self.needs.to_sample(split), earlier.unfetched(origin))
            if origin == "train":
                self.kept_rows = earlier.kept(whole, self.val_fraction, self.on_error == "skip")
            if origin == "train" and self.val_fraction:
                held = self.kept_rows.get("held_out")
                seen = earlier.seen()
                self._datasets["train"], self._datasets["val"] = whole.split(self.val_fraction, held, seen)
            elif origin == "val":
                self._datasets["val"] = earlier.without_seen(whole, self._training_rows)
            else:
                self._datasets[origin] = whole
        return self._datasets[split]

    def _training_rows(self) -> Dataset | None:
        return self.dataset("train") if self.has("train") else None

    def splits(self, stage: str) -> list[str]:
        first, *others = _SPLITS[stage]
        return [first, *filter(self.has, others)]

    def ready(self, stage: str) -> None:
        """Indexes the stage's splits, and refuses what is wrong with them."""
        require(self._asked, "A VLDataModule makes its rows for a VLModule. Give both to the Trainer.")
        self.fit_media(self.splits(stage))
        for split in self.splits(stage):
            self.verify_split(split)

    def verify_split(self, split: str) -> None:
        """Raises UserError for bad rows, unless they are to be skipped."""
        dataset = self.dataset(split)
        self.needs.require_usable(split, dataset, self.on_error == "skip", self.transform is not None)
        if split == "train":
            self.advice = self.needs.advice(dataset, self.global_batch_size)

    def sampler(self, rank: int = 0, world_size: int = 1) -> GroupBatchSampler:
        dataset = self.dataset("train")
        return GroupBatchSampler(
            self.planned_rows("train"),
            self.global_batch_size,
            types=dataset.types,
            weights=dataset.weights,
            seed=run_seed(),
            max_pack_tokens=self.max_pack_tokens,
            share_prefixes=self.shares_prefixes,
            prefix_cost=self.family.prefix_cost,
            rank=rank,
            world_size=world_size,
            heads=len(self.needs.tuning.heads),
            repeats=self.needs.updates,
            **self.order,  # type: ignore[arg-type]
        )

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        pixels = asdict(self.needs.tuning.preprocessing)
        del pixels["processor_path"], pixels["fit_tokens"]
        settings = (
            {"global_batch_size": self.global_batch_size, "val_fraction": self.val_fraction} | self.order | pixels
        )
        named = {f"data.{key}": value for key, value in settings.items()}
        return named | {
            "seed_everything": run_seed(),
            "the training data (data.train)": self.dataset("train").fingerprint,
            "the training media (data.train)": self.dataset("train").media_fingerprint,
        }

    def paths(self) -> list[Path]:
        """The files and folders that the sources name."""
        names = [os.path.expanduser(source.path) for sources in self.sources.values() for source in sources]
        return [Path(match) for name in names for match in ([name] if os.path.exists(name) else glob.glob(name))]

    def prepare_data(self) -> None:
        """One process on each node downloads and indexes, while the others wait with no time limit."""
        with suppress(UserError):  # `setup` raises it on every rank
            self.ready(self.trainer.state.fn.value)  # type: ignore[union-attr]

    def setup(self, stage: str) -> None:
        self.ready(stage)
        self.feature_caches = {}
        self.teacher_caches = {}
        if stage == "fit":
            self.train_sampler = self.sampler(self.trainer.global_rank, self.trainer.world_size)
            self.pace = Pace(self.trainer, self.train_sampler.plan.steps_per_epoch)
            self.train_sampler.accumulation = self.pace.given_accumulation
            self.train_sampler.fit_accumulation(self.pace.epochs)
            longest = int(self.dataset("train").columns["tokens"].max())
            self.train_sampler.accumulation *= costs.packs_for_a_group(
                longest, self.needs.copies, self.most_added, self.prefix_cost, self.max_pack_tokens
            )
            self.train_sampler.accumulation *= self._packs_for_items("train")

    def _packs_for_items(self, split: str) -> int:
        if self.needs.objective.takes != "matches":
            return 1
        return costs.packs_for_items(self.dataset(split).columns, self.max_pack_tokens)

    def teardown(self, stage: str) -> None:
        for loader in self._loaders.values():
            loader.close()
        for cache in {*self.feature_caches.values(), *self.teacher_caches.values()}:
            cache.flush()
        # The program may edit its records before the next run.
        self._datasets = {split: dataset for split, dataset in self._datasets.items() if not held_tables(dataset.files)}

    def train_dataloader(self) -> TrainLoader:
        groups = [self.train_sampler.accumulation] if self.needs.goes_by_steps("train") else []
        loader = TrainLoader(self._maker("train"), self.train_sampler, self._workers(), self.pace.position, groups)
        self._loaders["train"] = self.train_loader = loader
        return loader

    def val_dataloader(self) -> PackLoader | list[PackLoader]:
        return self._evaluation_loader("val") if self.has("val") else []

    def test_dataloader(self) -> PackLoader:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> PackLoader:
        done = np.searchsorted(self.dataset("predict").input_rows, self.predicted_rows())
        return self._evaluation_loader("predict", int(done))

    def caches_features(self, split: str) -> bool:
        if split == "train" and self.transform:
            return False
        if self.feature_cache != "auto":
            return bool(self.feature_cache)
        dataset = self.dataset(split)
        # Synthetic rows are there to measure the whole step.
        is_synthetic = all(source.path == "synthetic" for source in self.sources[split] or self.sources["train"])
        if is_synthetic or not dataset.columns["media_key"].any():
            return False
        if split == "train" and (
            self.pace.epochs * self.needs.updates > 1 or dataset.weights[dataset.columns["media_key"] != 0].max() > 1
        ):
            return True
        if HAS_NEGATIVES in dataset.notes:  # as a rule they are other rows' positives
            return True
        return split == "val" and self.trainer.state.fn == "fit" or dataset.repeats_media

    def _evaluation_loader(self, split: str, first: int = 0) -> PackLoader:
        trainer = self.trainer
        generates = split in self.needs.generates
        sharing = (self.shares_prefixes, self.family.prefix_cost)
        splitter = Splitter(self.planned_rows(split)[first:], self.max_pack_tokens, trainer.world_size, *sharing)
        by_steps = self.needs.goes_by_steps(split)
        size = self.global_batch_size
        if not by_steps:  # then no score depends on it
            size = math.ceil(size / trainer.world_size) * trainer.world_size
        padded = generates and not self.family.shares_prefixes
        heads = len(self.needs.tuning.heads)
        steps = evaluation_steps(splitter, size, trainer.global_rank, padded, heads, self._packs_for_items(split))
        packs = [pack for step in steps for pack in step]
        for pack in packs if first else []:
            pack[:] = [first + number for number in pack]
        if not packs:  # all is done, and Lightning would call no hook
            packs = [PackRows()]
            packs[0].step = StepTotals()
        groups = []
        if by_steps:
            groups = [len(step) for step in steps]
        elif generates:
            groups = [_PACKS_ANSWERED_TOGETHER]
        self._loaders[split] = PackLoader(self._maker(split), packs, self._workers(), groups)
        return self._loaders[split]

    def _maker(self, split: str) -> BatchMaker:
        is_answered = split in self.needs.generates and not self.needs.to_sample(split)
        generation = self.generation if is_answered else None
        packer = replace(self.packer(split), with_prompts=is_answered)
        to_answer = None
        if self._has_chats(split) and split != "train":
            to_answer = partial(self.encoder.to_answer, predicting=split == "predict", generation=generation)
        augment = partial(self.transform.load, run_seed()) if self.transform and split == "train" else None
        cache = self.feature_caches.get(split)
        sent = (self.needs.sends_samples(split), self.needs.sends_pngs(split))
        return BatchMaker(self.dataset(split), packer, cache, to_answer, augment, *sent, self.teacher_caches.get(split))

    def _has_chats(self, split: str) -> bool:
        """Synthetic rows and presets need no processor."""
        return any(isinstance(file.source, ChatSource) for file in self.dataset(split).files)

    def packer(self, split: str) -> Packer:
        with_frames = any(head.uses_frames for head in self.needs.tuning.heads.values())
        head_tokens = self.encoder.head_tokens if self._has_chats(split) else {}
        return Packer(self.frontend, self.shares_prefixes, head_tokens, with_frames)

    def _workers(self) -> Workers:
        on_gpu = self.trainer.strategy.root_device.type == "cuda"
        cpus = usable_cpus() // self.trainer.num_devices
        # Training on the CPU needs its cores itself.
        workers = min(8, max(1, cpus - 1 if on_gpu else cpus // 8)) if self.num_workers == "auto" else self.num_workers
        # Each worker has two packs on the way, and each trainer two at hand.
        packs = (2 * workers + 2) * self.trainer.num_devices
        tokens = max(self.max_pack_tokens, self.max_length)
        return Workers(workers, on_gpu, by_pipe=not shared_memory_holds(packs * tokens * _MOST_BYTES_A_TOKEN))

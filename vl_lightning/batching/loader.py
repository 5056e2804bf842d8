"""Decodes and packs rows in worker processes."""

import gc
import os
import pickle
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from vl_lightning.batching.feature_cache import FeatureCache
from vl_lightning.batching.packing import Loaded, Packer
from vl_lightning.batching.sampler import GroupBatchSampler, PackRows
from vl_lightning.data.dataset import Dataset
from vl_lightning.data.index import problem_of
from vl_lightning.data.sample import Media, Sample
from vl_lightning.errors import RowError, UserError
from vl_lightning.pack import Batch, PixelStats, Problem

Position = Callable[[], tuple[int, int]]
"""Gives the epoch to go on with, and the steps of it that are done."""


@dataclass
class BatchMaker:
    """Maps a pack's row numbers to its batch."""

    dataset: Dataset
    packer: Packer
    cache: FeatureCache | None = None
    to_answer: Callable[[Sample], Sample] | None = None
    """Given for evaluation: `Encoder.to_answer`."""
    augment: Callable[[Media, int], Tensor] | None = None
    """Loads an image or video as it is in the given epoch."""
    with_samples: bool = False
    with_pngs: bool = False
    """The samples' media bring their pixels as files, for an engine."""
    teacher_cache: FeatureCache | None = None

    def __getitem__(self, numbers: PackRows) -> Batch:
        samples = []
        broken = {}
        pngs: dict[str, tuple[bytes, ...]] = {}
        loaded: dict[str, tuple[Tensor, bool]] = {}
        loaded_for_teacher: dict[str, tuple[Tensor, bool]] = {}
        for number in numbers:
            try:
                sample = self._unchanged_sample(number)
                for item in sample.all_media:
                    if item.key not in loaded:
                        loaded[item.key] = self._load(item, self.cache, numbers.epoch)
                    if self.with_pngs and item.key not in pngs:
                        pngs[item.key] = self._pngs(item, *loaded[item.key])
                for shown in sample.teacher_samples:
                    self._load_for_teacher(shown, sample, loaded, loaded_for_teacher, numbers.epoch)
                samples.append(self.to_answer(sample) if self.to_answer else sample)
            except RowError as error:
                broken[number] = problem_of(error, self.dataset.where(number))
            except UserError as error:  # raised from here, it would stop one rank and leave the others waiting
                broken[number] = Problem(f"row {number + 1}", "unreadable data file", str(error), "Run again.")
        batch = Batch(self.packer.pack(samples, loaded), numbers.step, broken)
        if self.with_samples:
            batch.samples = [_to_send(sample, batch.pack.pixel_stats, pngs) for sample in samples]
        return batch

    def _load(self, media: Media, cache: FeatureCache | None, epoch: int) -> tuple[Tensor, bool]:
        if cache and (features := cache.get(media.key)) is not None:
            return features, True
        return self.augment(media, epoch) if self.augment else media.load(), False

    def _load_for_teacher(
        self, shown: Sample, sample: Sample, of_student: Loaded, loaded: dict[str, tuple[Tensor, bool]], epoch: int
    ) -> None:
        """What both models are shown alike is loaded once."""
        grids = {item.key: item.grid for item in sample.all_media}
        for item in shown.media:
            if item.key in loaded:
                continue
            is_same = grids.get(item.key) == item.grid and self.teacher_cache is self.cache
            loaded[item.key] = of_student[item.key] if is_same else self._load(item, self.teacher_cache, epoch)
        shown.media = [
            replace(item, load=Tensor, pictures=None, cut=None, loaded=loaded[item.key]) for item in shown.media
        ]

    def _pngs(self, media: Media, loaded: Tensor, is_features: bool) -> tuple[bytes, ...]:
        """Features are cached only where nothing augments."""
        return self.packer.frontend.pngs(media.load() if is_features else loaded, media)

    def _unchanged_sample(self, number: int) -> Sample:
        sample = self.dataset.sample(number)
        indexed = self.dataset.columns[number]
        if (len(sample.input_ids), sample.label_count) != (indexed["tokens"], indexed["labels"]):
            raise RowError("row changed", "it or its media changed after the run began", "Start the run again.")
        return sample


def _to_send(sample: Sample, stats: PixelStats | None, pngs: dict[str, tuple[bytes, ...]]) -> Sample:
    """The media's loaders cannot leave the worker, and the pack has their patches, with these `stats`."""
    media = [
        replace(item, load=Tensor, pictures=None, cut=None, stats=stats, pngs=pngs.get(item.key, ()))
        for item in sample.media
    ]
    others = [_to_send(other, stats, pngs) for other in sample.others]
    return replace(sample, media=media, others=others, row=None, prompt=None)


@dataclass
class Workers:
    count: int
    pin_memory: bool
    by_pipe: bool
    """Batches come through a pipe instead of shared memory, which is slower but needs no /dev/shm."""


def shared_memory_holds(size: int) -> bool:
    """A container usually has 64 MB, and a worker that fills them hangs the run."""
    return not os.path.isdir("/dev/shm") or shutil.disk_usage("/dev/shm").free >= size


class _Piped:
    """Arrives as its batch. Unlike the loader's own pickler, the plain one copies tensors."""

    def __init__(self, batch: object) -> None:
        self.content = pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)

    def __reduce__(self) -> tuple[Callable[[bytes], Batch], tuple[bytes]]:
        return pickle.loads, (self.content,)


class PackLoader:
    """Not a DataLoader itself, so Lightning leaves its sampler alone.

    `groups` are sizes, which repeat. The first batch of each group carries them all.
    """

    def __init__(
        self,
        maker: BatchMaker,
        packs: GroupBatchSampler | Sequence[PackRows],
        workers: Workers,
        groups: Sequence[int] = (),
    ) -> None:
        self.batch_sampler = packs
        self._groups = groups
        self.seconds_waited = 0.0
        self._loader: DataLoader[Batch] = DataLoader(
            maker,  # type: ignore[arg-type]
            batch_size=None,
            sampler=packs,
            num_workers=workers.count,
            pin_memory=workers.pin_memory,
            persistent_workers=workers.count > 0,
            collate_fn=_Piped if workers.count and workers.by_pipe else None,
            worker_init_fn=_start_worker,
        )

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Batch]:
        asked = time.perf_counter()
        # Workers inherit the mask, so a SIGTERM to the whole job cannot end one that is still starting.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            batches = iter(self._loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        sizes = cycle(self._groups or [1])
        while waiting := list(islice(batches, next(sizes))):
            self.seconds_waited += time.perf_counter() - asked
            if self._groups:
                waiting[0].group = list(waiting)
            while waiting:
                yield waiting.pop(0)
            asked = time.perf_counter()

    def close(self) -> None:
        """Ends the workers. Left to the garbage collector, each would stall some later step for 5 s."""
        iterator: Any = self._loader._iterator
        if iterator is not None:
            iterator._shutdown_workers()
            self._loader._iterator = None


class TrainLoader(PackLoader):
    batch_sampler: GroupBatchSampler

    def __init__(
        self,
        maker: BatchMaker,
        packs: GroupBatchSampler,
        workers: Workers,
        position: Position,
        groups: Sequence[int] = (),
    ) -> None:
        super().__init__(maker, packs, workers, groups)
        self.position = position

    def __iter__(self) -> Iterator[Batch]:
        self.batch_sampler.set_epoch(*self.position())
        yield from super().__iter__()

    # The position follows from the trainer's step, so there is nothing to store; these tell Lightning it is resumable.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _start_worker(worker: int) -> None:
    gc.freeze()  # a full collection would write to every object that came from the trainer, and so copy its memory
    _leave_signals_to_the_trainer()


def _leave_signals_to_the_trainer() -> None:
    """SLURM and the terminal signal every process of a job, but the trainer needs its workers to finish the step."""
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    trainer = os.getppid()

    def obey_only_the_trainer() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != trainer:
            pass
        os._exit(0)

    threading.Thread(target=obey_only_the_trainer, daemon=True).start()

"""Chooses how to make room for media that would make rows too long, where the user has set no limit."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from vl_lightning.data.dataset import Dataset, IndexedFile
from vl_lightning.data.encoding import ChatSource, Encoder
from vl_lightning.data.frontend import MediaPlanner
from vl_lightning.data.media.identity import remembering_in
from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.data.sample import Sample
from vl_lightning.data.shrinking import Limits, Shrinker

_ROWS_TO_TRY = 200


def fitting_limits(
    datasets: list[Dataset], given: Preprocessing, most_tokens: int, encoder_for: Callable[[Preprocessing], Encoder]
) -> Limits:
    """`fit_tokens`, by which each long row shrinks its own media; or plain limits, where those do just the same.

    Plain limits go into the saved processor, so a server applies them too. Rows that nothing helps will be refused.
    """
    if given.fit_tokens == most_tokens or not (long_rows := list(_long_rows(datasets))):
        return {}
    encoder = encoder_for(given)
    shrinker = Shrinker(encoder.processor, encoder.frontend, given)
    limits: Limits = {}
    shrunk = []
    for file, place in long_rows:
        with remembering_in(file.index.cache):
            sample = file.source.sample(place)
            assert sample.row and isinstance(file.source, ChatSource)
            encode = partial(encoder.encode_with, row=sample.row, predicting=file.source.predicting)
            if fitted := shrinker.fit(sample, most_tokens, encode):
                limits |= fitted[0]
                shrunk.append((file, fitted[1]))
    if not shrunk:
        return {}
    planner = shrinker.planner(limits)
    by_row = {"fit_tokens": most_tokens}
    if given.fit_tokens or not planner or not all(_keeps(planner, file, sample) for file, sample in shrunk):
        return by_row
    # A limit on pixels cannot touch a row that has no more of them, in all, than an image that was shrunk to it.
    sizes = [int(np.prod(item.grid)) for _, sample in shrunk for item in sample.media]
    safe_patches = min(sizes) if limits.keys() == {"max_pixels"} else 0
    return limits if all(_keeps_all(planner, dataset, safe_patches) for dataset in datasets) else by_row


def _long_rows(datasets: list[Dataset]) -> Iterator[tuple[IndexedFile, int]]:
    """Rows with media, spread from each file's shortest such row to its longest."""
    by_file: dict[int, tuple[IndexedFile, set[int]]] = {}
    for dataset in datasets:
        for file, place in dataset.too_long:
            by_file.setdefault(id(file), (file, set()))[1].add(place)
    for file, too_long in by_file.values():
        rows = file.index.rows
        places = np.array(sorted(too_long))
        places = places[rows["patches"][places] > 0]
        places = places[np.argsort(rows["longest"][places], kind="stable")]
        if len(places) and isinstance(file.source, ChatSource):
            picks = np.linspace(0, len(places) - 1, max(2, _ROWS_TO_TRY // len(by_file))).round().astype(int)
            yield from ((file, int(place)) for place in places[np.unique(picks)])


def _keeps_all(planner: MediaPlanner, dataset: Dataset, safe_patches: int) -> bool:
    """Whether it leaves the rows that fit as they are. False too if that would take long to find out."""
    patches = dataset.columns["patches"]
    if np.count_nonzero(patches > safe_patches) > _ROWS_TO_TRY:
        return False
    largest = [int(number) for number in np.argsort(-patches)[:_ROWS_TO_TRY] if patches[number]]
    return all(_keeps(planner, dataset.files[0], dataset.sample(number)) for number in largest)


def _keeps(planner: MediaPlanner, file: IndexedFile, sample: Sample) -> bool:
    with remembering_in(file.index.cache):
        return all(
            planner.plan(part).grid == item.grid
            for variant in (sample, *sample.others)
            if variant.row
            for part, item in zip(variant.row.media, variant.media, strict=False)
        )

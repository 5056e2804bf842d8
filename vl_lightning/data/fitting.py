"""Chooses pixel limits for data whose media would make rows too long, where the user has set none."""

from collections.abc import Callable
from dataclasses import replace

from vl_lightning.data.dataset import Dataset
from vl_lightning.data.encoding import ChatSource, Encoder
from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.data.row import Row
from vl_lightning.errors import UserError

_ROWS_TO_TRY = 200
# The first of each is what the recipes use. Frames shrink before fewer are taken.
_FOR_IMAGES = [{"max_pixels": (1 << 20) >> halvings} for halvings in range(9)]
_FOR_VIDEOS = [{"video_max_pixels": side * side} for side in (512, 384, 256)] + [
    {"video_max_pixels": side * side, "video_max_frames": frames}
    for side, frames in [(512, 32), (256, 128), (256, 64), (512, 16), (256, 32), (256, 16), (512, 4), (128, 8), (64, 4)]
]


def fitting_limits(
    datasets: list[Dataset], given: Preprocessing, most_tokens: int, encoder_for: Callable[[Preprocessing], Encoder]
) -> dict[str, int]:
    """The first limits at which the longest rows fit. Rows that no limit can help are left to be refused."""
    long_rows = [(file, place) for dataset in datasets for file, place in dataset.too_long]
    long_rows = [(file, place) for file, place in long_rows if file.index.rows["patches"][place]]
    long_rows.sort(key=lambda found: -found[0].index.rows["longest"][found[1]])
    by_kind: dict[bool, list[tuple[Row, bool]]] = {False: [], True: []}
    for file, place in long_rows[:_ROWS_TO_TRY]:
        if isinstance(file.source, ChatSource) and (sample := file.source.sample(place)).row:
            by_kind[sample.modality == "video"].append((sample.row, file.source.predicting))
    chosen: dict[str, int] = {}
    is_set = {False: given.max_pixels, True: given.video_max_pixels or given.video_max_frames}
    for is_video, candidates in ((False, _FOR_IMAGES), (True, _FOR_VIDEOS)):
        rows, best, most_fitting = by_kind[is_video], {}, 0
        for limits in candidates if rows and not is_set[is_video] else []:
            try:
                encoder = encoder_for(replace(given, **chosen, **limits))  # type: ignore[arg-type]
            except UserError:  # below the family's least, or below data.min_pixels
                continue
            samples = [encoder.encode(*row) for row in rows]
            fitting = sum(all(len(one.input_ids) <= most_tokens for one in (it, *it.others)) for it in samples)
            if fitting > most_fitting:
                best, most_fitting = limits, fitting
            if fitting == len(rows):
                break
        chosen |= best
    return chosen

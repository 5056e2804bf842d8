"""What a pre-tokenized row must satisfy before the model can take it."""

import numpy as np

from vl_lightning.data.frontend import Frontend
from vl_lightning.data.sample import Sample
from vl_lightning.errors import RowError
from vl_lightning.pack import IGNORE


def bad_preset(detail: str) -> RowError:
    return RowError("bad preset row", detail, "Make the preset again with this model's processor.")


def checked(sample: Sample, frontend: Frontend) -> Sample:
    ids = sample.input_ids
    labels = sample.labels
    if len(ids) != len(labels):
        raise bad_preset(f"it has {len(ids)} tokens and {len(labels)} labels")
    if not sample.label_count:
        raise RowError("nothing to learn", "all its labels are -100", "Label the answer, or remove the row.")
    for values in (ids, labels[labels != IGNORE]):
        if values.min() < 0 or values.max() >= frontend.vocab_size:
            raise bad_preset(f"it has ids outside the model's vocabulary of {frontend.vocab_size}")
    for item in sample.media:
        if fault := "it is empty" if min(item.grid) < 1 else frontend.grid_fault(item.grid, item.is_video):
            raise bad_preset(f"a grid is {list(item.grid)}; {fault}")
    if not all(0 < item.seconds_per_step < 1e6 for item in sample.media):
        raise bad_preset("a video's seconds per step are no positive number")
    if sample.weights is not None and not (np.isfinite(sample.weights) & (sample.weights >= 0)).all():
        raise bad_preset("a loss weight is negative or not finite")
    positions = frontend.media_positions(ids)
    placeholders = ids[positions]
    counts = [frontend.tokens(item.grid) for item in sample.media]
    kinds = [frontend.video_id if item.is_video else frontend.image_id for item in sample.media]
    if sum(counts) != len(placeholders) or (np.repeat(kinds, np.array(counts, int)) != placeholders).any():
        raise bad_preset(f"its {len(placeholders)} media placeholders do not match its grids, which need {sum(counts)}")
    for item, places in zip(sample.media, np.split(positions, np.cumsum(counts, dtype=int)), strict=False):
        runs = places.reshape(frontend.runs(item.grid), -1)
        if (np.diff(runs) != 1).any():
            raise bad_preset("other tokens stand among the placeholders of one image or video")
    labelled = np.flatnonzero(labels[1:] != IGNORE)
    sample.prompt_length = int(labelled[0]) + 1
    return sample

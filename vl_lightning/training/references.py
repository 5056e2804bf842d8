"""The data's own right answers, as if a model had written them."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from vl_lightning.data.dataset import Dataset
from vl_lightning.data.encoding import ChatSource, Encoder
from vl_lightning.data.sample import Sample
from vl_lightning.metrics import Answer, parse_boxes, parse_spans
from vl_lightning.metrics.parsing import final_places
from vl_lightning.metrics.predictions import answer_to
from vl_lightning.pack import Generated

_SLACK = 1.05  # annotations overshoot the edge a little


def spread_numbers(dataset: Dataset, most: int) -> list[int]:
    """From all over the data, which may be sorted by its answers. Presets and synthetic rows have no texts."""
    if not all(isinstance(file.source, ChatSource) for file in dataset.files):
        return []
    return np.linspace(0, len(dataset) - 1, min(most, len(dataset))).round().astype(int).tolist()


def spread(dataset: Dataset, most: int) -> list[Answer]:
    return [own_answer(dataset, number) for number in spread_numbers(dataset, most)]


def own_answer(dataset: Dataset, number: int) -> Answer:
    """A row that has no reference is given an empty answer."""
    encoder = encoder_of(dataset)
    sample = _sample(dataset, number)
    assert sample.row and sample.exchange
    last = sample.row.turns[-1]
    text = "".join(sample.exchange.references[:1])
    if last.role == "assistant":
        text = encoder.chat.written(last, sample.media)
    return rewritten(encoder, answer_to(sample.exchange, Generated("", False), dataset.where(number)), text)


def rewritten(encoder: Encoder, answer: Answer, text: str) -> Answer:
    chat = encoder.chat
    end = chat.token_ids[chat.frontend.markers.ends[0]]
    return replace(answer, prediction=text, ids=(*chat.tokenizer.encode(text, add_special_tokens=False), end))


def encoder_of(dataset: Dataset) -> Encoder:
    source = dataset.files[0].source
    assert isinstance(source, ChatSource)
    return source.encoder


def wrong_units(metrics: Iterable[str], dataset: Dataset, numbers: Iterable[int]) -> str | None:
    """Of the first row whose reference has boxes or times that the model, in its own units, would never write."""
    has_boxes = any("box" in name for name in metrics)
    has_spans = any(name == "miou" or name.startswith("r1@") for name in metrics)
    for number in numbers if has_boxes or has_spans else ():
        sample = _sample(dataset, number)
        assert sample.exchange
        text = "\n".join(final_places(reference) for reference in sample.exchange.references)
        fault = _of_boxes(text, sample, encoder_of(dataset)) if has_boxes else None
        if has_spans and not sample.exchange.spans:
            fault = fault or _of_spans(text, sample)
        if fault:
            return f"{dataset.where(number)}: {fault}"
    return None


def _of_boxes(text: str, sample: Sample, encoder: Encoder) -> str | None:
    extents = [encoder.frontend.box_extent(item) for item in sample.media if not item.is_video]
    if not extents:
        return None
    limits = np.max(extents, axis=0)
    units = f"this model writes boxes from 0 to {limits[0]:g} across and to {limits[1]:g} down"
    for box in parse_boxes(text):
        points = np.reshape(box.values, (-1, 2))
        written = f"the reference has [{', '.join(f'{value:g}' for value in box.values)}]"
        if (points > limits * _SLACK).any():
            remedy = "Read them as such by naming their key, as in `columns: {detections: solution}`."
            return f"{written}, and {units}. They look like pixels. {remedy}"
        if points.max() <= 1 < limits.min() and (points % 1).any():
            return f"{written}, and {units}. They look like fractions. Give them in pixels, under `detections`."
        if (points[-1] < points[0]).any():
            return f"{written}, which is no x1, y1, x2, y2. If it has a width and a height, add x1 and y1 to them."
    return None


def _of_spans(text: str, sample: Sample) -> str | None:
    seconds = max((item.interval[1] for item in sample.media if item.is_video and item.interval), default=None)
    for start, end in parse_spans(text) if seconds else ():
        if seconds and end > seconds * _SLACK + 1:
            return f"the reference has {start:g} to {end:g}, and the video ends at {seconds:g} seconds. Give seconds."
    return None


def _sample(dataset: Dataset, number: int) -> Sample:
    return encoder_of(dataset).to_answer(dataset.sample(number), predicting=False, generation=None)

"""Validation rows, suspects and groups of samples, with small pictures: the report needs no data files."""

import base64
import io
from contextlib import suppress
from typing import Any

import numpy as np
import PIL.Image

from vl_lightning.data.dataset import Dataset
from vl_lightning.data.encoding import Encoder
from vl_lightning.data.media import clip_of, load_frames, load_image, probe_video
from vl_lightning.data.row import Image, Turn, Video
from vl_lightning.data.sample import Sample
from vl_lightning.data.transcript import Transcript
from vl_lightning.errors import RowError
from vl_lightning.files import read_json
from vl_lightning.heads import TemporalGrounding
from vl_lightning.heads.runner import Heads
from vl_lightning.metrics import Scorer, final_answer, parse_spans
from vl_lightning.metrics.predictions import boxes_in_pixels
from vl_lightning.pack import Exchange
from vl_lightning.run_folder import RunFolder
from vl_lightning.training.embedding import positive_media, top_media
from vl_lightning.training.row_scores import RowScore, means
from vl_lightning.training.split_scores import row_values

_GROUPS = 4
_ROWS = 24
_MEDIA = 4
_FRAMES = 6
_SIDE = 384


def gallery_entries(rows: list[RowScore], dataset: Dataset, scorer: Scorer, heads: Heads) -> list[dict[str, Any]]:
    def loss(row: RowScore) -> float | None:
        return means([row]).get("loss")

    def badness(row: RowScore) -> tuple[float, float]:
        if row.ranking:
            return row.ranking.rank, loss(row) or 0.0
        by_metrics = scorer.badness(row.scored_answer, row.marks) if row.scored_answer else 0.0
        return by_metrics, loss(row) or -means([row]).get("reward", 0.0)

    entries = []
    for row in sorted((row for row in rows if row.exchange), key=badness, reverse=True)[:_ROWS]:
        with suppress(RowError):  # its file broke a moment ago; the next pass over the data reports that
            entries.append(_entry(row, dataset, heads) | {"loss": loss(row)})
    return entries


def write_samples(folder: RunFolder, steps_done: int, groups: list[dict[str, Any]], dataset: Dataset) -> None:
    """Those of the run's first step stay, beside the latest. Groups whose rewards differ come first."""
    entries = []
    varied_first = sorted(groups, key=lambda group: len({sample["reward"] for sample in group["samples"]}) == 1)
    for group in varied_first[:_GROUPS]:
        with suppress(RowError):
            sample = dataset.sample(group["number"])
            assert sample.row and sample.exchange
            pictures = [picture for part in sample.row.media[:_MEDIA] for picture in _pictures(part)]
            asked = {"question": sample.exchange.question, "expected": list(sample.exchange.references)}
            samples = [drawn | {"episode": _episode(drawn.get("episode"))} for drawn in group["samples"]]
            entry = {"where": dataset.where(group["number"]), "pictures": pictures} | asked
            entries.append(entry | group | {"samples": samples})
    latest = {"step": steps_done + 1, "groups": entries}
    first = read_json(folder.samples)["first"] if steps_done and folder.samples.is_file() else latest
    folder.record.write_json(folder.samples, {"first": first, "latest": latest})


def labelled_entry(sample: Sample, encoder: Encoder) -> dict[str, Any]:
    """A training row with all that it teaches."""
    exchange = encoder.to_answer(sample, False, None).exchange
    assert exchange is not None
    chat = [turn for turn in exchange.turns if turn.role != "system"]
    earlier = [{"role": turn.role, "text": _text_of(turn)} for turn in chat[:-1]]
    marks = sample.columns | sample.targets
    if sample.row and sample.row.rejected:
        marks["rejected"] = _learned_text(sample.others[0], encoder)
    entry = _asked(sample, exchange) | {"earlier": earlier, "marks": marks}
    if sample.label_count and not any(exchange.references):  # such as a call of a tool
        entry["expected"] = [_learned_text(sample, encoder)]
    return entry


def _entry(row: RowScore, dataset: Dataset, heads: Heads) -> dict[str, Any]:
    sample = dataset.sample(row.number)
    exchange = row.exchange
    assert exchange is not None
    answer = final_answer(row.answer.text).text if row.answer else ""
    grounded = [name for name, head in heads.items() if isinstance(head, TemporalGrounding)]
    spans = [span[:2] for name in grounded for span in row.head_predictions[name][: max(1, len(exchange.spans))]]
    entry: dict[str, Any] = _asked(sample, exchange) | {
        "where": dataset.where(row.number),
        "id": exchange.id,
        "prediction": row.answer and row.answer.text,
        "truncated": bool(row.answer and row.answer.truncated),
        "episode": _episode(row.answer.transcript if row.answer else None),
        "scores": row_values(row),
        "predicted_boxes": _boxes(answer, sample, exchange),
        "predicted_spans": spans or (parse_spans(answer) if exchange.spans else []),
        "heads": {
            name: {"prediction": prediction, "target": row.targets.get(name)}
            for name, prediction in row.head_predictions.items()
            if name not in grounded
        },
    }
    if row.ranking:
        entry["prediction"] = row.ranking.top.name
        entry["scores"] = {"rank": row.ranking.rank}
        entry["pictures"] += _captioned(top_media(row.ranking, dataset), "found first")
    return entry


def _asked(sample: Sample, exchange: Exchange) -> dict[str, Any]:
    """What the data says of a row."""
    assert sample.row is not None
    parts = sorted(sample.row.media, key=lambda part: isinstance(part, Video))[:_MEDIA]  # boxes go on picture 0
    video = next((part for part in parts if isinstance(part, Video)), None)
    pictures = [picture for part in parts for picture in _pictures(part)]
    return {
        "question": exchange.question,
        "expected": list(exchange.references),
        "pictures": pictures + _captioned(positive_media(sample), "to find"),
        "expected_boxes": _boxes("".join(exchange.references[:1]), sample, exchange),
        "duration": probe_video(video).duration if video else None,
        "expected_spans": exchange.spans,
    }


def _boxes(text: str, sample: Sample, exchange: Exchange) -> list[dict[str, Any]]:
    """In fractions of the first image."""
    size = next((item.size for item in sample.media if not item.is_video), (1, 1))
    boxes = []
    for box in boxes_in_pixels(text, exchange):
        values = [value / size[axis % 2] for axis, value in enumerate(box["box"])]
        boxes.append({"values": values, "label": box["label"], "picture": 0})
    return boxes


def _text_of(turn: Turn) -> str:
    return "".join(part for part in turn.parts if isinstance(part, str))


def _learned_text(sample: Sample, encoder: Encoder) -> str:
    return str(encoder.chat.tokenizer.decode(sample.labels[sample.label_places], skip_special_tokens=True)).strip()


def _captioned(parts: list[Image | Video], caption: str) -> list[dict[str, Any]]:
    """One picture of each."""
    return [_pictures(part)[0] | {"time": None, "caption": caption} for part in parts]


def _episode(transcript: Transcript | None) -> dict[str, Any] | None:
    if transcript is None:
        return None
    turns = []
    for turn in transcript.shown_turns:
        pictures = [picture for part in turn.parts if isinstance(part, Image) for picture in _pictures(part)]
        turns.append({"role": turn.role, "text": _text_of(turn).strip(), "pictures": pictures})
    return {"turns": turns, "ending": transcript.ending, "failure": transcript.failure}


def _pictures(part: Image | Video) -> list[dict[str, Any]]:
    if isinstance(part, Image):
        return [_thumbnail(load_image(part), _SIDE, None)]
    clip = clip_of(part, probe_video(part))
    picks = np.unique(np.linspace(0, len(clip.frames) - 1, _FRAMES).round().astype(int)).tolist()
    frames = load_frames(part, [int(clip.frames[pick]) for pick in picks])
    return [_thumbnail(pixels, _SIDE // 2, float(clip.times[pick])) for pixels, pick in zip(frames, picks, strict=True)]


def _thumbnail(pixels: np.ndarray, side: int, time: float | None) -> dict[str, Any]:
    image = PIL.Image.fromarray(pixels)
    jpeg = io.BytesIO()
    image.thumbnail((side, side))
    image.save(jpeg, "JPEG", quality=85)
    return {
        "jpeg": base64.b64encode(jpeg.getvalue()).decode(),
        "width": image.width,
        "height": image.height,
        "time": time,
    }

"""What a run of version 1 did not store about its rows, settled once its data have been read."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from vl_lightning.data.dataset import Dataset
from vl_lightning.data.sample import Sample
from vl_lightning.errors import UserError
from vl_lightning.files import digest, read_json
from vl_lightning.migrations.formats import FIRST_FORMAT, LATER_GENERATION, run_around
from vl_lightning.migrations.held_out import first_format_held_out, first_format_media_fingerprint

_DATA = "the training data (data.train)"
_MEDIA = "the training media (data.train)"
_CHOSEN_LIMITS = ("data.max_pixels", "data.video_max_pixels", "data.video_max_frames")
_PLAIN_KEYS = {"id", "image", "images", "messages", "question", "answer"}
_UNCHANGED_SCORES = ("loss", "token_accuracy", "margin", "accuracy", "chosen_reward", "rejected_reward", "mae")


def upgraded_rows(
    stored: dict[str, Any], whole: Dataset, fraction: float, weights: Path | None, was_skipping: bool
) -> dict[str, Any]:
    """Writes out the rows that the stored rule held out."""
    if FIRST_FORMAT not in stored or not fraction:
        return stored
    run = weights and run_around(weights)
    if run and "held_out" in (written := _json(run / "kept_rows.json")):
        return stored | written
    skipped: list[int] | None = []
    if was_skipping:
        skipped = _rows_at(whole, _skipped_places(run)) if run else None
    held = first_format_held_out(whole, fraction, stored[FIRST_FORMAT], skipped).tolist()
    if run and not whole.columns["media_key"].all():  # without media, a row's draw depends on how it is read
        held = _validated_rows(run, whole) or held
    return stored | {"count": whole.input_count, "fraction": fraction, "held_out": held}


def settled_state(
    state: dict[str, Any], identity: dict[str, Any], train: Dataset, weights: Path, first_rule: dict[str, Any]
) -> tuple[dict[str, Any], bool]:
    """The state with the present `identity` of its rows, if its data are the same; and whether they read otherwise.

    `first_rule` is the `rows` of its description.
    """
    if FIRST_FORMAT not in state:
        return state, False
    then = dict(state["identity"])
    if then[_DATA] == identity[_DATA]:
        if then.get(_MEDIA) == first_format_media_fingerprint(train):
            then[_MEDIA] = identity[_MEDIA]
        dropped = [key for key in _CHOSEN_LIMITS if identity[key] is None]
        return state | {"identity": {key: value for key, value in then.items() if key not in dropped}}, False
    dropped = [key for key in _CHOSEN_LIMITS if identity[key] is None and then[key] is not None]
    may_differ = dropped or first_rule.get(FIRST_FORMAT) == 1 or not _is_plain(train)
    if not may_differ or _input_count(weights) not in (None, train.input_count):
        return state, False
    dropped += [_DATA, _MEDIA, "steps in an epoch"]
    return state | {"identity": {key: value for key, value in then.items() if key not in dropped}}, True


def why_scores_differ(state: dict[str, Any], metric: str, val: Dataset | None, generates: bool) -> str | None:
    """For a state of version 1, why its best `metric` cannot be held against new ones: "" if it can. Else None."""
    if FIRST_FORMAT not in state:
        return None
    if generates and not metric.endswith(_UNCHANGED_SCORES) or metric.endswith(("box_accuracy", "vqa_accuracy")):
        return f"This release has corrected how {metric} is scored"
    generation = None
    if generates and state["settings"]:
        stored = state["settings"]["model"]["generation"]
        fields = ", ".join(f"{key}={value!r}" for key, value in stored.items() if key not in LATER_GENERATION)
        generation = f"Generation({fields})"
    rows = val and (val.fingerprint, first_format_media_fingerprint(val))
    return "" if state["scored_on"] in (None, digest(rows, generation)) else "The validation rows read otherwise"


def _is_plain(dataset: Dataset) -> bool:
    """Every release reads such rows alike, so if they differ, the user has changed them."""
    return not dataset.problems and all(
        _is_plain_row(dataset.sample(number), dataset.where(number)) for number in range(len(dataset))
    )


def _is_plain_row(sample: Sample, where: str) -> bool:
    if sample.row is None:
        return True
    record = sample.row.fields
    texts = [message.get("content") for message in record.get("messages", [])] + [record.get("answer", "")]
    return (
        ".jsonl:" in where
        and record.keys() <= _PLAIN_KEYS
        and all(isinstance(text, str) for text in texts)
        and sum(turn.role == "assistant" for turn in sample.row.turns) == 1
        and all(file.path.lower().endswith((".png", ".jpg", ".jpeg")) for item in sample.media for file in item.files)
    )


def _input_count(weights: Path) -> int | None:
    run = run_around(weights)
    with suppress(KeyError, TypeError):
        stats = _json(run / "data.json") if run else {}
        held_out = stats["val"]["rows"] if _json(weights / "state.json")["identity"]["data.val_fraction"] else 0
        return stats["train"]["rows"] + stats["train"]["skipped"] + held_out
    return None


def _validated_rows(run: Path, whole: Dataset) -> list[int]:
    """Those that the run's last validation lists, if it lists all."""
    gallery = _json(run / "gallery.json")
    if not gallery or gallery.get("weights"):  # `validate` wrote it, perhaps of other rows
        return []
    answered = [line["row"] for line in _lines(run / "val_predictions.jsonl")]
    shown = _rows_at(whole, [entry["where"] for entry in gallery["rows"]])
    return next((sorted(rows) for rows in (answered, shown) if len(rows) == gallery["total"]), [])


def _skipped_places(run: Path) -> list[str]:
    return [line["where"] for line in _lines(run / "skipped.jsonl") if line["split"] == "train"]


def _rows_at(whole: Dataset, places: list[str]) -> list[int]:
    """By file name and line, as the folder may have moved."""
    wanted = {Path(place).name for place in places}
    if not wanted:
        return []
    known = {int(row): whole.where(number) for number, row in enumerate(whole.input_rows)}
    known |= {row: problem.where for row, problem in whole.problems.items()}
    return sorted(row for row, where in known.items() if Path(where).name in wanted)


def _json(path: Path) -> dict[str, Any]:
    with suppress(UserError):
        return read_json(path)
    return {}


def _lines(path: Path) -> list[dict[str, Any]]:
    with suppress(OSError, ValueError):
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    return []

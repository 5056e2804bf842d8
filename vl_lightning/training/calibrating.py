"""Confidence in a run: validation fits a calibration, which stays with exactly the weights that it saw."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from vl_lightning.checkpoint.weights import StoredWeights, weights_in
from vl_lightning.data.encoding import ChatSource
from vl_lightning.datamodule import VLDataModule
from vl_lightning.metrics.confidence.calibration import LEAST_ROWS, Calibration, Judged, conditions
from vl_lightning.metrics.confidence.claims import Kind
from vl_lightning.metrics.confidence.quality import Quality
from vl_lightning.metrics.confidence.rating import Rater
from vl_lightning.metrics.confidence.verdicts import verdicts
from vl_lightning.record import Record
from vl_lightning.run_folder import DESCRIPTION
from vl_lightning.strategies.placement import failing_together, from_every_rank
from vl_lightning.training.output import Output
from vl_lightning.training.prediction_file import Line
from vl_lightning.training.row_scores import RowScore
from vl_lightning.training.split_scores import row_values
from vl_lightning.training.trained import Trained
from vl_lightning.tuning.adapter import description_in, stored_description

_NAME_A_METRIC = "Say in model.metrics which are right, as with [exact_match], [json_f1] or a judge."


def rater_for(data: VLDataModule, stored: Mapping[str, Any]) -> Rater:
    tuning = data.needs.tuning
    rollouts = data.needs.objective.rollouts
    tools = rollouts.agent.names if rollouts and rollouts.agent else None
    present = conditions(data.generation, tuning.preprocessing, tuning.quantization, tools)
    return Rater(data.encoder.vocabulary, stored, present)


def has_predictions(rows: Sequence[RowScore]) -> bool:
    return any(row.answer or row.head_predictions for row in rows)


def notes_at_start(data: VLDataModule) -> list[str]:
    """Of a fit with validation rows. No default can say which answers in free text are right."""
    val = data.dataset("val")
    has_chats = all(isinstance(file.source, ChatSource) for file in val.files)
    generates = data.needs.generates
    if "predict" in generates and "val" not in generates and has_chats and len(val) >= LEAST_ROWS:
        return [f"Confidence will not be calibrated, since validation generates no answers. {_NAME_A_METRIC}"]
    return []


class Calibrator:
    """On every rank, with the rows of all."""

    def __init__(self, data: VLDataModule, trained: Trained, output: Output, judges: Collection[str]) -> None:
        self._data = data
        self._trained = trained
        self._output = output
        self._judges = judges
        self._has_asked_for_metric = False

    def rate(self, rows: Sequence[RowScore], lines: Sequence[Line], split: str, is_fit: bool, step: int) -> list[str]:
        """Gives each row's line its confidences, and calibrates where that is due. Returns notes for the user."""
        if not has_predictions(rows):
            return []
        stored = self._trained.description.calibration
        rater = rater_for(self._data, stored)
        judged = [item for row, line in zip(rows, lines, strict=True) for item in self._judged(rater, row, line)]
        present = rater.calibration
        if split == "test":
            return summary(present.measure(judged), present.curves)
        is_settled = present.is_of_training and present.curves
        if not judged:
            return [] if is_settled else self._ask_for_metric(rows)
        if not (is_fit or not is_settled and self._is_result()):
            return []
        learned = Calibration(step, is_of_training=is_fit)
        learned.learn(judged)
        if is_fit:
            self._trained.set_calibration({rater.conditions: learned.stored()})
            return []
        if not learned.curves:
            return []
        self._trained.set_calibration(stored | {rater.conditions: learned.stored()})
        with failing_together():
            if self._output.writes:
                self._store_in_result()
        return [
            *summary(learned.qualities, learned.curves),
            f"Stored that calibration in {self._output.folder.result}.",
        ]

    def _ask_for_metric(self, rows: Sequence[RowScore]) -> list[str]:
        """Once, where that is all that a calibration lacks."""
        with_reference = [row for row in rows if row.answer and row.exchange and row.exchange.references]
        if self._has_asked_for_metric or len(with_reference) < LEAST_ROWS:
            return []
        self._has_asked_for_metric = True
        return [f"Confidence is not calibrated, since none of the scores tells right answers. {_NAME_A_METRIC}"]

    def _judged(self, rater: Rater, row: RowScore, line: Line) -> Iterator[Judged]:
        """Rates the line, and yields those of its claims of which the row tells if they are right."""
        claims = rater.rate(line, row.answer)
        scores = row_values(row)
        for name, share in row.shares.items():
            if name.startswith("reward/") and share.rows_or_tokens:  # it may be a metric
                scores.setdefault(name.removeprefix("reward/"), share.total / share.rows_or_tokens)
        references = row.exchange.references if row.exchange else ()
        for claim, is_right in zip(claims, verdicts(claims, references, scores, self._judges), strict=True):
            if is_right is not None:
                yield Judged(claim, is_right, row.number, line["media_group"])

    def _is_result(self) -> bool:
        """Whether these are the weights of the result in the folder that this job writes to."""
        origin = self._trained.origin
        result = self._output.folder.result
        is_there = isinstance(origin, StoredWeights) and origin.folder.resolve() == result.resolve()
        return from_every_rank(self._output.writes and is_there and weights_in(result).hash == origin.hash != "")[0]

    def _store_in_result(self) -> None:
        result = self._output.folder.result
        present = {"hash": self._trained.origin.hash, "calibration": self._trained.description.calibration}
        stored = stored_description(description_in(result)) | present
        Record(result).write_json(result / DESCRIPTION, stored)


def summary(qualities: Mapping[Kind, Quality], calibrated: Collection[Kind]) -> list[str]:
    """For the terminal."""
    lines = []
    for kind, quality in qualities.items():
        if kind not in calibrated:
            continue
        surest = next(kept for kept in quality.kept if kept.share >= 0.8)
        lines.append(
            f"Confidence of {quality.count:,} {kind}: calibration error {quality.error:.3f} "
            f"(raw: {quality.raw_error:.3f}); accuracy {quality.accuracy:.3f}, "
            f"and {surest.accuracy:.3f} among the surest {surest.share:.0%}."
        )
    return lines


def result_summary(stored: Mapping[str, Any]) -> list[str]:
    calibrations = [Calibration.from_stored(item) for item in stored.values()]
    return [line for item in calibrations for line in summary(item.qualities, item.curves)]


def why_raw(rater: Rater) -> str:
    if rater.has_others:
        cause = "These weights are calibrated for other generation settings, pixel limits, quantization or tools."
        remedy = "Run `validate` with the present ones"
    else:
        cause = "These weights are not calibrated."
        remedy = f"Run `validate` in their run's folder, with model.metrics and at least {LEAST_ROWS} rows,"
    return f"Confidence is the model's raw probability. {cause} {remedy} to calibrate them."

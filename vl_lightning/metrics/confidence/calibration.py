"""A curve for each kind of claim, as it is fitted, stored and applied."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.errors import UserError
from vl_lightning.files import digest
from vl_lightning.metrics.confidence.claims import KINDS, Claim, Kind
from vl_lightning.metrics.confidence.curve import Curve
from vl_lightning.metrics.confidence.quality import Kept, Quality, calibration_error, kept_by_threshold
from vl_lightning.options import Generation

LEAST_ROWS = 50
_FOLDS = 5


class Judged(NamedTuple):
    claim: Claim
    is_right: bool
    row: int
    group: int
    """Rows that share an image or video have the same."""


def conditions(
    generation: Generation, preprocessing: Preprocessing, quantization: str | None, tools: Sequence[str] | None
) -> str:
    """Stands for the settings that change the answers of given weights. A calibration holds only under its own.

    `tools` are the names of an agent's. None is for a single answer.
    """
    choosing = {key: value for key, value in generation.stored().items() if key not in ("max_new_tokens", "answers")}
    seeing = {key: value for key, value in vars(preprocessing).items() if key not in ("processor_path", "fit_tokens")}
    numbers = {key: float(value) for key, value in (choosing | seeing).items() if isinstance(value, int | float)}
    schema = json.dumps(generation.schema)  # the order of its keys counts
    return digest(choosing | seeing | numbers, schema, quantization or "", tools and sorted(tools))[:16]


@dataclass
class Calibration:
    """Without a curve for its kind, a claim's confidence is the model's own probability."""

    step: int = 0
    is_of_training: bool = False
    """The run's own validation made it, and not a later `validate`."""
    curves: dict[Kind, Curve] = field(default_factory=dict)
    qualities: dict[Kind, Quality] = field(default_factory=dict)

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any] | None) -> Self:
        if stored is None:
            return cls()
        try:
            curves = {kind: Curve(*map(float, numbers)) for kind, numbers in stored["curves"].items()}
            qualities = {
                kind: Quality(**figures | {"kept": [Kept(*kept) for kept in figures["kept"]]})
                for kind, figures in stored["qualities"].items()
            }
            return cls(stored["step"], stored["is_of_training"], curves, qualities)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"The adapter's calibration is damaged ({error!r}). Set `calibration` to {{}}.") from error

    def rate(self, claims: Sequence[Claim]) -> None:
        """Writes each one's confidence into its line."""
        for kind in KINDS:
            if of_kind := [claim for claim in claims if claim.kind == kind]:
                curve = self.curves.get(kind)
                _write(of_kind, _confidences(of_kind, curve), is_calibrated=curve is not None)

    def learn(self, judged: Sequence[Judged]) -> None:
        """Each of these claims then has the confidence that a curve of the other rows gives it."""
        for kind in KINDS:
            items = [item for item in judged if item.claim.kind == kind]
            claims = [item.claim for item in items]
            if len({item.row for item in items if not item.claim.is_cut_off}) >= LEAST_ROWS:
                self.curves[kind] = _fitted(items)
                _write(claims, _held_out(items), is_calibrated=True)
            else:
                _write(claims, _confidences(claims, None), is_calibrated=False)
        self.qualities = self.measure(judged)

    def measure(self, judged: Sequence[Judged]) -> dict[Kind, Quality]:
        """Of claims that have their confidence. A curve leaves the order alone, so the thresholds rest on no fit."""
        qualities = {}
        for kind in KINDS:
            if items := [item for item in judged if item.claim.kind == kind]:
                claims = [item.claim for item in items]
                is_right = np.array([item.is_right for item in items])
                groups = np.array([item.group for item in items])
                qualities[kind] = Quality(
                    count=len(items),
                    accuracy=float(is_right.mean()),
                    error=calibration_error(np.array([claim.record["confidence"] for claim in claims]), is_right),
                    raw_error=calibration_error(_confidences(claims, None), is_right),
                    kept=kept_by_threshold(_confidences(claims, self.curves.get(kind)), is_right, groups),
                )
        return qualities


def _fitted(items: Sequence[Judged]) -> Curve:
    whole = [item for item in items if not item.claim.is_cut_off]
    return Curve.fitted(np.array([item.claim.log_prob for item in whole]), np.array([item.is_right for item in whole]))


def _held_out(items: list[Judged]) -> np.ndarray:
    """A fold has whole groups, where there are enough of them."""
    is_whole = np.array([not item.claim.is_cut_off for item in items])
    units = np.array([item.group for item in items])
    if len(np.unique(units[is_whole])) < _FOLDS:
        units = np.array([item.row for item in items])
    folds = np.searchsorted(np.unique(units[is_whole]), units) % _FOLDS
    confidences = np.zeros(len(items))
    for fold in range(_FOLDS):
        curve = _fitted([items[place] for place in np.flatnonzero(folds != fold)])
        places = np.flatnonzero(folds == fold)
        confidences[places] = _confidences([items[place].claim for place in places], curve)
    return confidences


def _confidences(claims: Sequence[Claim], curve: Curve | None) -> np.ndarray:
    log_probs = np.nan_to_num([claim.log_prob for claim in claims], nan=-np.inf)
    values = np.exp(log_probs)
    if curve:
        values = np.where([claim.is_cut_off for claim in claims], 0.0, curve(log_probs))
    return np.array([_rounded(value) for value in values.tolist()])


def _rounded(value: float) -> float:
    """The last digits depend on the batch. Enough are kept to tell apart claims near 0, and near 1."""
    if value < 0.01:
        return float(f"{value:.2g}")
    return round(value, 4 if value < 0.999 else 6)


def _write(claims: Sequence[Claim], confidences: np.ndarray, is_calibrated: bool) -> None:
    for claim, confidence in zip(claims, confidences.tolist(), strict=True):
        claim.record["confidence"] = confidence
        claim.record["calibrated"] = is_calibrated

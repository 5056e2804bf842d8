"""How far confidences can be trusted, and what a threshold on them buys."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

WANTED_ACCURACIES = (0.8, 0.9, 0.95, 0.99)

_BINS = 10
_SHARES = 20
_RISK = 0.025  # for each share. They are nested, so that the risk of the one that is taken stays near 5%.


class Kept(NamedTuple):
    """The claims whose confidence is at least `threshold`."""

    threshold: float
    share: float
    accuracy: float
    at_least: float
    """The lower end of the accuracy's 95% interval."""


@dataclass
class Quality:
    count: int
    accuracy: float
    error: float
    raw_error: float
    """The calibration errors of the confidences, and of the model's own probabilities."""
    kept: list[Kept]
    """From the surest claims to all."""

    def for_accuracy(self, wanted: float) -> Kept | None:
        """The lowest threshold at which the rows support it."""
        return next((kept for kept in reversed(self.kept) if kept.at_least >= wanted), None)


def calibration_error(confidences: np.ndarray, is_right: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, over ten bins of equal width."""
    bins = np.minimum(confidences * _BINS, _BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - is_right)).sum() / len(bins))


def kept_by_threshold(confidences: np.ndarray, is_right: np.ndarray, groups: np.ndarray) -> list[Kept]:
    """Claims of one group, such as the fields of one image, tend to fail together, so they count as one."""
    ordered = np.sort(confidences)[::-1]
    counts = -(-np.arange(1, _SHARES + 1) * len(ordered) // _SHARES)
    found = []
    for threshold in dict.fromkeys(ordered[counts - 1].tolist()):
        is_kept = confidences >= threshold
        accuracy = float(is_right[is_kept].mean())
        size = len(np.unique(groups[is_kept]))
        # Clopper and Pearson's
        at_least = float(betaincinv(accuracy * size, (1 - accuracy) * size + 1, _RISK)) if accuracy else 0.0
        found.append(Kept(threshold, float(is_kept.mean()), accuracy, at_least))
    return found

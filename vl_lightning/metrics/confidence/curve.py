"""From the model's own probability to the share of such claims that are right: Platt's scaling, with two numbers."""

from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

_LOG_SLOPE_SPREAD = 2.0
_LEVEL_SPREAD = 3.0
"""Of two weak priors, which decide where the rows do not, as when all of them are right."""


class Curve(NamedTuple):
    """The slope is above 0, so a curve never changes the order of two claims."""

    slope: float
    offset: float

    def __call__(self, log_probs: np.ndarray) -> np.ndarray:
        return expit(self.slope * _log_odds(log_probs) + self.offset)

    @classmethod
    def fitted(cls, log_probs: np.ndarray, is_right: np.ndarray) -> Self:
        odds = _log_odds(log_probs)
        middle = np.median(odds)
        centred = odds - middle
        spreads = np.array([_LOG_SLOPE_SPREAD, _LEVEL_SPREAD])

        def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
            """And its gradient, by the slope's logarithm and the level at the middle."""
            scaled = np.exp(values[0]) * centred
            scores = scaled + values[1]
            errors = expit(scores) - is_right
            loss = np.sum(np.logaddexp(0, scores) - is_right * scores) + np.sum((values / spreads) ** 2) / 2
            return loss, np.array([errors @ scaled, errors.sum()]) + values / spreads**2

        start = [-np.log(max(centred.std(), 1e-2)), 0.0]
        log_slope, level = minimize(cost, start, jac=True, method="L-BFGS-B", bounds=[(-15, 10), (-30, 30)]).x
        return cls(float(np.exp(log_slope)), float(level - np.exp(log_slope) * middle))


def _log_odds(log_probs: np.ndarray) -> np.ndarray:
    inside = np.clip(log_probs, -1e5, -1e-7)  # float32 tells no more
    return inside - np.log(-np.expm1(inside))

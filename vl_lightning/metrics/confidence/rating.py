"""Gives lines of predictions their confidences."""

from collections.abc import Mapping
from typing import Any

from vl_lightning.data.vocabulary import Vocabulary
from vl_lightning.metrics.confidence.calibration import Calibration
from vl_lightning.metrics.confidence.claims import Claim, claims_of, head_claims
from vl_lightning.metrics.confidence.locating import Speller
from vl_lightning.pack import Generated


class Rater:
    """`stored` are the weights' calibrations, by their conditions."""

    def __init__(self, vocabulary: Vocabulary, stored: Mapping[str, Any], conditions: str) -> None:
        self.conditions = conditions
        self.calibration = Calibration.from_stored(stored.get(conditions))
        self.has_others = any(Calibration.from_stored(item).curves for key, item in stored.items() if key != conditions)
        """The weights are calibrated for other settings."""
        self._speller = Speller(vocabulary)

    def rate(self, line: dict[str, Any], generated: Generated | None) -> list[Claim]:
        """A line that has nothing with a probability, such as a regression head's, gets None."""
        line["confidence"] = None
        line["calibrated"] = False
        if generated is None:
            claims = head_claims(line)
        elif generated.log_probs or generated.transcript:
            claims = claims_of(line, generated, self._speller)
        else:  # a subclass has put in answers of its own
            claims = []
        self.calibration.rate(claims)
        return claims

"""Tells a passing fault of an environment or a tool from one that persists."""

from collections import Counter
from collections.abc import Sequence

from vl_lightning.data.transcript import Transcript

_STEPS_TO_PERSIST = 3
_REMEDIES = {
    "cut": "at a turn that was cut off. Raise model.objective.max_new_tokens",
    "length": "at data.max_length. Raise that, or lower data.max_pixels",
}


class Endings:
    def __init__(self) -> None:
        self._bad_steps = 0
        """In a row, in which most episodes failed."""
        self._seen: Counter[str] = Counter()

    def note(self, episodes: Sequence[Transcript]) -> list[str]:
        """Takes a step's, and gives the warnings that are due. They become rarer."""
        failed = [episode for episode in episodes if episode.failure]
        self._bad_steps = self._bad_steps + 1 if len(failed) > len(episodes) / 2 else 0
        warnings = {}
        if failed:
            warnings["failed"] = f"{failed[0].failure}. {len(failed):,} of {len(episodes):,} episodes failed."
        for ending, count in Counter(episode.ending for episode in episodes).items():
            if ending in _REMEDIES and count > len(episodes) / 2:
                warnings[ending] = f"{count:,} of {len(episodes):,} episodes ended {_REMEDIES[ending]}."
        self._seen.update(warnings.keys())
        return [warning for kind, warning in warnings.items() if self._seen[kind].bit_count() == 1]

    def reason_to_stop(self, episodes: Sequence[Transcript]) -> str | None:
        if episodes and all(episode.ending == "error" for episode in episodes):
            extent = "All episodes of a step have failed"
        elif self._bad_steps >= _STEPS_TO_PERSIST:
            extent = f"Most episodes of {self._bad_steps} steps in a row have failed"
        else:
            return None
        self._bad_steps = 0
        failure = next(episode.failure for episode in episodes if episode.failure)
        return f"{failure}. {extent}, so the run stops. Correct the cause, and start the run again to resume it."

"""Whether a score should fall or rise. Checkpoints, the plateau schedule and the report all ask here."""

import re
from collections.abc import Mapping

_FALLS = re.compile(r"loss|error|distance|perplexity|^truncated$|(?:^|_)(?:cer|wer|mae|r?mse)$", re.IGNORECASE)
_BY_PART = re.compile(r"(?:^|/)(?:box|json)_f1[^/]*/")
_OF_EPISODES = re.compile(r"/(?:ending/\w+|tool_calls|tool_errors)$")
_BAD_ENDING = re.compile(r"(?:^|/)ending/(?!done|answered)")


def counts_in_episodes(name: str) -> bool:
    """An agent has many such figures. Most stay at 0, and are then not shown."""
    return bool(_OF_EPISODES.search(name))


def is_of_one_part(name: str) -> bool:
    """Such as val/json_f1/total. Its last word is the user's."""
    return bool(_BY_PART.search(name))


def lower_is_better(name: str, declared: Mapping[str, bool]) -> bool:
    """`declared` has the answers of the metrics that give one themselves."""
    last = name.rpartition("/")[2]
    if "reward_failed" in name.split("/") or _BAD_ENDING.search(name):
        return True
    if "reward" in name.split("/")[:-1]:  # as a reward, an error rate is negative
        return False
    return not is_of_one_part(name) and declared.get(last, bool(_FALLS.search(last)))

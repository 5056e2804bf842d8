"""Rewards: metrics by name, your own functions, those of other trainers, and judges."""

from vl_lightning.metrics.judge import Judge
from vl_lightning.rewards.trainers import from_easyr1, from_swift, from_trl, from_verl

__all__ = ["Judge", "from_easyr1", "from_swift", "from_trl", "from_verl"]

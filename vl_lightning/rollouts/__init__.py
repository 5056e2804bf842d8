"""Makes samples from prompts: an engine draws answers, episodes join them, and rewards grade them."""

from vl_lightning.rollouts.engine import Drawn, Engine, Weights
from vl_lightning.rollouts.episode import Episode
from vl_lightning.rollouts.playing import Rollouts

__all__ = ["Drawn", "Engine", "Episode", "Rollouts", "Weights"]

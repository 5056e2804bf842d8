"""Makes samples from prompts: an engine draws answers, episodes join them, and rewards grade them."""

from vl_lightning.rollouts.engine import Drawn, Engine, EngineError, Setup, Weights
from vl_lightning.rollouts.environment import Environment
from vl_lightning.rollouts.episode import Episode
from vl_lightning.rollouts.gym import Gymnasium
from vl_lightning.rollouts.playing import Rollouts
from vl_lightning.rollouts.vllm.engine import VLLM

__all__ = [
    "VLLM", "Drawn", "Engine", "EngineError", "Environment", "Episode", "Gymnasium", "Rollouts", "Setup", "Weights",
]  # fmt: skip

"""What a run minimises."""

from vl_lightning.objectives.base import Objective, Policy, Scored, Term, Terms
from vl_lightning.objectives.contrastive import Contrastive
from vl_lightning.objectives.distill import Distill
from vl_lightning.objectives.grpo import GRPO
from vl_lightning.objectives.kto import KTO
from vl_lightning.objectives.preference import DPO
from vl_lightning.objectives.supervised import SFT
from vl_lightning.objectives.teacher import Teacher

__all__ = [
    "DPO",
    "GRPO",
    "KTO",
    "SFT",
    "Contrastive",
    "Distill",
    "Objective",
    "Policy",
    "Scored",
    "Teacher",
    "Term",
    "Terms",
]

"""What a run minimises."""

from vl_lightning.objectives.base import Objective, Scored, Term, Terms
from vl_lightning.objectives.supervised import SFT

__all__ = ["SFT", "Objective", "Scored", "Term", "Terms"]

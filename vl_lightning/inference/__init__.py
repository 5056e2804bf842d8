"""Ask a trained model, with the preprocessing of its training."""

from vl_lightning.inference.assistant import Assistant
from vl_lightning.inference.loading import load

__all__ = ["Assistant", "load"]
